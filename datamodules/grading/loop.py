"""One event loop for each process, on which `async` rewards, workers' replies and all HTTP requests are awaited.

It has a thread of its own, so it also serves a notebook, whose thread already runs a loop. It lives as long as the
process, so a reward may keep a client from one call to the next.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id, since a fork leaves the loop's thread behind


def submit(work: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Starts the work without waiting for it. Cancelling the future cancels the work."""
    return asyncio.run_coroutine_threadsafe(work, _loop())


def run(work: Coroutine[Any, Any, Result], timeout: float | None) -> Result:
    """Waits for the work's result. An interrupt cancels the work, and so does the timeout, with a TimeoutError."""
    future = submit(asyncio.wait_for(work, timeout))
    try:
        return future.result()
    finally:
        future.cancel()


def _loop() -> asyncio.AbstractEventLoop:
    process = os.getpid()
    if process not in _loops:
        new = asyncio.new_event_loop()
        if _loops.setdefault(process, new) is new:  # of threads that get here together, one wins
            threading.Thread(target=_keep_running, args=(new,), name="omni-event-loop", daemon=True).start()
    return _loops[process]


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # from a task of a reward's; whoever awaits that gets it too
            loop.run_forever()
