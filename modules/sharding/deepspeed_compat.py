"""Everything that works around DeepSpeed 0.20 or leans on its internals."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from omni.modules.distributed.gathering import is_partitioned
from omni.modules.errors import OmniError

MOMENTS = ("exp_avg", "exp_avg_sq")
_BUCKET = 50_000_000  # values; the default of ten times as many is allocated whatever the model's size


def import_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed quietly and for this kind of device, or say how to install it."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # its probing of every optional kernel
    try:
        import deepspeed
    except ImportError as error:
        raise OmniError("DeepSpeed is not installed. Install omni-grpo[deepspeed], or use fsdp.") from error
    finally:
        logging.disable(level)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # minutes of compiling, for CPU inference only
    return deepspeed


def partition(block: nn.Module) -> None:
    """Cut a block into ZeRO-3's pieces. It is gathered as one unit, since ranks call its parts unequally often."""
    import deepspeed

    deepspeed.zero.Init(module=block, dtype=torch.float32)
    deepspeed.utils.set_z3_leaf_module(block, True)


def start_engine(
    stage: int, blocks: Sequence[nn.Module], optimizer: torch.optim.Optimizer | None, max_norm: float | None = None
) -> Any:
    """An engine for the optimizer's weights and the partitioned `blocks`. It knows nothing of frozen towers."""
    import deepspeed

    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    trained = optimizer.param_groups[0]["params"] if optimizer else []
    outer = [parameter for parameter in trained if parameter not in in_blocks]
    bucket = min(_BUCKET, sum(getattr(p, "ds_numel", p.numel()) for p in trained) or 1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": max_norm or 0.0,
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": False,
            "reduce_bucket_size": bucket,
            "stage3_param_persistence_threshold": 0,
        },
    }
    engine = deepspeed.initialize(model=_Root(blocks, outer), optimizer=optimizer, config=config)[0]
    if stage == 3:
        # Prefetching replays the last pass, but scoring, decoding and training follow each other irregularly.
        getattr(engine.optimizer, "parameter_offload", engine.optimizer).fwd_pre_hook.remove()
        for parameter in outer:  # used outside any block, and by each rank at its own time
            parameter.ds_persist = True
            parameter.all_gather()
            engine.optimizer.persistent_parameters.append(parameter)
    return engine


class _Root(nn.Module):
    """What the engine gets as its model. It passes a loss through: the engine only backpropagates its own output."""

    def __init__(self, blocks: Iterable[nn.Module], outer: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.outer = nn.ParameterList(outer)

    def forward(self, loss: Tensor) -> Tensor:
        return loss.clone()


def moment(parameter: nn.Parameter, name: str) -> Tensor:
    """One of Adam's moments of a weight, whole. A collective."""
    import deepspeed

    return deepspeed.utils.safe_get_full_optimizer_state(parameter, name)


def set_moment(parameter: nn.Parameter, name: str, value: Tensor) -> None:
    """Restore one of Adam's moments of a weight, from the whole tensor."""
    import deepspeed

    if not is_partitioned(parameter):
        deepspeed.utils.safe_set_full_optimizer_state(parameter, value, name)
        return
    # The setter for whole tensors fails on the last rank unless the number of ranks divides the size.
    size = parameter.partition_numel()  # type: ignore[attr-defined]
    own = value.flatten()[size * torch.distributed.get_rank() :][:size]
    deepspeed.utils.safe_set_local_optimizer_state(parameter, nn.functional.pad(own, (0, size - len(own))), name)


def create_moments(engine: Any, updates: Tensor) -> None:
    """Make zero moments for a checkpoint to fill. Adam would create them only in its first update."""
    zero = engine.optimizer
    is_stage_3 = engine.zero_optimization_stage() == 3
    for flat in zero.fp32_partitioned_groups_flat if is_stage_3 else zero.single_partition_of_fp32_groups:
        moments = {name: torch.zeros_like(flat) for name in MOMENTS}
        zero.optimizer.state[flat] = {"step": updates.to(flat.device, copy=True), **moments}
    if not is_stage_3:
        zero._lazy_init_hp_params_optimizer_state()
