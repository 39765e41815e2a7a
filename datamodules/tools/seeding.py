"""Lends Python's and numpy's global generators to an environment's start, seeded for its group."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy

from omni.datamodules.tools.clock import paused

Value = TypeVar("Value")

_BRIEF_SECONDS = 0.05
_STALLS = 2  # starts in a row that time out before the others stop waiting for them


class Starts:
    """Runs the starts of one environment's instances.

    The generators belong to the whole process, so starts that draw from them take turns. Once the environment has been
    seen to start without a draw, each start is watched only briefly, and the rest of it overlaps with the others.
    """

    def __init__(self) -> None:
        self._draws: bool | None = None  # None until a start has been watched to its end
        self._stalls = 0

    async def run(self, start: Callable[[], Coroutine[Any, Any, Value]], seed: int) -> Value:
        turn = _turn(asyncio.get_running_loop())
        with paused():
            await turn.acquire()
        task = asyncio.create_task(start())  # which begins at the first `await`, and so with the seeded generators
        try:
            try:
                await self._watch(task, seed)
            finally:
                turn.release()
            return await task
        finally:
            self._stalls = 0 if task.done() and not task.cancelled() else self._stalls + 1
            task.cancel()

    async def _watch(self, task: asyncio.Task[Any], seed: int) -> None:
        with seeded(seed) as has_drawn:
            await asyncio.wait([task], timeout=_BRIEF_SECONDS)
            if (self._draws is not False or has_drawn()) and self._stalls < _STALLS:
                await asyncio.wait([task])
            if has_drawn() or (self._draws is None and task.done() and not task.exception()):
                self._draws = has_drawn()


@contextmanager
def seeded(seed: int) -> Iterator[Callable[[], bool]]:
    """Seeds both generators, and puts them back afterwards. Gives a function that tells whether either was used."""
    python = random.getstate()
    legacy = numpy.random.get_state(legacy=False)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    at_first = _states()
    try:
        yield lambda: _states() != at_first
    finally:
        random.setstate(python)
        numpy.random.set_state(legacy)


def _states() -> tuple[Any, ...]:
    state: Any = numpy.random.get_state(legacy=False)
    return random.getstate(), [numpy.asarray(value).tolist() for value in state["state"].values()]


@cache
def _turn(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
