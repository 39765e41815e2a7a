"""All that differs between Lightning's strategies."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from omni.modules.errors import require
from omni.modules.policy.family import Family
from omni.modules.policy.loading import load_model
from omni.modules.policy.policy import Policy
from omni.modules.settings.training import ShardingSettings
from omni.modules.sharding.shard import Sharder, expert_ranks
from omni.modules.sharding.strategy import FSDP2Strategy

_COMPUTE_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}


class Parallel:
    def __init__(self, trainer: Trainer, settings: ShardingSettings) -> None:
        self.strategy = trainer.strategy
        require(
            trainer.precision in _COMPUTE_DTYPES,
            f"trainer.precision is {trainer.precision}. Use bf16-mixed or 32-true: updates as small as those of "
            "reinforcement learning vanish in 16-bit weights.",
        )
        self.compute_dtype = _COMPUTE_DTYPES[trainer.precision]
        self._sharder = None
        if isinstance(self.strategy, FSDP2Strategy):
            self._sharder = Sharder(settings, self.strategy.root_device, self.compute_dtype)
            return
        require(
            type(self.strategy) in (SingleDeviceStrategy, DDPStrategy),
            f"trainer.strategy {type(self.strategy).__name__} is not supported. Use one device, ddp or fsdp; "
            "in Python, fsdp is `omni.modules.FSDP2Strategy()`.",
        )
        require(
            settings == ShardingSettings(),
            "model.sharding needs trainer.strategy fsdp. Use that, or set expert_parallel_size to 1 and cpu_offload "
            "to false.",
        )

    def load_policy(self, family: Family) -> Policy:
        if self._sharder:
            return self._sharder.load(family)
        return Policy(family, load_model(family), self.compute_dtype).to(self.strategy.root_device)

    def load_reference(self, policy: Policy) -> Policy:
        return self._sharder.load(policy.family, reference_of=policy) if self._sharder else policy.frozen_copy()

    def accumulate_gradients(self, module: LightningModule, losses: Iterable[Tensor]) -> None:
        """Leave in every trained parameter the gradient of the sum of all ranks' `losses`, even if there are none."""
        strategy = self.strategy
        with strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext():
            for loss in losses:
                module.manual_backward(loss * module.trainer.world_size)  # DDP and FSDP average over the ranks
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if isinstance(strategy, DDPStrategy):
            # Ranks differ in how many passes they ran and which weights those reached. One empty pass over all
            # weights starts the same reduction everywhere.
            module.manual_backward(torch.stack([parameter.flatten()[:0].sum() for parameter in trained]).sum())
        for parameter in trained:
            if parameter.grad is None:  # AdamW would skip it, momentum and weight decay included
                parameter.grad = torch.zeros_like(parameter)
            elif (ranks := expert_ranks(parameter)) > 1:
                _local(parameter.grad).div_(ranks)

    def clip_gradients(self, parameters: Sequence[nn.Parameter], max_norm: float | None) -> float:
        """Returns the norm before clipping. torch's own function refuses shards of different meshes."""
        gradients = [_local(parameter.grad) for parameter in parameters if parameter.grad is not None]
        square = torch.nn.utils.get_total_norm(gradients).square().to(self.strategy.root_device)
        if self._sharder:
            torch.distributed.all_reduce(square)
        norm = float(square.sqrt())
        if max_norm is not None and norm > max_norm:
            torch._foreach_mul_(gradients, max_norm / norm)
        return norm


@contextmanager
def outer_weights_gathered(policy: Policy) -> Iterator[None]:
    """Embeddings, head and trained towers, for use outside `Policy.forward`. Blocks gather themselves."""
    if not isinstance(policy, FSDPModule):
        yield
        return
    policy.unshard()
    try:
        yield
    finally:
        policy.reshard()


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
