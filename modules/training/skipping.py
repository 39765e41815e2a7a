"""Counts the updates that are skipped because their gradient is not finite, and says when there are too many."""

from collections import Counter

import torch
from torch import Tensor

from omni.modules.errors import require

_JUDGED_STEPS = 10


def spoiling_the_gradient(loss: Tensor) -> Tensor:
    """The loss itself, but if it is not finite, neither is its gradient. So the gradient alone decides on skipping."""
    return loss * torch.where(loss.isfinite(), 1.0, torch.nan)


class SkippedUpdates:
    """Those of a run. The steps are numbered from 1."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self.by_step: Counter[int] = Counter()

    def latest(self, step: int) -> list[int]:
        """The steps that have skipped an update, among those that are judged with this one."""
        return [number for number in self.by_step if number > step - _JUDGED_STEPS]

    def check(self, step: int, run_length: int, figures: str) -> None:
        """Raise if too many of the latest steps have skipped an update, or all of a shorter run.

        `figures` are those of the update that this step has just skipped.
        """
        latest = self.latest(step)
        require(
            len(latest) <= self._max_steps and len(latest) < run_length,
            f"Step {step} gave {figures}, so the update was not applied. That has happened in step "
            f"{', '.join(map(str, latest))}, and model.optimizer.max_skipped_steps allows it in {self._max_steps} of "
            f"{_JUDGED_STEPS} steps, but never in all of a run. Lower model.optimizer.learning_rate; if it is so from "
            "the first step, try --trainer.precision 32-true and --model.policy.share_prompts never.",
        )
