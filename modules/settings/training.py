"""How the weights are held and updated."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from omni.modules.errors import OmniError, require
from omni.modules.settings.bounds import at_least
from omni.modules.settings.lora import LoRASettings as LoRASettings  # programs import it from here


@dataclass(frozen=True, kw_only=True)
class ShardingSettings:
    """How the model is spread over the ranks under `trainer.strategy: fsdp`, and over GPU and host."""

    expert_parallel_size: int = 1
    """Ranks over which a layer's experts are divided. Tokens then travel to experts, not weights to tokens."""
    context_parallel_size: int = 1
    """Neighbouring ranks over which a long sequence is split. It divides the activations of the longest pass. Short
    samples still run whole. It also serves DDP and DeepSpeed."""
    shard_group_size: int | None = None
    """Neighbouring ranks that hold one copy of the model between them (HSDP). Unset, as many as can."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory, and update them there. Every pass copies them."""
    offload_by_phase: bool | None = None
    """Park in host memory what a phase of a step does not need, once a step. It also serves one GPU and DDP. Unset,
    the `omni` command turns it on if a run does not fit without."""
    reduce_once: bool | None = None
    """Add up whole gradients over an update's passes, and reduce them between the ranks once. That takes memory.
    Unset, the `omni` command turns it on where the memory is there."""

    def __post_init__(self) -> None:
        at_least(1, "sharding", expert_parallel_size=self.expert_parallel_size, shard_group_size=self.shard_group_size)
        at_least(1, "sharding", context_parallel_size=self.context_parallel_size)
        require(
            (self.shard_group_size or 0) % self.expert_parallel_size == 0,
            f"model.sharding.shard_group_size is {self.shard_group_size}, but experts are divided within such a group. "
            f"Use a multiple of expert_parallel_size, which is {self.expert_parallel_size}.",
        )

    def team_size(self, ranks: int, trains: bool) -> int:
        """The ranks that split a sequence. An evaluation may have fewer than its run had, and makes do with them."""
        return self.context_parallel_size if trains else math.gcd(self.context_parallel_size, ranks)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The optimizer and its schedule, which advances once per step."""

    learning_rate: float = 1e-6
    """The rate after warm-up."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam's moment decay rates."""
    eps: float = 1e-8
    """Adam's epsilon."""
    weight_decay: float = 0.0
    """Decoupled weight decay."""
    max_grad_norm: float | None = 1.0
    """Limit on the gradient norm of each update."""
    max_skipped_steps: int = 2
    """An update whose loss or gradient is not finite is skipped. The run stops if more than this many of 10 steps in a
    row have one."""
    rollouts_per_update: int | None = None
    """Rollouts in each optimizer update, over all ranks. Unset, a step makes one update."""
    warmup_steps: int = 0
    """Steps over which the rate rises linearly."""
    warmup_start_factor: float = 0.1
    """The first step's share of the rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """After warm-up, hold the rate or let it fall to `final_learning_rate` at the end of the run."""
    final_learning_rate: float = 0.0
    """Where the cosine schedule ends."""
    class_path: str | None = None
    """Another optimizer than AdamW, such as `torch.optim.SGD`, `bitsandbytes.optim.AdamW8bit` or `file.py:Class`."""
    init_args: dict[str, Any] = field(default_factory=dict, hash=False)
    """Its arguments, besides the weights and the rate. It also gets `betas`, `eps` and `weight_decay`, if set."""

    def __post_init__(self) -> None:
        at_least(0, "optimizer", learning_rate=self.learning_rate, final_learning_rate=self.final_learning_rate)
        at_least(0, "optimizer", eps=self.eps, weight_decay=self.weight_decay)
        at_least(0, "optimizer", warmup_steps=self.warmup_steps, warmup_start_factor=self.warmup_start_factor)
        at_least(0, "optimizer", max_skipped_steps=self.max_skipped_steps)
        at_least(1, "optimizer", rollouts_per_update=self.rollouts_per_update)
        require(all(0 <= beta < 1 for beta in self.betas), "model.optimizer.betas must each lie in [0, 1).")
        require(
            self.max_grad_norm is None or self.max_grad_norm > 0,
            "model.optimizer.max_grad_norm must be above 0. Set it to null for no clipping.",
        )
        require(
            isinstance(self.class_path, str | None),
            "model.optimizer.class_path is the name of a class, as a text: `torch.optim.SGD`, or `__main__.Mine`.",
        )
        require(
            self.class_path or not self.init_args,
            "model.optimizer.init_args needs a class_path. AdamW takes model.optimizer.betas, eps and weight_decay.",
        )
        require(
            "lr" not in self.init_args,
            "model.optimizer.init_args has `lr`, but the schedule sets the rate. Use model.optimizer.learning_rate.",
        )
        for name in self._adam_arguments().keys() & self.init_args.keys():
            raise OmniError(
                f"model.optimizer.{name} and model.optimizer.init_args.{name} are both set. Keep only the first."
            )

    def own_arguments(self) -> dict[str, Any]:
        """What the class at `class_path` is given, besides the weights and the rate."""
        return self._adam_arguments() | self.init_args

    def _adam_arguments(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        values = {"betas": tuple(self.betas), "eps": self.eps, "weight_decay": self.weight_decay}
        return {name: value for name, value in values.items() if value != getattr(OptimizerSettings, name)}
