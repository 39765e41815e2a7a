"""Grading responses with a weighted mean of reward functions."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from math_verify.errors import TimeoutException

from omni.datamodules import rewards
from omni.datamodules.grading.settings import RewardSettings
from omni.modules.errors import OmniError, require
from omni.modules.types import Prompt, Score

RewardFunction = Callable[..., float | Score]


class WeightedRewards:
    def __init__(self, parts: Sequence[RewardSettings]) -> None:
        total = sum(part.weight for part in parts)
        require(
            total > 0 and all(part.weight >= 0 for part in parts),
            "data.rewards needs at least one reward with a weight above 0, and no negative weight.",
        )
        self._parts: dict[str, tuple[RewardFunction, float]] = {}
        for number, part in enumerate(parts, 1):
            name = f"{part.name}_{number}" if part.name in self._parts else part.name
            self._parts[name] = (_reward_function(part), part.weight / total)

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[Score]:
        scores = {response: self.grade(response, prompt.answer, prompt.row) for response in set(responses)}
        return [scores[response] for response in responses]

    def grade(self, response: str, answer: str, row: Mapping[str, Any] | None = None) -> Score:
        """Correct means that every part that judges correctness says so."""
        results: dict[str, Score] = {}
        for name, (function, _) in self._parts.items():
            extra = {"row": row} if "row" in inspect.signature(function).parameters else {}
            try:
                results[name] = _as_score(function(response, answer, **extra))
            except (Exception, TimeoutException) as error:  # the run counts and reports these
                return Score(0.0, False, error=f"reward `{name}` raised {type(error).__name__}: {error}")
        verdicts = [result.correct for result in results.values() if result.correct is not None]
        return Score(
            reward=sum(weight * results[name].reward for name, (_, weight) in self._parts.items()),
            correct=all(verdicts) if verdicts else None,
            parts={name: result.reward for name, result in results.items()},
        )


def _as_score(result: float | Score) -> Score:
    score = result if isinstance(result, Score) else Score(float(result), float(result) >= 1)
    if not math.isfinite(score.reward):
        raise ValueError(f"its value is {score.reward}")
    return score


def _reward_function(part: RewardSettings) -> RewardFunction:
    try:
        function = getattr(rewards, part.name) if part.name in rewards.__all__ else pkgutil.resolve_name(part.name)
        signature = inspect.signature(function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise OmniError(
            f"data.rewards: `{part.name}` is neither a built-in reward ({', '.join(rewards.__all__)}) nor the import "
            f"path of a function on PYTHONPATH ({error})."
        ) from error
    try:
        signature.bind("response", "answer", **part.options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[2:]) or "none"
        raise OmniError(f"data.rewards: `{part.name}` {error}. Its options are: {known}.") from error
    return partial(function, **part.options)
