"""`omni accept`: whether a run met the thresholds of its recipe."""

import argparse
import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from omni.app.options.recipes import resolve_recipes
from omni.app.run.records import InputError, Run, read_config, read_run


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
            raise InputError(f"acceptance: give {self.metric} `above`, `below`, or both with room between them.")
        steps = [step for step in (self.at_step, self.within_steps) if step is not None]
        if len(steps) > 1 or not all(isinstance(step, int) and step >= 0 for step in steps):
            raise InputError(f"acceptance: give {self.metric} `at_step` or `within_steps`, as a count, or neither.")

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
        """Positive where the value meets the threshold."""
        low, high = self.bounds
        return -math.inf if value is None else min(value - low, high - value)


@dataclass(frozen=True)
class Verdict:
    threshold: str
    status: Literal["met", "missed", "pending"]
    evidence: str


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "omni accept", description="Exits with 1 unless the run has met every threshold.", allow_abbrev=False
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="The run folder.")
    parser.add_argument("--config", metavar="RECIPE", help="Take the thresholds from this recipe instead of the run's.")
    options = parser.parse_args(arguments)
    run = read_run(options.run)
    try:
        source = resolve_recipes(["--config", options.config])[1][0] if options.config else run.folder / "config.yaml"
    except FileNotFoundError as error:
        raise InputError(str(error)) from error
    verdicts = [judge(run, threshold) for threshold in read_thresholds(read_config(source).get("acceptance"), source)]
    if not verdicts:
        raise InputError(f"{source} states no thresholds. Give --config a file with an `acceptance:` list.")
    for verdict in verdicts:
        print(f"{verdict.status:<8} {verdict.threshold}: {verdict.evidence}")
    met = sum(verdict.status == "met" for verdict in verdicts)
    print(f"{run.folder} meets {met} of {len(verdicts)} thresholds.")
    return int(met < len(verdicts))


def read_thresholds(entries: Any, source: Path) -> list[Threshold]:
    def bounds(entry: dict[str, Any]) -> dict[str, float]:  # YAML reads 1e-3 as text
        return {key: float(entry[key]) for key in ("above", "below") if entry.get(key) is not None}

    try:
        return [Threshold(**entry | bounds(entry)) for entry in entries or []]
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{source}: `acceptance` must be a list such as [{{metric: train/reward, above: 0.5}}], with the keys "
            f"{', '.join(option.name for option in fields(Threshold))} ({error})."
        ) from error


def judge(run: Run, threshold: Threshold) -> Verdict:
    """A value that is absent or not finite never counts as met."""
    series, name = run.metrics.get(threshold.metric, {}), str(threshold)
    if threshold.at_step is not None:
        deadline, steps = threshold.at_step, [step for step in series if step == threshold.at_step]
    elif threshold.within_steps is not None:
        deadline, steps = threshold.within_steps, [step for step in series if step <= threshold.within_steps]
    else:
        deadline, steps = run.planned_steps or 1, list(series)
    is_open = run.step < deadline
    so_far = f"; the run is at step {run.step}" if is_open else ""
    if not steps:
        similar = [] if series else difflib.get_close_matches(str(threshold.metric), run.metrics, 1, 0.8)
        hint = f" (did you mean {similar[0]}?)" if similar else ""
        return Verdict(name, "pending" if is_open else "missed", f"no such value was logged{hint}{so_far}")
    needs_one = threshold.within_steps is not None
    step = (max if needs_one else min)(steps, key=lambda step: threshold.margin(series[step]))
    holds = threshold.margin(value := series[step]) > 0
    extreme = "" if threshold.at_step is not None else "best " if needs_one else "worst "
    evidence = f"{extreme}{'not finite' if value is None else f'{value:.4g}'} at step {step}"
    if is_open and holds != needs_one:  # later steps can still change the outcome
        return Verdict(name, "pending", evidence + so_far)
    return Verdict(name, "met" if holds else "missed", evidence)
