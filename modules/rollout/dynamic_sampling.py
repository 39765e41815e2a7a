"""Dynamic sampling (DAPO): a step draws more prompts until enough of its groups have something to teach."""

from collections.abc import Callable
from dataclasses import replace

from omni.modules.algorithm.shaping import is_informative
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types.rollouts import Group, Step


def draw_until_full(step: Step, settings: RolloutSettings, add_draw: Callable[[], None]) -> None:
    """Add draws to a step that has had its first. The groups that are not informative stay in it, for the metrics.

    `add_draw` adds `step.size` graded groups.
    """
    key = settings.dynamic_sampling
    if key is None:
        return
    draws = 1
    while draws < settings.max_draws and sum(is_informative(group, key) for group in step.groups) < step.size:
        add_draw()
        # The first group stays whole: a step with nothing to train on measures agreement on it.
        step.groups[1:] = [group if is_informative(group, key) else _for_reports(group) for group in step.groups[1:]]
        draws += 1
    step.metrics["draws"] = float(draws)


def _for_reports(group: Group) -> Group:
    """Drop the features and routes that only training needs, so that they do not pile up over the draws."""
    rollouts = tuple(rollout.without_features() for rollout in group.rollouts)
    return replace(group, encoded=replace(group.encoded, media=()), rollouts=rollouts)
