"""Grading responses with a weighted mean of rewards."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from omni.datamodules.grading.advice import advice_on_form
from omni.datamodules.grading.functions import FunctionGrader
from omni.datamodules.grading.grader import Grader, PendingScores, Task, check_options
from omni.datamodules.grading.gym import GymGrader
from omni.datamodules.grading.results import failure
from omni.datamodules.grading.reward_model import RewardModel
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.rewards.catalog import BUILT_IN
from omni.datamodules.rewards.markup import with_usual_thinking
from omni.modules.errors import require
from omni.modules.types.prompts import Prompt, Score


class WeightedRewards:
    """The environment of every data set: the weighted mean of the rewards in its recipe.

    It checks its settings at once, but starts no process and loads no weights until it grades.
    """

    def __init__(self, parts: Sequence[RewardSettings]) -> None:
        total = sum(part.weight for part in parts)
        require(
            0 < total < math.inf and all(part.weight >= 0 for part in parts),
            "data.rewards needs at least one reward with a weight above 0, and no negative or infinite weight.",
        )
        self.parts = parts
        self._graders: dict[str, Grader] = {}
        self._shares: dict[str, float] = {}
        # What `format` pays for as thinking is thinking to the other built-in rewards too.
        self._think_tag = next((part.options.get("think_tag") for part in parts if part.name == "format"), None)
        self._readers_of_replies: set[str] = set()
        for number, part in enumerate(parts, 1):
            name = re.split("[.:]", part.name)[-1]  # it names a metric
            name = f"{name}_{number}" if name in self._graders else name
            self._graders[name] = _grader(part)
            self._shares[name] = part.weight / total
            if part.name in BUILT_IN and part.name != "format":
                self._readers_of_replies.add(name)

    @property
    def reads_row(self) -> bool:
        """Whether a reward that is not built in gets the row's columns."""
        return any(getattr(grader, "reads_row", isinstance(grader, GymGrader)) for grader in self._graders.values())

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[Score]:
        with ExitStack() as cleanup:
            return self.start_scoring(prompt, responses, cleanup)()

    def start_scoring(self, prompt: Prompt, responses: Sequence[str], cleanup: ExitStack) -> PendingScores:
        """Like `score`, but it returns at once, so that the groups of a step overlap."""
        return self._start(Task.of(prompt), responses, cleanup)

    def grade(self, response: str, answer: str, row: Mapping[str, Any] = {}, messages: Sequence[Any] = ()) -> Score:
        """Scores one response without a `Prompt`."""
        with ExitStack() as cleanup:
            return self._start(Task(answer, dict(row), list(messages)), [response], cleanup)()[0]

    def advice_on_form(self, responses: Sequence[str], answers: Sequence[str]) -> str:
        """What these rewards read, for the warning of a run whose responses earn nothing."""
        return advice_on_form(self._graders, responses, answers)

    def _start(self, task: Task, responses: Sequence[str], cleanup: ExitStack) -> PendingScores:
        distinct = list(dict.fromkeys(responses))  # equal ones are graded once
        usual = [with_usual_thinking(text, self._think_tag) for text in distinct] if self._think_tag else distinct
        pending = {
            name: grader.start(task, usual if name in self._readers_of_replies else distinct, cleanup)
            for name, grader in self._graders.items()
        }

        def finish() -> list[Score]:
            by_part = {name: dict(zip(distinct, wait(), strict=True)) for name, wait in pending.items()}
            return [self._combine({name: by_part[name][response] for name in by_part}) for response in responses]

        return finish

    def _combine(self, scores: Mapping[str, Score]) -> Score:
        """One response's score from those of the parts. It is correct if every part that judges that says so.

        The extracted answer is that of the weightiest part that looked for one.
        """
        parts: dict[str, float] = {}
        for name, score in scores.items():
            if score.error is not None:
                return failure(f"reward `{name}` {score.error}")
            parts[name] = score.reward
            parts |= {f"{name}/{detail}": value for detail, value in score.parts.items()}
        for name, value in parts.items():
            if not math.isfinite(value):
                return failure(f"reward `{name}` returned {value}")
        verdicts = [score.correct for score in scores.values() if score.correct is not None]
        reward = sum(share * parts[name] for name, share in self._shares.items())
        readers = [name for name, score in scores.items() if score.extracted is not None]
        extracted = scores[max(readers, key=self._shares.__getitem__)].extracted if readers else None
        return Score(reward, all(verdicts) if verdicts else None, parts, extracted=extracted)


def _grader(part: RewardSettings) -> Grader:
    where = f"data.rewards: `{part.name}`"
    require(part.timeout is None or 0 < part.timeout <= 86400, f"{where} needs a timeout above 0, up to 86400 s.")
    require(part.workers is None or part.workers >= 0, f"{where} cannot have a negative number of workers.")
    require(part.workers != 0 or part.timeout is None, f"{where} can have no timeout with 0 workers. Remove one.")
    options: dict[str, Any] = part.options
    if part.name == "gym":
        check_options(part, GymGrader, part)
        return GymGrader(part, **options)
    if part.name == "reward_model":
        require(not (part.timeout or part.workers), f"{where} runs in the trainer. Remove `timeout` and `workers`.")
        check_options(part, RewardModel)
        return RewardModel(**options)
    return FunctionGrader(part)
