"""How each of Lightning's strategies loads a policy, and how it sums and applies gradients."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from omni.modules.distributed.context import Team
from omni.modules.distributed.ranks import Lockstep
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.loading import load_model, starting_adapter
from omni.modules.policy.policy import Policy
from omni.modules.settings.training import ShardingSettings
from omni.modules.sharding.meshes import ranks_along
from omni.modules.sharding.shard import Sharder, load_partitioned
from omni.modules.sharding.strategy import FSDP2Strategy
from omni.modules.sharding.zero import ZeROStrategy

COMPUTE_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}


def parallel_for(trainer: Trainer, settings: ShardingSettings) -> "Parallel":
    """The `Parallel` for the trainer's strategy and precision. It refuses those that Omni does not support."""
    strategy = trainer.strategy
    require(
        trainer.precision in COMPUTE_DTYPES,
        f"trainer.precision is {trainer.precision}. Use bf16-mixed or 32-true: updates as small as those of "
        "reinforcement learning vanish in 16-bit weights.",
    )
    dtype = COMPUTE_DTYPES[trainer.precision]
    if isinstance(strategy, FSDP2Strategy):
        return _FullySharded(strategy, dtype, settings)
    require(
        type(strategy) in (SingleDeviceStrategy, DDPStrategy, ZeROStrategy),
        f"trainer.strategy {type(strategy).__name__} is not supported. Use one device, ddp, fsdp or deepspeed_stage_1, "
        "_2 or _3; in Python, those are `omni.modules.FSDP2Strategy()` and `ZeROStrategy(stage)`.",
    )
    require(
        settings.expert_parallel_size == 1 and not settings.cpu_offload and settings.shard_group_size is None,
        "model.sharding needs trainer.strategy fsdp. Use that, or set expert_parallel_size to 1, cpu_offload to "
        "false and shard_group_size to null.",
    )
    return _ZeRO(strategy, dtype) if isinstance(strategy, ZeROStrategy) else Parallel(strategy, dtype)


class Parallel:
    """One device or DDP: every rank holds everything."""

    can_park = True  # whether weights and Adam's state are tensors of their own, which can move by phase
    shards_weights = False

    def __init__(self, strategy: Strategy, compute_dtype: torch.dtype) -> None:
        self.strategy = strategy
        self.compute_dtype = compute_dtype
        # A weight that changes its device loses DDP's hook, and its gradient would no longer be reduced.
        self.can_park_trained = not isinstance(strategy, DDPStrategy)

    def load_policy(self, family: Family, frozen: bool) -> Policy:
        """Load the model to train. A `frozen` one is the base for adapters."""
        policy = Policy(family, load_model(family), self.compute_dtype, self._lockstep())
        if frozen:
            policy.freeze(self.compute_dtype)
        return policy.to(self.strategy.root_device)

    def load_reference(self, policy: Policy) -> Policy:
        """A frozen copy of the initial model. Call this before a checkpoint is restored."""
        return self.load_policy(policy.family, frozen=True) if policy.is_restored else policy.frozen_copy()

    def load_teacher(self, family: Family) -> Policy:
        """Another model, frozen, which is sharded wherever the policy's weights are."""
        teacher = Policy(family, load_model(family), self.compute_dtype)
        teacher.freeze(self.compute_dtype)
        return teacher.to(self.strategy.root_device)

    @property
    def can_park_teacher(self) -> bool:
        return self.can_park or not self.shards_weights

    def accumulate_gradients(self, module: LightningModule, losses: Iterable[Tensor]) -> None:
        """Leave in every trained parameter the gradient of the sum of all ranks' `losses`, even if there are none."""
        ddp = self.strategy if isinstance(self.strategy, DDPStrategy) else None
        with ddp.block_backward_sync() if ddp else nullcontext():
            for loss in losses:
                module.manual_backward(loss * module.trainer.world_size)  # every strategy averages over the ranks
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if ddp:
            # Ranks differ in how many passes they ran and which weights those reached. One empty pass over all
            # weights starts the same reduction everywhere.
            module.manual_backward(torch.stack([parameter.flatten()[:0].sum() for parameter in trained]).sum())
        for parameter in trained:
            if parameter.grad is None:  # AdamW would skip it, momentum and weight decay included
                parameter.grad = torch.zeros_like(parameter)

    def apply_gradients(
        self, parameters: Sequence[nn.Parameter], max_norm: float | None, step: Callable[[], None]
    ) -> float:
        """Clip, and `step` if the gradient is finite. Returns its norm before clipping."""
        gradients = [_local(parameter.grad) for parameter in parameters if parameter.grad is not None]
        norm = self._norm(parameters, gradient_norm(gradients))
        if math.isfinite(norm):
            if max_norm is not None and norm > max_norm:
                torch._foreach_mul_(gradients, max_norm / norm)
            step()
        return norm

    def _norm(self, parameters: Sequence[nn.Parameter], own: Tensor) -> float:
        """The norm of the whole gradient, from that of this rank's part."""
        return float(own)

    def _lockstep(self) -> Lockstep:
        return Lockstep()


