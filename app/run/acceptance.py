"""Whether a run met the thresholds of its recipe. `omni accept` and `omni report` show the verdicts."""

import difflib
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from omni.app.run.folder import Run
from omni.modules.errors import OmniError


@dataclass(frozen=True, kw_only=True)
class Threshold:
    """A bound on a metric. Without `at_step` or `within_steps`, it must hold at every step."""

    metric: str
    """A name in metrics.jsonl, such as `train/reward`."""
    above: float | None = None
    """The value must be greater than this."""
    below: float | None = None
    """The value must be less than this."""
    at_step: int | None = None
    """It must hold at this step."""
    within_steps: int | None = None
    """It must hold at least once, at this step or earlier."""

    def __post_init__(self) -> None:
        low, high = self.bounds
        if (self.above is None and self.below is None) or not low < high:
            raise OmniError(f"acceptance: give {self.metric} `above`, `below`, or both with room between them.")
        steps = [step for step in (self.at_step, self.within_steps) if step is not None]
        if len(steps) > 1 or not all(isinstance(step, int) and step >= 0 for step in steps):
            raise OmniError(f"acceptance: give {self.metric} `at_step` or `within_steps`, as a count, or neither.")

    def __str__(self) -> str:
        named = (("above", self.above), ("below", self.below))
        bounds = " and ".join(f"{name} {value:g}" for name, value in named if value is not None)
        if self.within_steps is not None:
            return f"{self.metric} {bounds} within {self.within_steps} steps"
        return f"{self.metric} {bounds} at {'every step' if self.at_step is None else f'step {self.at_step}'}"

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf if self.above is None else self.above, math.inf if self.below is None else self.below

    def margin(self, value: float | None) -> float:
        """How far the value lies within the bounds. It is positive where the value meets the threshold."""
        low, high = self.bounds
        return -math.inf if value is None else min(value - low, high - value)


@dataclass(frozen=True)
class Verdict:
    """How a run stands to one threshold. It is `pending` while later steps can still change the outcome."""

    threshold: str
    status: Literal["met", "missed", "pending"]
    evidence: str


def read_thresholds(entries: Any, source: Path) -> list[Threshold]:
    """Read the `acceptance` list of a configuration."""

    def bounds(entry: dict[str, Any]) -> dict[str, float]:  # YAML reads 1e-3 as text
        return {key: float(entry[key]) for key in ("above", "below") if entry.get(key) is not None}

    try:
        return [Threshold(**entry | bounds(entry)) for entry in entries or []]
    except (AttributeError, TypeError, ValueError) as error:
        raise OmniError(
            f"{source}: `acceptance` must be a list such as [{{metric: train/reward, above: 0.5}}], with the keys "
            f"{', '.join(option.name for option in fields(Threshold))} ({error})."
        ) from error


def judge(run: Run, threshold: Threshold) -> Verdict:
    """Hold a run against a threshold. A value that is absent or not finite never counts as met."""
    series = run.metrics.get(threshold.metric, {})
    name = str(threshold)
    if threshold.at_step is not None:
        deadline = threshold.at_step
        steps = [step for step in series if step == deadline]
    elif threshold.within_steps is not None:
        deadline = threshold.within_steps
        steps = [step for step in series if step <= deadline]
    else:
        deadline = run.planned_steps or 1
        steps = list(series)
    is_open = run.step < deadline
    so_far = f"; the run is at step {run.step}" if is_open else ""
    if not steps:
        similar = [] if series else difflib.get_close_matches(str(threshold.metric), run.metrics, 1, 0.8)
        hint = f" (did you mean {similar[0]}?)" if similar else ""
        return Verdict(name, "pending" if is_open else "missed", f"no such value was logged{hint}{so_far}")
    needs_one = threshold.within_steps is not None
    step = (max if needs_one else min)(steps, key=lambda step: threshold.margin(series[step]))
    value = series[step]
    holds = threshold.margin(value) > 0
    extreme = "" if threshold.at_step is not None else "best " if needs_one else "worst "
    evidence = f"{extreme}{'not finite' if value is None else f'{value:.4g}'} at step {step}"
    if is_open and holds != needs_one:  # later steps can still change the outcome
        return Verdict(name, "pending", evidence + so_far)
    return Verdict(name, "met" if holds else "missed", evidence)
