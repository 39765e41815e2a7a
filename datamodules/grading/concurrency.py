"""The base of the graders that mostly wait: for a worker, a server or a judge."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache, partial

from omni.datamodules.grading import loop
from omni.datamodules.grading.grader import PendingScores, Task
from omni.datamodules.grading.results import failure
from omni.datamodules.grading.settings import RewardSettings
from omni.modules.types.prompts import Score

_STALLED_PROMPTS = 5
_REST_SECONDS = 60


class Stalled(Exception):
    """The grader gave no answer: it timed out or is unavailable. The message becomes the response's error."""


class ConcurrentGrader(ABC):
    """Grades up to `at_once` responses at a time, whichever prompts they belong to.

    It rests for a while once several prompts in a row have stalled. Waiting out each rollout of a step would delay
    the report by hours.
    """

    def __init__(self, part: RewardSettings, at_once: int) -> None:
        self._reward = repr((part.name, part.options))
        self._at_once = at_once
        self._stalled_prompts = 0
        self._resting_until = 0.0
        self._reason_to_rest = ""

    @abstractmethod
    async def grade(self, task: Task, response: str) -> Score:
        """Scores one response, or raises `Stalled`."""

    def event_loop(self) -> loop.Loop:
        """Where `grade` runs."""
        return loop.background()

    def start(self, task: Task, responses: Sequence[str], cleanup: ExitStack) -> PendingScores:
        calls = [self.event_loop().submit(self._grade_in_turn(task, response)) for response in responses]
        for call in calls:
            cleanup.callback(call.cancel)
        return partial(self._collect, calls)

    async def _grade_in_turn(self, task: Task, response: str) -> Score:
        async with _turns(self._reward, self._at_once, self.event_loop()):
            return self._skipped() or await self.grade(task, response)

    def _collect(self, calls: Sequence[Future[Score]]) -> list[Score]:
        """Stalls are counted here, in the order of the prompts. By the order of their ends, they would all be last."""
        if skipped := self._skipped():
            return [skipped] * len(calls)
        scores = []
        stalls = 0
        for call in calls:
            try:
                scores.append(self.event_loop().result(call))
            except Stalled as stall:
                scores.append(failure(str(stall)))
                stalls += 1
        self._stalled_prompts = self._stalled_prompts + 1 if 0 < stalls == len(calls) else 0
        if self._stalled_prompts >= _STALLED_PROMPTS:
            self._reason_to_rest = f"was skipped after {self._stalled_prompts} stalled prompts: {scores[0].error}"
            self._resting_until = time.monotonic() + _REST_SECONDS
        return scores

    def _skipped(self) -> Score | None:
        """What every response gets while the grader rests."""
        return failure(self._reason_to_rest) if time.monotonic() < self._resting_until else None


@cache
def _turns(reward: str, at_once: int, event_loop: loop.Loop) -> asyncio.Semaphore:
    """Data sets with the same reward share its limit. A semaphore serves one loop only."""
    return asyncio.Semaphore(at_once)