class _FullySharded(Parallel):
    """FSDP2: each rank holds some rows of every weight. Adapters are small, so they stay whole and outside FSDP."""

    shards_weights = True

    def __init__(self, strategy: FSDP2Strategy, compute_dtype: torch.dtype, settings: ShardingSettings) -> None:
        super().__init__(strategy, compute_dtype)
        self._sharder = Sharder(settings, strategy.root_device, compute_dtype, strategy.timeout)
        self._settings = settings
        self.can_park = not settings.cpu_offload  # which has parked them for good

    def load_policy(self, family: Family, frozen: bool) -> Policy:
        return self._sharder.load(family, frozen)

    def load_reference(self, policy: Policy) -> Policy:
        return self._sharder.load(policy.family, frozen=True, towers_of=policy)

    def load_teacher(self, family: Family) -> Policy:
        return self._sharder.load(family, frozen=True, is_teacher=True)

    def accumulate_gradients(self, module: LightningModule, losses: Iterable[Tensor]) -> None:
        super().accumulate_gradients(module, self._reduced_when_due(module.get_submodule("policy"), losses))
        for parameter in module.parameters():
            if parameter.grad is None:
                continue
            if not isinstance(parameter, DTensor):
                torch.distributed.all_reduce(parameter.grad.div_(module.trainer.world_size))
            elif (ranks := ranks_along(parameter, "experts")) > 1:  # their tokens came here, so it is their sum
                _local(parameter.grad).div_(ranks)

    def _reduced_when_due(self, policy: Any, losses: Iterable[Tensor]) -> Iterator[Tensor]:
        """Tell FSDP, before each backward pass, how far to reduce. An update's last pass goes all the way."""
        count = len(losses) if isinstance(losses, Sized) else 0
        for number, loss in enumerate(losses, 1):
            is_last = number >= count
            policy.set_requires_gradient_sync(is_last or not self._settings.reduce_once)
            # Until the copies of a model add up their shards, those wait on the GPU in the place of the gradients.
            policy.set_requires_all_reduce(is_last or self._settings.cpu_offload)
            yield loss

    def _norm(self, parameters: Sequence[nn.Parameter], own: Tensor) -> float:
        # By hand, because torch's own function refuses shards of different meshes.
        square = own.square().to(self.strategy.root_device)
        if isinstance(parameters[0], DTensor):
            torch.distributed.all_reduce(square)
            square /= ranks_along(parameters[0], "copies")
        return float(square.sqrt())


class _ZeRO(Parallel):
    """DeepSpeed shards the optimizer (stage 1), also the gradients (2), and also the weights (3)."""

    strategy: ZeROStrategy
    can_park = False

    def __init__(self, strategy: ZeROStrategy, compute_dtype: torch.dtype) -> None:
        super().__init__(strategy, compute_dtype)
        self.shards_weights = strategy.stage == 3

    def load_policy(self, family: Family, frozen: bool) -> Policy:
        if self.strategy.stage < 3:
            return super().load_policy(family, frozen)
        return load_partitioned(family, self.strategy.root_device, self.compute_dtype, frozen)

    def load_reference(self, policy: Policy) -> Policy:
        if self.strategy.stage < 3:
            return super().load_reference(policy)
        return load_partitioned(policy.family, policy.device, self.compute_dtype, frozen=True, towers_of=policy)

    def load_teacher(self, family: Family) -> Policy:
        if self.strategy.stage < 3:
            return super().load_teacher(family)
        require(
            starting_adapter(family) is None,
            "Under ZeRO-3, a teacher cannot be an adapter. Give a model into which it is merged, as `omni export` "
            "writes one, or use trainer.strategy fsdp.",
        )
        return load_partitioned(family, self.strategy.root_device, self.compute_dtype, frozen=True, is_teacher=True)

    def accumulate_gradients(self, module: LightningModule, losses: Iterable[Tensor]) -> None:
        passes = 0
        for loss in losses:
            module.manual_backward(loss * module.trainer.world_size)
            passes += 1
        if not passes:  # ZeRO cannot step without a backward pass
            policy = self.strategy.owner.policy
            module.manual_backward(0 * policy(policy.filler()).sum())

    def apply_gradients(
        self, parameters: Sequence[nn.Parameter], max_norm: float | None, step: Callable[[], None]
    ) -> float:
        step()
        return self.strategy.gradient_norm()

    def _lockstep(self) -> Lockstep:
        """Stage 2 reduces gradients within every backward pass."""
        return Lockstep(self.strategy.root_device if self.strategy.stage == 2 else None, with_gradients_only=True)


def team_for(strategy: Strategy, size: int) -> Team | None:
    """This rank's team under context parallelism, which every strategy can have. All ranks must call this."""
    return Team.of_neighbours(size, getattr(strategy, "_timeout", None)) if size > 1 else None


def gradient_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The norm of all gradients together, in float64."""
    if gradients[0].is_cpu:  # which adds float32 in one long run, and would lose 1% of 80 million values
        norms = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
    else:
        norms = torch.stack(torch._foreach_norm(list(gradients)))
    return torch.linalg.vector_norm(norms.double())


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
