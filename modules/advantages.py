"""Rewards to advantages."""

import statistics
from collections.abc import Sequence

from omni.modules.settings.objective import AdvantageSettings

STD_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float], settings: AdvantageSettings) -> list[float]:
    """The advantage of each rollout of one whole group."""
    # Exactly 0, so that a flat group is recognised and costs no backward pass.
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    advantages = []
    for index, reward in enumerate(rewards):
        peers = [*rewards[:index], *rewards[index + 1 :]] if settings.leave_one_out else rewards
        advantage = reward - statistics.fmean(peers)
        # Equality is tested exactly: rounding noise taken for spread would be divided by.
        if settings.normalize_by_std and len(set(peers)) > 1:
            advantage /= statistics.stdev(peers) + STD_EPSILON
        advantages.append(advantage)
    return advantages
