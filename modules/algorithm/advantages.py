"""Rewards to advantages."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from omni.modules.settings.objective import AdvantageSettings

STD_EPSILON = 1e-6
MIN_DEVIATION = 1e-6  # a smaller one counts as none
MIN_VARIANCE = 1e-8


def is_flat(rewards: Sequence[float]) -> bool:
    """Whether rewards are equal but for rounding. Dividing by such a deviation would make the noise a signal."""
    return len(set(rewards)) <= 1 or statistics.stdev(rewards) < MIN_DEVIATION


def group_advantages(rewards: Sequence[float], settings: AdvantageSettings) -> list[float]:
    """How much better each rollout of one whole group did than its peers. REINFORCE++ goes on to whiten these."""
    if not settings.subtract_group_mean:
        return list(rewards)
    # Exactly 0, so that a flat group is recognised and costs no backward pass.
    if is_flat(rewards):
        return [0.0] * len(rewards)
    advantages = []
    for index, reward in enumerate(rewards):
        peers = [*rewards[:index], *rewards[index + 1 :]] if settings.leave_one_out else rewards
        advantage = reward - statistics.fmean(peers)
        if settings.estimator == "grpo" and settings.normalize_by_std and not is_flat(peers):
            advantage /= statistics.stdev(peers) + STD_EPSILON
        advantages.append(advantage)
    return advantages


def whitened(rows: Sequence[Tensor]) -> list[Tensor]:
    """Shift and scale to mean 0 and variance 1 over the tokens of all rows."""
    if not rows:
        return []
    tokens = torch.cat(list(rows))
    if tokens.min() == tokens.max():  # their mean may be off by a rounding error, which would be magnified
        return [torch.zeros_like(row) for row in rows]
    mean = tokens.mean()
    deviation = tokens.var(correction=0).clamp(min=MIN_VARIANCE).sqrt()
    return [(row - mean) / deviation for row in rows]


def bounded(advantages: Tensor, settings: AdvantageSettings) -> Tensor:
    """Clip to `lower_bound` and `upper_bound`, where they are set."""
    low = -math.inf if settings.lower_bound is None else settings.lower_bound
    high = math.inf if settings.upper_bound is None else settings.upper_bound
    return advantages.clamp(low, high)
