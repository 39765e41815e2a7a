"""The options of a run that decide its memory, and the device that it is planned for."""

import math
from dataclasses import dataclass, field

import torch

from omni.app.options.automatic import precision
from omni.app.options.options import Options
from omni.datamodules.datamodule import VAL_PROMPTS_PER_BATCH
from omni.modules.engines.choice import resolve_engine
from omni.modules.families.family import Family
from omni.modules.families.loading.peft_folder import find_adapter, lora_settings
from omni.modules.settings.lora import LoRASettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import EngineName, VLLMSettings
from omni.modules.settings.teacher import TeacherSettings
from omni.modules.settings.training import ShardingSettings


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that a plan depends on besides the model. Advice is found by planning changed copies of it."""

    policy: PolicySettings
    lora: LoRASettings
    sharding: ShardingSettings
    vllm: VLLMSettings
    engine: EngineName | None  # never `auto`; None if nothing is generated
    has_kl_term: bool
    is_bf16: bool
    has_fast_bf16: bool
    strategy: str
    devices: int  # on each node
    nodes: int
    gpu_memory: float  # bytes of each GPU; 0 on a CPU, and for GPUs of unknown size
    gpu_occupied: float = 0  # bytes of it that other programs hold
    has_reward_model: bool = False
    episodes: int = 0  # that the busiest rank plays at once; 0 without tools and environments
    teacher: TeacherSettings = field(default_factory=TeacherSettings)
    teacher_families: tuple[Family, ...] = ()  # of those that are not the policy itself
    sampled_tokens: int = 0  # of the busiest rank in a step or a validation's batch, if all responses reach their limit
    trains: bool = True  # false for a validation
    saves_optimizer: bool = True

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def team_size(self) -> int:
        """The ranks over which a long sequence is split."""
        return self.sharding.team_size(self.ranks, self.trains)

    @property
    def longest_pass(self) -> int:
        """The most tokens that one rank runs at once."""
        return self.policy.longest_pass(self.team_size)

    @property
    def width(self) -> int:
        """Bytes of a value in the compute dtype."""
        return 2 if self.is_bf16 else 4

    @property
    def gathered_width(self) -> int:
        """Bytes of a weight that a pass gathers from the ranks' shards. 0 if every rank holds the whole weights."""
        return {"fsdp": self.width, "deepspeed_stage_3": 4}.get(self.strategy, 0)

    @property
    def is_ddp(self) -> bool:
        return self.strategy.startswith("ddp") or (
            self.ranks > 1 and not self.strategy.startswith(("fsdp", "deepspeed"))
        )

    @property
    def runs_vllm(self) -> bool:
        """Whether vLLM shares the trainer's GPUs. Servers have their own."""
        return self.engine == "vllm"

    @property
    def offloads(self) -> bool:
        return self.strategy == "fsdp" and self.sharding.cpu_offload

    @property
    def can_offload_by_phase(self) -> bool:
        return bool(self.engine and self.gpu_memory) and not (self.offloads or self.strategy.startswith("deepspeed"))

    @property
    def offloads_by_phase(self) -> bool:
        return self.can_offload_by_phase and bool(self.sharding.offload_by_phase)

    @property
    def can_reduce_once(self) -> bool:
        return self.strategy == "fsdp" and self.ranks > 1 and self.trains and not self.lora.rank

    @property
    def given_share(self) -> float | None:
        """vLLM's share of the GPU, if the user has chosen it."""
        return self.vllm.engine_kwargs.get("gpu_memory_utilization", self.vllm.gpu_memory_utilization)


def read_setup(options: Options, devices: int, gpu_memory: float, trains: bool = True) -> Setup:
    """The setup of a run on nodes with `devices` GPUs of `gpu_memory` bytes each, or on CPUs if that is 0."""
    model = options.model
    engine = resolve_engine(model.engine, torch.device("cuda" if gpu_memory else "cpu"))
    if model.engine == "auto" and gpu_memory and not torch.cuda.is_available():
        engine = "vllm"  # what a login node has installed says nothing about the job
    ranks = devices * options.trainer.num_nodes
    rollouts = math.ceil(options.data.prompts_per_step / ranks) * model.rollout.group_size  # a rank has whole groups
    validated = min(options.data.max_val_prompts or VAL_PROMPTS_PER_BATCH, VAL_PROMPTS_PER_BATCH)
    teachers = options.check_teachers(warn=lambda _: None) if trains else None  # the run itself gives the warnings
    return Setup(
        policy=model.policy,
        lora=lora_settings(find_adapter(model.name_or_path), model.lora),
        sharding=model.sharding,
        vllm=model.vllm,
        engine=engine if options.generates else None,
        has_kl_term=options.generates and model.loss.kl_coefficient > 0,
        is_bf16=options.trainer.precision == precision.BFLOAT16,
        has_fast_bf16=precision.default_precision("gpu", needs_gpus=True) == precision.BFLOAT16,
        strategy=options.trainer.strategy,
        devices=devices,
        nodes=options.trainer.num_nodes,
        gpu_memory=gpu_memory,
        has_reward_model=bool(options.data.reward_models()),
        episodes=rollouts if options.generates and options.data.has_tools else 0,
        teacher=model.teacher,
        teacher_families=tuple(teachers.families.values()) if teachers else (),
        sampled_tokens=max(rollouts, math.ceil(validated / ranks))
        * min(model.rollout.max_new_tokens, model.policy.context_length),
        trains=trains,
        saves_optimizer=not options.checkpoint.weights_only,
    )
