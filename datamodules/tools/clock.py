"""Time limits that count only the time in which the work could run."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

Value = TypeVar("Value")

_TICKS = 20  # into which a limit is divided, at least
_LONGEST_TICK = 0.1

_excuses: ContextVar[list[Callable[[], bool]]] = ContextVar("excuses")


class Overdue(Exception):
    """The work took longer than its limit. Unlike a `TimeoutError`, it never comes from the work itself."""


async def limited(seconds: float, work: Coroutine[Any, Any, Value]) -> Value:
    """The work's result. At the limit, the work is cancelled and `Overdue` is raised.

    The time is counted in ticks, so a stretch in which the whole process stands still costs one tick at most.
    """
    excuses: list[Callable[[], bool]] = []
    context = copy_context()
    context.run(_excuses.set, excuses)
    task = asyncio.create_task(work, context=context)
    tick = min(seconds / _TICKS, _LONGEST_TICK)
    spent = 0.0
    try:
        while spent < seconds:
            await asyncio.wait([task], timeout=tick)
            if task.cancelled():  # from within, as when a connection ends under it
                raise ConnectionAbortedError("it was cancelled")
            if task.done():
                return task.result()
            if not any(excuse() for excuse in excuses):
                spent += tick
        raise Overdue(f"timed out after {seconds:g} s")
    finally:
        task.cancel()


@contextmanager
def paused(whenever: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Within `limited` work: stop its clock while it waits for others."""
    excuses = _excuses.get([])
    excuses.append(whenever)
    try:
        yield
    finally:
        excuses.remove(whenever)
