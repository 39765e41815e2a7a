"""Worker processes with a hard time limit.

They are fresh interpreters. `multiprocessing`, and the pools built on it, would either fork a process with torch's
threads or run the user's main script again.
"""

import asyncio
import os
import signal
import subprocess
import sys
import weakref
from contextlib import nullcontext
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from subprocess import PIPE
from typing import Any, NamedTuple

import psutil

from omni.datamodules.grading import loop
from omni.datamodules.grading import worker as program
from omni.datamodules.grading.calling import Call
from omni.datamodules.grading.concurrency import Stalled
from omni.datamodules.grading.results import Outcome, failure

USUAL_WORKERS = min(max((os.cpu_count() or 1) // 2, 1), 4)

_START_SECONDS = 900
_LEAKED_BYTES = 256 << 20
_GRACE_SECONDS = 2  # for a worker to report that it has cancelled an `async` call, before it counts as blocked


class StartError(Exception):
    """A worker could not build its reward."""


class Pool:
    """Workers for one reward. They start when first needed, and end with the pool or the trainer.

    A worker takes one call at a time on each of its `lanes`. Only an `async` reward has use for more than one.
    """

    def __init__(self, builder: bytes, lanes: int) -> None:
        """`builder` is a pickled callable that returns the reward function."""
        self._builder = builder
        self._lanes = lanes
        self._idle: list[_Lane] = []
        self._starting = asyncio.Lock() if lanes > 1 else nullcontext()  # one new worker serves all that wait
        self._unshared = Pool(builder, lanes=1) if lanes > 1 else None
        self._retries = asyncio.Semaphore(min(lanes, USUAL_WORKERS))

    async def call(self, arguments: Call, timeout: float) -> Outcome:
        """Makes one call, or raises `Stalled` at the limit."""
        async with self._starting:
            lane = self._take_idle() or await self._start_worker()
        try:
            score = await self._ask(lane, arguments, timeout)
        except (TimeoutError, EOFError) as error:
            if self._unshared:  # all the worker's calls are lost. Tried alone, only the one at fault fails.
                async with self._retries:
                    return await self._unshared.call(arguments, timeout)
            score = failure(str(error)) if isinstance(error, EOFError) else None
        if score is None:
            raise Stalled(f"timed out after {timeout:g} s")
        return score

    async def _ask(self, lane: "_Lane", arguments: Call, timeout: float) -> Outcome | None:
        """A cancelled call may leave threads and processes behind. So its worker ends, once its other calls have.

        So does one that leaks memory.
        """
        worker = lane.worker
        worker.calls += 1
        score = await lane.ask((arguments, timeout), timeout + (_GRACE_SECONDS if self._unshared else 0))
        worker.calls -= 1
        worker.is_retired |= score is None or worker.has_leaked()
        if not worker.is_retired:
            self._idle.append(lane)
        elif not worker.calls:
            worker.stop()
        return score

    def _take_idle(self) -> "_Lane | None":
        while self._idle:
            lane = self._idle.pop()
            if lane.connection.poll():  # an idle worker has nothing to say, so whatever can be read is its end
                lane.worker.stop()
            if lane.worker.stop.alive and not lane.worker.is_retired:
                return lane
        return None

    async def _start_worker(self) -> "_Lane":
        ours, theirs = zip(*(Pipe() for _ in range(self._lanes)), strict=True)
        worker = _Worker(theirs)
        first, *others = (_Lane(worker, connection) for connection in ours)
        try:
            fault = await first.ask(self._builder, _START_SECONDS)
        except (TimeoutError, EOFError) as error:
            fault = str(error) or f"timed out after {_START_SECONDS} s"
        if fault:
            worker.stop()
            raise StartError(fault)
        self._idle += others
        return first


class _Worker:
    """A process that answers on these connections. It is stopped when the last of its lanes is dropped."""

    def __init__(self, connections: tuple[Connection, ...]) -> None:
        self.calls = 0  # that it is working on
        self.is_retired = False  # it gets no new ones
        self._grading: psutil.Process | None = None  # the supervisor's child
        self._memory_limit = 0
        descriptors = [connection.fileno() for connection in connections]
        # The path goes as arguments: as PYTHONPATH it would also reach any other Python that a reward starts.
        start = f"import sys; sys.path[:] = sys.argv[1:]; from {program.__name__} import main"
        command = [sys.executable, "-uc", f"{start}; main({descriptors}, {os.getpid()})", *sys.path]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, program.STOP_SIGNALS)  # inherited, so it covers the start-up
        try:
            self.process = subprocess.Popen(command, stdin=PIPE, pass_fds=descriptors, start_new_session=True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for connection in connections:
                connection.close()
        self.stop = weakref.finalize(self, self.process.communicate, b"stop")

    def has_leaked(self) -> bool:
        """Whether its memory has doubled since its first call, and grown by `_LEAKED_BYTES`. Ask after each call."""
        try:
            if self._grading is None:
                self._grading = psutil.Process(self.process.pid).children()[0]
                usual = self._grading.memory_info().rss
                self._memory_limit = usual + max(usual, _LEAKED_BYTES)
            return self._grading.memory_info().rss > self._memory_limit
        except (psutil.Error, IndexError):  # it has ended, which its next call will find
            return False


class _Lane(NamedTuple):
    """One connection to a worker."""

    worker: _Worker
    connection: Connection

    async def ask(self, message: Any, timeout: float) -> Any:
        """The worker's reply. Without one the worker is stopped, and this raises TimeoutError or EOFError."""
        try:
            async with asyncio.timeout(timeout):
                await asyncio.to_thread(self.connection.send, message)  # a worker that is stuck does not read
                await loop.readable(self.connection)
            return self.connection.recv()
        except (TimeoutError, asyncio.CancelledError):
            self.worker.stop()
            raise
        except (EOFError, OSError) as error:
            self.worker.stop()
            raise EOFError(f"ended its process with status {self.worker.process.returncode}") from error
