"""The options of a run that decide its memory, and the device that it is planned for."""

from dataclasses import dataclass
from typing import Any

from omni.app.options import precision
from omni.datamodules import PromptDataModule
from omni.modules.methods.base import PolicyModule
from omni.modules.methods.grpo import GRPO
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import VLLMSettings
from omni.modules.settings.training import LoRASettings, ShardingSettings
from omni.modules.sharding.strategy import FSDP2Strategy
from omni.modules.sharding.zero import ZeROStrategy


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Made from a command's options. Advice is found by planning changed copies of it."""

    policy: PolicySettings
    lora: LoRASettings
    sharding: ShardingSettings
    vllm: VLLMSettings
    engine: str | None  # `vllm`, `torch` or `server`; None if nothing is generated
    has_kl_term: bool
    is_bf16: bool
    has_fast_bf16: bool
    strategy: str
    devices: int  # on each node
    nodes: int
    gpu_memory: float  # bytes of each GPU; 0 on a CPU, and for GPUs of unknown size
    gpu_occupied: float = 0  # bytes of it that other programs hold
    has_reward_model: bool = False
    trains: bool = True  # false for a validation
    saves_optimizer: bool = True

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def width(self) -> int:
        """Bytes of a value in the compute dtype."""
        return 2 if self.is_bf16 else 4

    @property
    def offloads(self) -> bool:
        return self.strategy == "fsdp" and self.sharding.cpu_offload

    @property
    def given_share(self) -> float | None:
        """vLLM's share of the GPU, if the user has chosen it."""
        return self.vllm.engine_kwargs.get("gpu_memory_utilization", self.vllm.gpu_memory_utilization)


def read_setup(
    options: Any, module: PolicyModule, data: PromptDataModule, devices: int, gpu_memory: float, auto_engine: str
) -> Setup:
    """`auto_engine` is what `model.engine: auto` stands for."""
    engine = None
    if isinstance(module, GRPO):
        engine = auto_engine if module.engine_name == "auto" else module.engine_name
    return Setup(
        policy=module.policy_settings,
        lora=module.lora_settings,
        sharding=module.sharding_settings,
        vllm=module.vllm_settings if isinstance(module, GRPO) else VLLMSettings(),
        engine=engine,
        has_kl_term=isinstance(module, GRPO) and module.loss_settings.kl_coefficient > 0,
        is_bf16=precision.canonical(options.trainer.precision) == precision.BFLOAT16,
        has_fast_bf16=precision.default_precision("gpu", needs_gpus=True) == precision.BFLOAT16,
        strategy=_strategy_name(options.trainer.strategy),
        devices=devices,
        nodes=options.trainer.num_nodes,
        gpu_memory=gpu_memory,
        has_reward_model=_has_reward_model(data),
        saves_optimizer=not options.checkpoint.weights_only,
    )


def _has_reward_model(data: PromptDataModule) -> bool:
    datasets = [*data.datasets("train").values(), *data.datasets("validation").values()]
    return any(reward.name == "reward_model" for dataset in datasets for reward in dataset.rewards or ())


def _strategy_name(strategy: Any) -> str:
    """Also of one that is given by its class."""
    path = getattr(strategy, "class_path", "")
    if path.endswith(ZeROStrategy.__name__):
        return f"deepspeed_stage_{strategy.init_args.stage}"
    return "fsdp" if path.endswith(FSDP2Strategy.__name__) else str(strategy)
