"""The two event loops of a process. Both last as long as it does, so a reward may keep a client between calls.

background   Omni's own waiting: for workers, servers and downloads. It has a thread of its own.
foreground   The user's `async` rewards, which may block or set signal handlers. The thread that waits runs it.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Result = TypeVar("Result")

_TICKS = 10  # into which `within` divides a time limit


class Loop:
    """An event loop for code that is not `async` itself. It runs only while a thread waits for a result."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._running = threading.Lock()

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Adds the work without waiting for it. Cancelling the future cancels the work."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def result(self, future: Future[Result]) -> Result:
        """Waits for submitted work, and runs all other work meanwhile."""
        if asyncio._get_running_loop() is None:
            self._run_until(future)
        else:  # a notebook's thread already runs a loop, and can run no second one
            threading.Thread(target=self._run_until, args=(future,), daemon=True).start()
        return future.result()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Submits the work and waits for it. An interrupt cancels it."""
        future = self.submit(work)
        try:
            return self.result(future)
        finally:
            future.cancel()

    def _run_until(self, future: Future[Any]) -> None:
        with self._running:
            future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
            while not future.done():
                with suppress(SystemExit):  # from a task of a reward's; whoever awaits that task gets it too
                    self._loop.run_forever()


class _BackgroundLoop(Loop):
    """Runs all the time, on a thread of its own."""

    def __init__(self) -> None:
        super().__init__()
        threading.Thread(target=self._loop.run_forever, name="omni-event-loop", daemon=True).start()

    def result(self, future: Future[Result]) -> Result:
        return future.result()


_loops: dict[tuple[type[Loop], int], Loop] = {}  # by kind and process id, since a forked process needs its own


def background() -> Loop:
    return _only(_BackgroundLoop)


def foreground() -> Loop:
    return _only(Loop)


async def readable(connection: Connection) -> None:
    """Waits until a message has begun to arrive, or the other end is closed."""
    is_ready = asyncio.Event()
    asyncio.get_running_loop().add_reader(connection, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        asyncio.get_running_loop().remove_reader(connection)


async def within(seconds: float, work: Coroutine[Any, Any, Result]) -> Result | None:
    """The work's result, or None if it is cancelled at the time limit.

    The time is counted in ticks, so a stretch in which other work blocks the loop costs this work one tick at most.
    """
    task = asyncio.create_task(work)
    try:
        for _ in range(_TICKS):
            await asyncio.wait([task], timeout=seconds / _TICKS)
            if task.done():
                return task.result()
        return None
    finally:
        task.cancel()


def _only(kind: type[Loop]) -> Loop:
    key = (kind, os.getpid())
    return _loops.get(key) or _loops.setdefault(key, kind())  # of threads that get here together, one wins
