"""Runs checks in another process, so that one which crashes or hangs leaves the rest to be run."""

import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from omni.app.doctor.checks import Check, Status, Verdict
from omni.modules.errors import first_line

# A new interpreter, since CUDA does not survive a fork.
_CONTEXT = multiprocessing.get_context("spawn")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def examine(checks: Sequence[Check], fit_options: Sequence[str], verbose: bool = False) -> Iterator[Verdict]:
    """One verdict for each check, in order. With `verbose`, the libraries' own output is shown."""
    remaining = list(checks)
    while remaining:
        # Checks share a process, since imports take most of their time, until one of them breaks it.
        with tempfile.TemporaryDirectory(prefix="omni-doctor-") as scratch:
            log = None if verbose else Path(scratch, "log")
            with closing(_Worker(remaining, fit_options, log)) as worker:
                while remaining and not worker.is_broken:
                    yield worker.verdict(remaining.pop(0))


class _Worker:
    """A process that runs checks one after another and sends their verdicts, until one of them breaks it."""

    def __init__(self, checks: Sequence[Check], fit_options: Sequence[str], log: Path | None) -> None:
        self.is_broken = False
        self._log = log
        self._connection, theirs = _CONTEXT.Pipe(duplex=False)
        arguments = (checks, tuple(fit_options), dict(os.environ) | _OFFLINE, log, theirs)
        self._process = _CONTEXT.Process(target=_work, args=arguments)
        self._process.start()
        theirs.close()

    def verdict(self, check: Check) -> Verdict:
        """Waits for the next verdict. After an exception the worker is not used again, as a CUDA error lasts."""
        try:
            answered = self._connection.poll(check.seconds)
            answer = self._connection.recv() if answered else f"It did not finish within {check.seconds:g} seconds"
        except EOFError:
            answer = self._describe_crash()
        if isinstance(answer, Verdict):
            return answer
        self.is_broken = True
        return Verdict(Status.FAILED, f"{answer.rstrip('.')}. {check.remedy}")

    def close(self) -> None:
        """Ends the worker, and the processes that its checks have started."""
        assert self._process.pid is not None
        self._connection.close()
        if not self.is_broken:
            self._process.join(1)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(5)  # a process that is stuck in a driver cannot be killed

    def _describe_crash(self) -> str:
        self._process.join(5)
        code = self._process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        output = self._log.read_text(errors="replace").strip() if self._log and self._log.exists() else ""
        return f"Its process {how}" + (f" after printing `{output.splitlines()[-1]:.200}`" if output else "")


def _work(
    checks: Sequence[Check],
    fit_options: tuple[str, ...],
    environment: dict[str, str],
    log: Path | None,
    connection: Connection,
) -> None:
    """Sends a verdict for each check, or the text of the exception with which it stops."""
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    if log is not None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    for check in checks:
        if log is not None:
            sys.stdout.flush()
            log.write_bytes(b"")  # a crash is described by the output of its own check
        try:
            connection.send(pkgutil.resolve_name(check.function)(fit_options))
        except Exception as error:  # whatever a broken library raises
            traceback.print_exc()
            during = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
            connection.send(f"It raised {type(error).__name__}{during}: {first_line(error):.300}")
            return


def _end_with_parent() -> None:
    """Ends the worker when the command ends. In a session of its own, it gets none of the command's signals."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
