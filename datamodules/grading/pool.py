"""Worker processes with a hard time limit.

They are fresh interpreters. `multiprocessing`, and the pools built on it, would either fork a process with torch's
threads or run the user's main script again.
"""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from omni.datamodules.grading import worker as program
from omni.datamodules.grading.calling import Outcome

_START_SECONDS = 900


class StartError(Exception):
    """A worker could not build its reward."""


class Pool:
    """Workers for one reward. They start when first needed, and end with the pool or the trainer."""

    def __init__(self, builder: bytes) -> None:
        """`builder` is a pickled callable that returns the reward function."""
        self._builder = builder
        self._idle: list[_Worker] = []

    def map(self, calls: Sequence[tuple[Any, ...]], size: int, timeout: float) -> list[Outcome]:
        busy: set[_Worker] = set()
        with ThreadPoolExecutor(size) as threads:
            try:
                return list(threads.map(lambda arguments: self._call(arguments, timeout, busy), calls))
            finally:  # only an interrupt or a failed start leaves any
                for worker in list(busy):
                    worker.stop()

    def _call(self, arguments: tuple[Any, ...], timeout: float, busy: set["_Worker"]) -> Outcome:
        ready = self._take_idle()
        worker = ready or _Worker()
        busy.add(worker)
        if not ready and (failure := worker.ask(self._builder, _START_SECONDS)):
            raise StartError(failure["error"])
        outcome = worker.ask(arguments, timeout)
        busy.remove(worker)
        self._idle.append(worker)
        return outcome

    def _take_idle(self) -> "_Worker | None":
        with suppress(IndexError):
            while (worker := self._idle.pop()).has_ended():
                worker.stop()
            return worker
        return None


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        # The path goes as arguments: as PYTHONPATH it would also reach any other Python that a reward starts.
        start = f"import sys; sys.path[:] = sys.argv[1:]; from {program.__name__} import main"
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, program.STOP_SIGNALS)  # inherited, so it covers the start-up
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-uc", f"{start}; main({theirs.fileno()}, {os.getpid()})", *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.stop = weakref.finalize(self, self._process.communicate, b"stop")

    def has_ended(self) -> bool:
        """Of an idle worker, which has nothing else to say."""
        return not self.stop.alive or self._connection.poll()

    def ask(self, message: Any, timeout: float) -> Outcome:
        try:
            self._connection.send(message)
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            self.stop()
            return {"error": f"ended its process with status {self._process.returncode}"}
        self.stop()
        return {"error": f"timed out after {timeout:g} s", "stalled": True}
