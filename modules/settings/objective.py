"""What GRPO optimises."""

from dataclasses import dataclass
from typing import Literal

from omni.modules.errors import require
from omni.modules.settings.bounds import at_least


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
        at_least(0, "loss", clip_low=self.clip_low, clip_high=self.clip_high, kl_coefficient=self.kl_coefficient)
        at_least(0, "loss", kl_input_clamp=self.kl_input_clamp, kl_output_clamp=self.kl_output_clamp)
        at_least(1, "loss", sequence_error_threshold=self.sequence_error_threshold)
        require(
            self.ratio_level == "token" or self.aggregation == "sequence",
            "model.loss.ratio_level `sequence` needs model.loss.aggregation `sequence`.",
        )
