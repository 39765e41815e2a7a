"""Rewards to advantages."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from omni.modules.settings.objective import AdvantageSettings

STD_EPSILON = 1e-6
MIN_VARIANCE = 1e-8


def group_advantages(rewards: Sequence[float], settings: AdvantageSettings) -> list[float]:
    """Each rollout of one whole group against its peers. REINFORCE++ goes on to whiten these."""
    if not settings.subtract_group_mean:
        return list(rewards)
    # Exactly 0, so that a flat group is recognised and costs no backward pass.
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    advantages = []
    for index, reward in enumerate(rewards):
        peers = [*rewards[:index], *rewards[index + 1 :]] if settings.leave_one_out else rewards
        advantage = reward - statistics.fmean(peers)
        # Equality is tested exactly: rounding noise taken for spread would be divided by.
        if settings.estimator == "grpo" and settings.normalize_by_std and len(set(peers)) > 1:
            advantage /= statistics.stdev(peers) + STD_EPSILON
        advantages.append(advantage)
    return advantages


def whitened(rows: Sequence[Tensor]) -> list[Tensor]:
    """With mean 0 and variance 1 over the tokens of all rows."""
    if not rows:
        return []
    tokens = torch.cat(list(rows))
    if tokens.min() == tokens.max():  # their mean may be off by a rounding error, which would be magnified
        return [torch.zeros_like(row) for row in rows]
    mean, deviation = tokens.mean(), tokens.var(correction=0).clamp(min=MIN_VARIANCE).sqrt()
    return [(row - mean) / deviation for row in rows]


def bounded(advantages: Tensor, settings: AdvantageSettings) -> Tensor:
    low, high = settings.lower_bound, settings.upper_bound
    return advantages.clamp(-math.inf if low is None else low, math.inf if high is None else high)
