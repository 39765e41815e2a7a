"""`omni plan`: the memory that a recipe needs, from the real-size model on the meta device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from omni.app.cli import ResolvedOptions
from omni.modules.base import PolicyModule
from omni.modules.errors import require
from omni.modules.grpo import GRPO
from omni.modules.policy.loading import empty_model, load_family
from omni.modules.policy.policy import Policy
from omni.modules.policy.transformers_compat import decoder_blocks, expert_modules
from omni.modules.sharding.strategy import FSDP2Strategy
from omni.modules.sharding.zero import ZeROStrategy

_GB = 1e9
_RUNTIME = 4 * _GB  # an allowance for the CUDA context, NCCL's buffers and fragmentation
_GATHERING = ("fsdp", "deepspeed_stage_3")


@dataclass(frozen=True)
class Plan:
    """Bytes. `phases` are per GPU, `host` is per node."""

    trained: int
    phases: dict[str, dict[str, float]]
    host: float
    checkpoint: float


def main(arguments: Sequence[str]) -> None:
    resolved = ResolvedOptions(arguments, run=False)
    plan, capacity = make_plan(resolved), resolved.options.hardware.gpu_memory_gb * _GB
    print(f"{plan.trained:,} trained parameters. GB per GPU:\n")
    print(f"{'':<14}" + "".join(f"{phase:>10}" for phase in plan.phases))
    for part in plan.phases["update"]:
        print(f"{part:<14}" + "".join(f"{phase[part] / _GB:>10.1f}" for phase in plan.phases.values()))
    totals = [sum(phase.values()) for phase in plan.phases.values()]
    print(f"{'total':<14}" + "".join(f"{total / _GB:>10.1f}" for total in totals))
    kept = resolved.options.checkpoint.keep
    # One more is on disk while the next is written, and ranking keeps the latest beside the best.
    count = "without limit" if kept is None else f"up to {kept + 1 + bool(resolved.options.checkpoint.monitor)} at once"
    print(f"\nOffloaded to each node's host memory: {plan.host / _GB:.0f} GB")
    print(f"Disk: {plan.checkpoint / _GB:.1f} GB per checkpoint, {count}")
    print("Activations, gathered weights and the runtime are estimates; the rest is counted.")
    if not resolved.options.hardware.gpus:
        print("Set hardware.gpus and hardware.gpu_memory_gb to see whether this fits.")
        return
    require(
        max(totals) <= capacity,
        f"This does not fit GPUs of {capacity / _GB:g} GB. Use more nodes, or set model.sharding.cpu_offload, or lower "
        "model.policy.micro_batch_tokens or model.vllm.gpu_memory_utilization.",
    )
    print(f"This fits GPUs of {capacity / _GB:g} GB.")


def make_plan(resolved: ResolvedOptions) -> Plan:
    module, trainer = resolved.module, resolved.options.trainer
    require(isinstance(trainer.devices, int) and trainer.devices > 0, "For a plan, trainer.devices must be a count.")
    family = load_family(module.name_or_path, module.policy_settings)
    policy, strategy = Policy(family, empty_model(family)), _strategy_name(trainer.strategy)
    width = 2 if "bf16" in str(trainer.precision) else 4
    towers = _count(map(policy.model.get_parameter, policy.frozen_tower_names))
    gathered = _gathered(policy, module, width if strategy == "fsdp" else 4) if strategy in _GATHERING else 0.0
    activations = _activations(policy, module, width)
    if module.lora_settings.rank:
        policy.freeze(torch.float32)
        policy.add_adapters(module.lora_settings)
    trained = _count(parameter for parameter in policy.parameters() if parameter.requires_grad)
    frozen = _count(policy.parameters()) - trained - towers

    state = _state(module, strategy, trainer.devices * trainer.num_nodes, width, trained, frozen)
    offloads = strategy == "fsdp" and module.sharding_settings.cpu_offload
    resident = dict.fromkeys(state, 0.0) if offloads and not module.lora_settings.rank else state
    common = {"frozen towers": 4.0 * towers, "runtime": _RUNTIME}
    phases = {"update": resident | common | {"gathered": gathered, "activations": activations, "engine": 0.0}}
    if isinstance(module, GRPO):
        share = module.vllm_settings.gpu_memory_utilization * (module.engine_name in ("auto", "vllm"))
        engine = share * resolved.options.hardware.gpu_memory_gb * _GB
        generate = {"gradients": 0.0, "gathered": gathered / 2, "activations": 0.0, "engine": engine}
        phases = {"generate": resident | common | generate} | phases
    return Plan(
        trained=trained,
        phases=phases,
        host=trainer.devices * sum(state.values()) if offloads else 0.0,
        checkpoint=(4 if resolved.options.checkpoint.weights_only else 12) * trained,
    )


def _state(module: PolicyModule, strategy: str, ranks: int, width: int, trained: int, frozen: int) -> dict[str, float]:
    """Bytes per rank. ZeRO keeps a second copy of its share of the weights for the optimizer."""
    has_adapters = bool(module.lora_settings.rank)
    weights, gradients, optimizer = {
        "fsdp": (4, 4, 8) if has_adapters else (4 / ranks, 4 / ranks, 8 / ranks),
        "deepspeed_stage_1": (4, 4, 12 / ranks),
        "deepspeed_stage_2": (4, 4 / ranks, 12 / ranks),
        "deepspeed_stage_3": (4 / ranks, 4 / ranks, 12 / ranks),
    }.get(strategy, (4, 8 if ranks > 1 else 4, 8))  # DDP reduces a copy of the gradients
    untrained = {"fsdp": width / ranks, "deepspeed_stage_3": 4 / ranks}.get(strategy, width if has_adapters else 4)
    has_copy = isinstance(module, GRPO) and module.loss_settings.kl_coefficient > 0 and not has_adapters
    return {
        "weights": weights * trained + untrained * frozen,
        "gradients": gradients * trained,
        "optimizer": optimizer * trained,
        "reference": untrained * trained * has_copy,
    }


def _strategy_name(strategy: Any) -> str:
    """Also of one that is given by its class."""
    path = getattr(strategy, "class_path", "")
    if path.endswith(ZeROStrategy.__name__):
        return f"deepspeed_stage_{strategy.init_args.stage}"
    return "fsdp" if path.endswith(FSDP2Strategy.__name__) else str(strategy)


def _gathered(policy: Policy, module: PolicyModule, width: int) -> float:
    """The root, the running block and the prefetched one; and gradients, with their float32 copy, of two of them."""
    elsewhere = 1 - 1 / module.sharding_settings.expert_parallel_size
    blocks = [
        _count(block.parameters()) - elsewhere * sum(_count(part.parameters()) for part in expert_modules(block))
        for block in decoder_blocks(policy.decoder)
    ]
    root = _count(policy.head.parameters()) + _count(policy.decoder.get_input_embeddings().parameters())
    return width * (root + 2 * max(blocks)) + (width + 4) * (root + max(blocks))


def _activations(policy: Policy, module: PolicyModule, width: int) -> float:
    """Each projection's input and output is kept about twice. Mamba is assumed to have its fused kernels."""
    settings, config = module.policy_settings, policy.decoder.config
    tokens = max(settings.micro_batch_tokens, settings.context_length)
    per_block = []
    for block in decoder_blocks(policy.decoder):
        values = sum(part.in_features + part.out_features for part in block.modules() if isinstance(part, nn.Linear))
        for experts in expert_modules(block):
            values += 2 * config.num_experts_per_tok * sum(experts.up_proj.shape[1:])
        per_block.append(2 * values)
    recomputed = len(per_block) * config.hidden_size + 2 * max(per_block)
    head = 2 * 4 * settings.head_chunk_tokens * policy.head.out_features + 4 * _count(policy.head.parameters())
    return width * tokens * (recomputed if settings.activation_checkpointing else sum(per_block)) + head


def _count(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
