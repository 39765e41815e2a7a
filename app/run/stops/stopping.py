"""Stopping between two steps, on a signal or ahead of a deadline."""

import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from omni.modules.errors import OmniError

DEADLINE = "checkpoint.must_save_by"
OUT_OF_TIME = 75  # the exit status on which the batch script requeues
MARKER_VARIABLE = "OMNI_STATUS_MARKER"  # the batch script looks for a file of this name, a dot and a status
_STDERR = 2
_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # the last comes as a terminal is closed


class Stopped(Exception):
    """Leaves the training loop on every rank, once the last step is saved."""

    def __init__(self, reason: str, step: int) -> None:
        super().__init__(f"Stopped at step {step} for {reason}")
        # Never 0, so that whatever was to follow a finished run does not start.
        self.exit_status = OUT_OF_TIME if reason in (DEADLINE, "SIGUSR1") else 128 + signal.Signals[reason]
        leave_marker(self.exit_status)  # now, because a rank may be killed on its way out


def leave_marker(status: int) -> None:
    """Tell the batch script how training ended. srun's status cannot, once it has killed a rank that exits slowly."""
    if marker := os.environ.get(MARKER_VARIABLE):
        with suppress(OSError):  # the exit status is still there
            Path(f"{marker}.{status}").touch()


def parse_duration(text: str | None, key: str) -> int | None:
    """Read `3h45m` as seconds. Units are required: YAML reads 3:45:00 as a number, and SLURM 3:45 as minutes."""
    if text is None:
        return None
    match = re.fullmatch(r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?", str(text).replace(" ", ""))
    if not match or not any(match.groups()):
        raise OmniError(f"{key} is {text}. Write a duration with units, such as 3h45m or 90s.")
    return sum(int(count) * unit for count, unit in zip(match.groups("0"), (86400, 3600, 60, 1), strict=True))


class StopRequests:
    """Notes signals and watches the deadline, so that the run can stop at the next boundary between two steps.

    The signal handlers only take note. Saving from one, as Lightning's does, would catch a rank in mid-update.
    """

    def __init__(self, deadline: int | None) -> None:
        started = float(os.environ.get("SLURM_JOB_START_TIME") or psutil.Process().create_time())
        self._deadline = None if deadline is None else started + deadline
        self.received: str | None = None  # the name of the first signal
        self._on_signal: Callable[[], None] | None = None
        self._previous_handlers: dict[int, Any] = {}
        self._last_boundary: float | None = None
        self._longest_step = 0.0
        self._longest_save: float | None = None

    def listen(self, on_signal: Callable[[], None] | None = None) -> None:
        """Take over the signals, until `stop_listening`. `on_signal` is called from their handler."""
        self._on_signal = on_signal
        if threading.current_thread() is threading.main_thread() and not self._previous_handlers:
            is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            numbers = [number for number in _SIGNALS if not (is_under_nohup and number == signal.SIGHUP)]
            self._previous_handlers = {number: signal.signal(number, self._note) for number in numbers}

    def stop_listening(self) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        self._previous_handlers = {}

    def before_step(self) -> str | None:
        """Why the next step should not begin, if there is a reason."""
        now = time.time()
        is_first = self._last_boundary is None
        self._longest_step = max(self._longest_step, now - (self._last_boundary or now))
        self._last_boundary = now
        # An untimed save is allowed as long as a step. One step always runs, or a job could requeue for ever.
        needed = self._longest_step + (self._longest_step if self._longest_save is None else self._longest_save)
        is_late = self._deadline is not None and not is_first and now + needed >= self._deadline
        return self.received or (DEADLINE if is_late else None)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time a save, so that the deadline leaves room for the next."""
        start = time.time()
        yield
        self._longest_save = max(self._longest_save or 0.0, time.time() - start)

    def _note(self, number: int, frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if number == signal.SIGINT:
            if self.received == name:
                raise KeyboardInterrupt
            with suppress(OSError):  # the same Ctrl-C has ended `tee`
                os.write(_STDERR, b"\nSaving after this step. Ctrl-C again quits at once.\n")
        self.received = self.received or name
        if self._on_signal is not None:
            self._on_signal()
