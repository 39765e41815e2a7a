"""The option groups under `model:`. Each field's docstring is its help text."""

from dataclasses import dataclass, field
from typing import Any, Literal

from omni.modules.errors import require


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    """How the model is loaded and run."""

    train_vision: bool = False
    """Train the vision tower and its projector. This turns the feature cache off."""
    train_audio: bool = False
    """Train the audio tower and its projector."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    share_prompts: Literal["auto", "always", "never"] = "auto"
    """Run a prompt once for all its responses. `auto` does so where it saves time."""
    micro_batch_tokens: int = 4096
    """Token budget of one forward pass. It changes memory and speed, never the gradient."""
    head_chunk_tokens: int = 1024
    """How many positions the output head sees at a time."""
    feature_cache_mib: int = 2048
    """Host memory, per rank, for the frozen towers' features of images that may come again."""
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Overrides for the image processor, such as `do_image_splitting: false`."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, such as `enable_thinking: false`."""
    trust_remote_code: bool = False
    """Run Python code from the model's repository. Nemotron Omni does not need it."""

    def __post_init__(self) -> None:
        _at_least(1, "policy", micro_batch_tokens=self.micro_batch_tokens, head_chunk_tokens=self.head_chunk_tokens)
        _at_least(0, "policy", feature_cache_mib=self.feature_cache_mib)


@dataclass(frozen=True, kw_only=True)
class ShardingSettings:
    """How the model is spread over the ranks under `trainer.strategy: fsdp`."""

    expert_parallel_size: int = 1
    """Ranks over which a layer's experts are divided. Tokens then travel to experts, not weights to tokens."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory, which leaves the GPU to the engine."""

    def __post_init__(self) -> None:
        _at_least(1, "sharding", expert_parallel_size=self.expert_parallel_size)


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """How responses are sampled."""

    group_size: int = 8
    """Rollouts per training prompt."""
    context_length: int = 4096
    """Limit on prompt plus response, in tokens. Prompts that leave no room are dropped and counted."""
    max_new_tokens: int = 1024
    """Limit on a response. A long prompt lowers it to the context that is left."""
    temperature: float = 1.0
    """Sampling temperature. The trainer's log-probs use it too."""
    top_p: float = 1.0
    """Must be 1: a cut distribution would skew every probability ratio."""
    val_temperature: float | None = None
    """Temperature for validation; 0 is greedy. Unset, it equals `temperature`."""

    def __post_init__(self) -> None:
        _at_least(2, "rollout", group_size=self.group_size, context_length=self.context_length)
        _at_least(1, "rollout", max_new_tokens=self.max_new_tokens)
        _at_least(0.01, "rollout", temperature=self.temperature)
        _at_least(0, "rollout", val_temperature=self.val_temperature)
        require(
            self.top_p == 1,
            f"model.rollout.top_p is {self.top_p}, but the engine would then sample from another distribution than "
            "the trainer scores. Set it to 1 and lower model.rollout.temperature instead.",
        )


@dataclass(frozen=True, kw_only=True)
class VLLMSettings:
    """The colocated vLLM engine."""

    tensor_parallel_size: int = 1
    """Ranks that share one copy of the model."""
    gpu_memory_utilization: float = 0.5
    """Share of each GPU that the engine holds while it is awake."""
    enforce_eager: bool = True
    """Generate without CUDA graphs or compilation."""
    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    """Further arguments for `vllm.LLM`."""

    def __post_init__(self) -> None:
        _at_least(1, "vllm", tensor_parallel_size=self.tensor_parallel_size)
        require(0 < self.gpu_memory_utilization <= 1, "model.vllm.gpu_memory_utilization must lie between 0 and 1.")


@dataclass(frozen=True, kw_only=True)
class AdvantageSettings:
    """How rewards become advantages."""

    leave_one_out: bool = False
    """Compare a rollout with the rest of its group, as NeMo RL does. A lone success is then left unscaled."""
    normalize_by_std: bool = True
    """Divide by the standard deviation of those rewards."""


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """The clipped objective."""

    clip_low: float = 0.2
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: float = 0.2
    """The probability ratio is clipped above at 1 + clip_high."""
    ratio_level: Literal["token", "sequence"] = "token"
    """One ratio per token, or one per rollout (GSPO)."""
    aggregation: Literal["token", "sequence"] = "token"
    """Give equal weight to every token of an update, or to every rollout."""
    kl_coefficient: float = 0.0
    """Weight of the k3 penalty towards the initial model. At 0 no reference model is kept."""
    kl_input_clamp: float | None = 20.0
    """Bound on the log-prob difference that enters the penalty."""
    kl_output_clamp: float | None = 10.0
    """Bound on each token's penalty."""
    mask_truncated: bool = False
    """Leave rollouts that ran out of tokens out of the loss (overlong filtering)."""
    sequence_error_threshold: float | None = None
    """Leave out rollouts whose mean exp|trainer - engine log-prob| is above this."""

    def __post_init__(self) -> None:
        _at_least(0, "loss", clip_low=self.clip_low, clip_high=self.clip_high, kl_coefficient=self.kl_coefficient)
        _at_least(0, "loss", kl_input_clamp=self.kl_input_clamp, kl_output_clamp=self.kl_output_clamp)
        _at_least(1, "loss", sequence_error_threshold=self.sequence_error_threshold)
        require(
            self.ratio_level == "token" or self.aggregation == "sequence",
            "model.loss.ratio_level `sequence` needs model.loss.aggregation `sequence`.",
        )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """AdamW and its schedule, which advances once per step."""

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

    def __post_init__(self) -> None:
        _at_least(0, "optimizer", learning_rate=self.learning_rate, final_learning_rate=self.final_learning_rate)
        _at_least(0, "optimizer", eps=self.eps, weight_decay=self.weight_decay)
        _at_least(0, "optimizer", warmup_steps=self.warmup_steps, warmup_start_factor=self.warmup_start_factor)
        _at_least(1, "optimizer", rollouts_per_update=self.rollouts_per_update)
        require(all(0 <= beta < 1 for beta in self.betas), "model.optimizer.betas must each lie in [0, 1).")
        require(
            self.max_grad_norm is None or self.max_grad_norm > 0,
            "model.optimizer.max_grad_norm must be above 0. Set it to null for no clipping.",
        )


@dataclass(frozen=True, kw_only=True)
class GuardSettings:
    """When a run stops because engine and trainer disagree."""

    max_prob_error: float | None = 1.25
    """A step disagrees if most rollouts have a mean exp|trainer - engine log-prob| above this. Null: never stop."""
    patience: int = 3
    """Disagreeing steps in a row that stop the run."""

    def __post_init__(self) -> None:
        _at_least(1, "guard", max_prob_error=self.max_prob_error, patience=self.patience)


def _at_least(minimum: float, group: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or value >= minimum, f"model.{group}.{name} is {value}; it must be at least {minimum}.")
