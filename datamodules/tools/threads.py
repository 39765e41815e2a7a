"""Where the user's code runs. It may block or hang, so it never runs on Omni's own loop, and only in daemon threads.

a plain function     a new thread for each call
an `async` function  one event loop for all of them, so that they can share a client
an environment       a thread for each instance, with an event loop of its own if it has `async` methods
"""

import asyncio
import inspect
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from omni.datamodules.tools.clock import paused

_LOOK_SECONDS = 0.05  # between two looks at the shared loop
_PATIENCE_SECONDS = 20.0  # of a call that is caught on the shared loop behind one that has been given up


class Raised(Exception):
    """Carries what the user's code raised. A bare `SystemExit` or `StopIteration` would break an event loop."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class Worker:
    """A thread that runs functions in the order in which they come, and awaits what an `async` one returns."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._interrupt: tuple[Future[Any], Callable[[], Any]] | None = None  # for the job that is being awaited
        threading.Thread(target=self._serve, name="omni-tool", daemon=True).start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        job: Future[Any] = Future()
        self._jobs.put((function, job))
        return job

    async def run(self, function: Callable[[], Any]) -> Any:
        """The function's result, or `Raised`. Cancelling drops a function that has not begun, and an `async` one."""
        job = self.submit(function)
        try:
            return await asyncio.wrap_future(job)
        finally:
            if (interrupt := self._interrupt) and interrupt[0] is job:
                with suppress(RuntimeError):  # the loop has just been closed
                    interrupt[1]()

    def stop(self) -> None:
        """End the thread after the functions that it already has."""
        self._jobs.put(None)

    def _serve(self) -> None:
        runner = asyncio.Runner(loop_factory=_new_loop)  # which makes its loop on first use
        for function, job in iter(self._jobs.get, None):
            if not job.set_running_or_notify_cancel():
                continue
            try:
                value = function()
                job.set_result(runner.run(self._awaited(value, job)) if inspect.isawaitable(value) else value)
            except BaseException as error:
                job.set_exception(error if isinstance(error, Raised) else Raised(error))
        runner.close()

    async def _awaited(self, work: Awaitable[Any], job: Future[Any]) -> Any:
        loop = asyncio.get_running_loop()
        task: Any = asyncio.current_task()
        self._interrupt = (job, lambda: loop.call_soon_threadsafe(task.cancel))
        try:
            return await _caught(work)
        finally:
            self._interrupt = None


async def in_new_thread(function: Callable[[], Any]) -> Any:
    """The function's result, or `Raised`. If it hangs, only its thread is lost."""
    worker = Worker()
    try:
        return await worker.run(function)
    finally:
        worker.stop()


async def on_shared_loop(work: Awaitable[Any]) -> Any:
    """What a call of an `async` function comes to, or `Raised`. Its clock stops while another call blocks the loop."""
    while True:
        loops = _shared.setdefault(os.getpid(), [])
        # The first one serves again as soon as it is free, since the tools' clients belong to it.
        if (loop := next((each for each in loops if not each.is_lost()), None)) is None:
            loop = _SharedLoop()
            loops.append(loop)
        with suppress(_NotBegun):
            return await loop.run(work)


class _NotBegun(Exception):
    """The loop was lost before it came to this call, which can therefore go to another."""


class _SharedLoop:
    """An event loop that knows which call is holding it. It is lost while that is a call which has been given up."""

    def __init__(self) -> None:
        self._loop = _new_loop()
        self._calls: WeakKeyDictionary[asyncio.Task[Any], Future[Any]] = WeakKeyDictionary()  # that each task serves
        self._given_up: dict[Future[Any], float] = {}  # and when. They are forgotten once the loop runs again.
        self._loop.set_task_factory(self._task)
        threading.Thread(target=self._serve, name="omni-async-tools", daemon=True).start()

    def is_lost(self) -> bool:
        return self._lost_for() > _LOOK_SECONDS

    async def run(self, work: Awaitable[Any]) -> Any:
        call: Future[Any] = Future()
        task = asyncio.run_coroutine_threadsafe(self._answer(work, call), self._loop)
        result = asyncio.wrap_future(call)
        try:
            with paused(lambda: self._holder() not in (None, call)):
                while not result.done():
                    await asyncio.wait([result], timeout=_LOOK_SECONDS)
                    if self.is_lost() and call.cancel():
                        raise _NotBegun
                    if self._lost_for() > _PATIENCE_SECONDS and not call.done():
                        raise RuntimeError("another `async` tool blocks the event loop. Make that a plain function")
            return result.result()
        finally:
            if not call.cancel() and not call.done():
                self._given_up[call] = time.monotonic()
                self._loop.call_soon_threadsafe(self._given_up.pop, call)
            result.cancel()
            task.cancel()

    def _serve(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task of a tool's; whoever awaits that gets it too
                self._loop.run_forever()

    async def _answer(self, work: Awaitable[Any], call: Future[Any]) -> None:
        if not call.set_running_or_notify_cancel():
            return
        task: Any = asyncio.current_task()
        self._calls[task] = call
        try:
            call.set_result(await _caught(work))
        except Raised as error:
            call.set_exception(error)

    def _task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(work, loop=loop, **options)
        if call := self._holder():
            self._calls[task] = call
        return task

    def _holder(self) -> Future[Any] | None:
        task = asyncio.current_task(self._loop)
        return None if task is None else self._calls.get(task)

    def _lost_for(self) -> float:
        call = self._holder()
        now = time.monotonic()
        return 0 if call is None else now - self._given_up.get(call, now)


_shared: dict[int, list[_SharedLoop]] = {}  # by process id, since a forked process needs its own


class _DaemonExecutor(ThreadPoolExecutor):
    """Serves a tool's `asyncio.to_thread`. The usual one has few threads, and the process waits for them to end."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        job: Future[Any] = Future()

        def run() -> None:
            if job.set_running_or_notify_cancel():
                try:
                    job.set_result(function(*arguments, **keywords))
                except BaseException as error:
                    job.set_exception(error)

        threading.Thread(target=run, name="omni-tool", daemon=True).start()
        return job


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    return loop


async def _caught(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except GeneratorExit:  # the process is ending
        raise
    except BaseException as error:
        raise Raised(error) from None
