"""Lends Python's and numpy's global generators to an environment's start, seeded for its group."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy

from omni.datamodules.tools.clock import paused

Value = TypeVar("Value")

_STALLS = 2  # starts in a row that time out before the others stop waiting for their turns


class Starts:
    """Runs the starts of one environment's instances. The generators belong to the whole process, so they take turns.

    While its starts keep timing out, they run together and unseeded, so that a step does not wait for each in turn.
    """

    def __init__(self) -> None:
        self._stalls = 0

    async def run(self, start: Callable[[], Coroutine[Any, Any, Value]], seed: int) -> Value:
        turn = _turn(asyncio.get_running_loop())
        with paused():
            await turn.acquire()
        with ExitStack() as loan:
            loan.callback(turn.release)
            if self._stalls < _STALLS:
                loan.enter_context(seeded(seed))
            else:
                loan.close()
            try:
                value = await start()
            except asyncio.CancelledError:  # which is how its time limit ends it
                self._stalls += 1
                raise
            self._stalls = 0
            return value


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds both generators, and puts them back afterwards."""
    python = random.getstate()
    legacy = numpy.random.get_state(legacy=False)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        numpy.random.set_state(legacy)


@cache
def _turn(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
