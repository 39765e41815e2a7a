"""The clipped policy objective, as plain tensor functions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from omni.modules.settings.objective import LossSettings


@dataclass(frozen=True)
class LogProbs:
    """Log-probs of the sampled tokens, each [rollouts, tokens]. Only `current` carries a gradient."""

    current: Tensor
    old: Tensor
    reference: Tensor | None
    mask: Tensor  # bool: the tokens that count


@dataclass(frozen=True)
class Totals:
    """What counts in the whole update, over all micro-batches and ranks, so that partial losses simply add."""

    tokens: int
    rollouts: int


def policy_loss(
    logprobs: LogProbs, advantages: Tensor, totals: Totals, settings: LossSettings
) -> tuple[Tensor, dict[str, Tensor]]:
    """These rollouts' share of the update's loss, and per-token statistics of the tokens that count."""
    mask = logprobs.mask
    lengths = mask.sum(1, keepdim=True).clamp(min=1)
    log_ratio = (logprobs.current - logprobs.old).where(mask, 0)
    if settings.ratio_level == "sequence":
        log_ratio = (log_ratio.sum(1, keepdim=True) / lengths).expand_as(log_ratio)
    ratio = log_ratio.exp()
    plain = -advantages[:, None] * ratio
    clipped = -advantages[:, None] * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    per_token = torch.maximum(plain, clipped)
    statistics = {"ratio_mean": ratio, "clip_fraction": (clipped > plain).to(ratio.dtype)}

    if settings.kl_coefficient:
        assert logprobs.reference is not None
        statistics["kl"] = kl_penalty(logprobs.current.where(mask, 0), logprobs.reference.where(mask, 0), settings)
        per_token = per_token + settings.kl_coefficient * statistics["kl"]

    per_token = per_token.where(mask, 0)
    if settings.aggregation == "token":
        loss = per_token.sum() / max(totals.tokens, 1)
    else:
        loss = (per_token / lengths).sum() / max(totals.rollouts, 1)
    return loss, {name: values.detach()[mask] for name, values in statistics.items()}


def kl_penalty(current: Tensor, reference: Tensor, settings: LossSettings) -> Tensor:
    difference = _clamp(reference - current, settings.kl_input_clamp)
    # The weight equals 1, but its gradient accounts for the tokens having been sampled from the policy.
    # Without it, k3's gradient would be that of the KL in the other direction.
    weight = (current - current.detach()).exp().where(difference == reference - current, 1)  # none if clamped
    return _clamp(weight * k3(difference), settings.kl_output_clamp)


def k3(difference: Tensor) -> Tensor:
    """Estimates KL(p || q) from tokens sampled from p, given log q - log p."""
    return difference.expm1() - difference


def probability_error(trainer: Tensor, engine: Tensor) -> Tensor:
    """Per token, the factor by which the two probabilities differ. 1 is perfect."""
    return (trainer - engine).abs().exp()


def _clamp(values: Tensor, bound: float | None) -> Tensor:
    return values if bound is None else values.clamp(-bound, bound)
