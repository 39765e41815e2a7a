"""The learning rate as a function of the step, so that a resumed run needs no scheduler state."""

import math

from omni.modules.settings.training import OptimizerSettings


def learning_rate(settings: OptimizerSettings, finished_steps: int, total_steps: int) -> float:
    """The rate of the next step: a linear warm-up, then constant or a cosine decay."""
    if finished_steps < settings.warmup_steps:
        start = settings.warmup_start_factor
        return settings.learning_rate * (start + (1 - start) * finished_steps / settings.warmup_steps)
    if settings.schedule == "constant":
        return settings.learning_rate
    progress = (finished_steps - settings.warmup_steps) / max(total_steps - settings.warmup_steps, 1)
    share = (1 + math.cos(math.pi * min(progress, 1))) / 2
    return settings.final_learning_rate + share * (settings.learning_rate - settings.final_learning_rate)
