"""Grading responses with a weighted mean of rewards."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from omni.datamodules.grading.calling import Outcome
from omni.datamodules.grading.functions import FunctionGrader
from omni.datamodules.grading.grader import Grader, Task, check_options
from omni.datamodules.grading.gym import GymGrader
from omni.datamodules.grading.reward_model import RewardModel
from omni.datamodules.grading.settings import RewardSettings
from omni.modules.errors import require
from omni.modules.types.prompts import Prompt, Score

_STALLED_PROMPTS, _REST_SECONDS = 5, 60


class WeightedRewards:
    """Checks its settings at once, but starts no process and loads no weights until it grades."""

    def __init__(self, parts: Sequence[RewardSettings]) -> None:
        total = sum(part.weight for part in parts)
        require(
            0 < total < math.inf and all(part.weight >= 0 for part in parts),
            "data.rewards needs at least one reward with a weight above 0, and no negative or infinite weight.",
        )
        self._graders: dict[str, Grader] = {}
        self._shares: dict[str, float] = {}
        for number, part in enumerate(parts, 1):
            name = re.split("[.:]", part.name)[-1]  # it names a metric
            name = f"{name}_{number}" if name in self._graders else name
            self._graders[name], self._shares[name] = _Breaker(_grader(part)), part.weight / total

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[Score]:
        return self._score(Task.of(prompt), responses)

    def grade(self, response: str, answer: str, row: Mapping[str, Any] = {}, messages: Sequence[Any] = ()) -> Score:
        """Scores one response without a `Prompt`."""
        return self._score(Task(answer, dict(row), list(messages)), [response])[0]

    def _score(self, task: Task, responses: Sequence[str]) -> list[Score]:
        outcomes: dict[str, dict[str, Outcome]] = {response: {} for response in responses}  # equal ones once
        for name, grader in self._graders.items():
            for response, outcome in zip(outcomes, grader.grade(task, list(outcomes)), strict=True):
                outcomes[response][name] = outcome
        return [self._combine(outcomes[response]) for response in responses]

    def _combine(self, outcomes: Mapping[str, Outcome]) -> Score:
        """Correct means that every part that judges correctness says so."""
        parts: dict[str, float] = {}
        for name, outcome in outcomes.items():
            if "error" in outcome:
                return Score(0.0, False, error=f"reward `{name}` {outcome['error']}")
            parts[name] = outcome["reward"]
            parts |= {f"{name}/{detail}": value for detail, value in outcome.get("parts", {}).items()}
        for name, value in parts.items():
            if not math.isfinite(value):
                return Score(0.0, False, error=f"reward `{name}` returned {value}")
        verdicts = [outcome["correct"] for outcome in outcomes.values() if outcome.get("correct") is not None]
        reward = sum(share * parts[name] for name, share in self._shares.items())
        return Score(reward, all(verdicts) if verdicts else None, parts)


class _Breaker:
    """Rests a grader that has stopped answering. Waiting out each rollout of a step would delay the report by hours."""

    def __init__(self, grader: Grader) -> None:
        self._grader, self._stalled, self._resting_until, self._error = grader, 0, 0.0, ""

    def grade(self, task: Task, responses: Sequence[str]) -> list[Outcome]:
        if time.monotonic() < self._resting_until:
            return [{"error": f"was skipped after {self._stalled} stalled prompts: {self._error}"}] * len(responses)
        outcomes = self._grader.grade(task, responses)
        self._stalled = self._stalled + 1 if outcomes and all(item.get("stalled") for item in outcomes) else 0
        if self._stalled >= _STALLED_PROMPTS:
            self._resting_until, self._error = time.monotonic() + _REST_SECONDS, outcomes[0]["error"]
        return outcomes


def _grader(part: RewardSettings) -> Grader:
    where = f"data.rewards: `{part.name}`"
    require(part.timeout is None or 0 < part.timeout <= 86400, f"{where} needs a timeout above 0, up to 86400 s.")
    require(part.workers is None or part.workers >= 0, f"{where} cannot have a negative number of workers.")
    require(part.workers != 0 or part.timeout is None, f"{where} can have no timeout with 0 workers. Remove one.")
    options: dict[str, Any] = part.options
    if part.name == "gym":
        check_options(part, GymGrader, part.timeout, part.workers)
        return GymGrader(part.timeout, part.workers, **options)
    if part.name == "reward_model":
        require(not (part.timeout or part.workers), f"{where} runs in the trainer. Remove `timeout` and `workers`.")
        check_options(part, RewardModel)
        return RewardModel(**options)
    return FunctionGrader(part)
