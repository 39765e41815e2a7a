"""All that differs between Lightning's strategies."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor

from omni.modules.errors import require

_COMPUTE_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}


def compute_dtype(trainer: Trainer) -> torch.dtype:
    require(
        trainer.precision in _COMPUTE_DTYPES,
        f"trainer.precision is {trainer.precision}. Use bf16-mixed or 32-true: updates as small as those of "
        "reinforcement learning vanish in 16-bit weights.",
    )
    return _COMPUTE_DTYPES[trainer.precision]


def check_strategy(trainer: Trainer) -> None:
    strategy = type(trainer.strategy)
    require(
        strategy in (SingleDeviceStrategy, DDPStrategy),
        f"trainer.strategy {strategy.__name__} is not supported yet. Use one device, or ddp.",
    )


def accumulate_gradients(module: LightningModule, losses: Iterable[Tensor]) -> None:
    """Leave in every trained parameter the gradient of the sum of all ranks' `losses`, even if there are none."""
    strategy = module.trainer.strategy
    is_ddp = isinstance(strategy, DDPStrategy)
    with strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext():
        for loss in losses:
            module.manual_backward(loss * module.trainer.world_size)  # DDP averages over the ranks
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if is_ddp:
        # Ranks differ in how many passes they ran and which weights those reached. One empty pass over all
        # weights starts the same reduction everywhere.
        module.manual_backward(torch.stack([parameter.flatten()[:0].sum() for parameter in trained]).sum())
    for parameter in trained:
        if parameter.grad is None:  # AdamW would skip it, momentum and weight decay included
            parameter.grad = torch.zeros_like(parameter)
