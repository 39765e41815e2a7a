"""Reporting a failure, and ending every rank when one of them fails.

Left alone, the others would wait for hours in their next collective. The failed rank would not exit either: its
teardown and NCCL's exit handler wait for them in turn. So the ranks tell each other through the process group's
key-value store, which a thread on each of them watches, and they leave without running exit handlers. Before that, the
same threads save what can be saved.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import distributed

from omni.app.run.stops.causes import out_of_disk, out_of_memory
from omni.app.run.stops.stopping import Stopped
from omni.app.run.stops.store_ranks import SAVING_LIMIT, StoreRanks
from omni.app.run.terminal import show_error
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines.server.client import ServerLost
from omni.modules.errors import OmniError, WriteFailed

MISTAKES = (OmniError, MisconfigurationException)  # shown in a few lines, without a traceback

_POLL_SECONDS = 0.25
_SHARING_SECONDS = 5.0  # for a rank that has met a mistake to hand it to the others
_ARRIVAL_SECONDS = 2.0  # for the other ranks to meet the same failure, or to finish their update
_CLEANUP_SECONDS = 3.0  # for loggers to flush and engines to close
_LAG_SECONDS = 2.0  # of the other ranks behind the first, which Lightning would kill if they failed before it
_FAREWELL = timedelta(seconds=30)
_FINISHED = "finished"

Rescue = Callable[[StoreRanks, BaseException | None], None]  # gets this rank's own error, if it has one


@contextmanager
def ending_together() -> Iterator[None]:
    """If the block fails on one of several ranks, all their processes exit. With one rank it does nothing."""
    global _watch
    watch = _Watch()
    _watch = watch
    watch.start()
    try:
        yield
    except BaseException as error:
        if _is_failure(error) and _has_peers():
            watch.announce(error)
            watch.report_once()
            watch.join()  # which ends the process
        raise
    finally:
        _watch = None
        watch.finish()


@contextmanager
def before_forced_exit(clean_up: Callable[[], None]) -> Iterator[None]:
    """If another rank's failure ends this process within the block, which no `finally` sees, call this first."""
    _clean_ups.append(clean_up)
    try:
        yield
    finally:
        _clean_ups.remove(clean_up)


@contextmanager
def on_failure_of_a_rank(rescue: Rescue) -> Iterator[None]:
    """If one of several ranks fails within the block, each calls this first, beside its training thread."""
    _rescues.append(rescue)
    try:
        yield
    finally:
        _rescues.remove(rescue)


class AnnounceFailures(Callback):
    """Tells the other ranks before Lightning tears down, which may block. It must be the first callback."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if _watch is None or not _is_failure(exception) or _needs_all_ranks_alive(exception):
            return
        if _has_peers():
            _watch.announce(exception)
            _watch.report_once()  # now, since the rescue may hang
            _watch.await_rescue()  # the teardown moves the weights
        elif trainer.strategy.launcher is not None:  # the ranks that it has started still wait to join this one
            trainer.strategy.launcher.kill(signal.SIGKILL)


class _Watch(threading.Thread):
    """Waits for the run's outcome in the store, and ends this process if that is a failure."""

    def __init__(self) -> None:
        super().__init__(name="omni-failure-watch", daemon=True)
        # torchrun keeps its store when it restarts the ranks.
        self._key = f"omni/outcome/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._raised: BaseException | None = None
        self._error: BaseException | None = None  # the same, as it is reported
        self._summary = ""
        self._has_seen_the_end = False
        self._is_over = threading.Event()
        self._has_failed = threading.Event()
        self._is_rescued = threading.Event()
        self._unreported = threading.Lock()

    def announce(self, error: BaseException) -> None:
        """Note this rank's failure, which the thread then puts into the store."""
        self._raised = error
        self._has_failed.set()
        error = out_of_memory(error) or out_of_disk(error) or error
        self._error = error
        kind = "" if isinstance(error, MISTAKES) else f"{type(error).__name__}: "
        summary = f"{kind}{error}".partition("\n")[0].removesuffix(": ")
        self._summary = f"rank {distributed.get_rank()} failed: {summary:.500}"

    def await_rescue(self) -> None:
        self._is_rescued.wait()

    def report_once(self, cause: str = "") -> None:
        """Print this rank's own error, or else `cause`. Later errors only follow from the other ranks' leaving."""
        if not self._unreported.acquire(blocking=False):
            return
        if isinstance(self._error, MISTAKES) or (self._error is None and cause):
            show_error(self._error or cause)
        elif not isinstance(self._error, KeyboardInterrupt | SystemExit | None):
            traceback.print_exception(self._error)

    def finish(self) -> None:
        """End the watch. The first rank takes the store with it, so it waits until the others expect that."""
        self._is_over.set()
        self.join()
        if not _has_peers() or self._has_seen_the_end:
            return
        with suppress(distributed.DistError):
            store = _store()
            store.set(f"{self._key}/{distributed.get_rank()}", "")
            if distributed.get_rank() == 0:
                store.set(self._key, _FINISHED)
                store.wait([f"{self._key}/{rank}" for rank in range(distributed.get_world_size())], _FAREWELL)

    def run(self) -> None:
        while not _has_peers():
            if self._is_over.wait(_POLL_SECONDS):
                return
        rank = distributed.get_rank()
        try:
            cause = self._await_failure(rank)
        except distributed.DistError:
            self._exit(rank, f"rank {rank} stops, because it has lost its connection to rank 0.")
        if cause is not None:
            self._rescue(rank)
            self._exit(rank, cause if rank == 0 else "")

    def _await_failure(self, rank: int) -> str | None:
        """Wait for the outcome. Returns what has failed, or None once the run has ended well."""
        # A second connection, since the process group's own may be held by a call that waits.
        store = _store().clone()  # type: ignore[attr-defined]
        shared_by = time.monotonic() + _SHARING_SECONDS
        while not store.check([self._key]):
            mistake = Ranks.unshared_error
            if mistake is None or _needs_all_ranks_alive(mistake):
                shared_by = time.monotonic() + _SHARING_SECONDS
            elif time.monotonic() > shared_by:
                self.announce(mistake)
            if self._summary:
                store.compare_set(self._key, "", self._summary)  # the first failure is the one that counts
            elif self._is_over.wait(_POLL_SECONDS):
                return None
        outcome = store.get(self._key).decode()
        if outcome != _FINISHED:
            return outcome
        self._has_seen_the_end = True
        store.set(f"{self._key}/{rank}", "")
        while self._error is None:  # this rank can still fail by itself
            if self._is_over.wait(_POLL_SECONDS):
                return None
        return ""

    def _rescue(self, rank: int) -> None:
        if not _rescues:
            return
        limit = threading.Timer(SAVING_LIMIT.total_seconds(), _give_up)  # a broken GPU may never answer
        limit.daemon = True
        limit.start()
        self._has_failed.wait(_ARRIVAL_SECONDS)
        try:
            store = distributed.PrefixStore(f"{self._key}/rescue", _store().clone())  # type: ignore[attr-defined]
            for rescue in list(_rescues):
                rescue(StoreRanks(rank, distributed.get_world_size(), store=store), self._raised)
        except Exception:  # the process must end whatever happens here
            traceback.print_exc()

    def _exit(self, rank: int, cause: str) -> NoReturn:
        self._is_rescued.set()
        time.sleep(_CLEANUP_SECONDS)
        try:
            for clean_up in list(_clean_ups):
                clean_up()
            self.report_once(cause)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:  # even if the log can no longer be written
            time.sleep(2 * _POLL_SECONDS + (_LAG_SECONDS if rank else 0))
            code = self._error.code if isinstance(self._error, SystemExit) else 1
            os._exit(code if isinstance(code, int) else 1)


_watch: _Watch | None = None
_clean_ups: list[Callable[[], None]] = []
_rescues: list[Rescue] = []


def _give_up() -> NoReturn:
    try:
        show_error(f"Saving after the failure has taken {SAVING_LIMIT}, and is given up.")
    finally:
        os._exit(1)


def _has_peers() -> bool:
    return distributed.is_initialized() and distributed.get_world_size() > 1


def _is_failure(error: BaseException) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else not isinstance(error, Stopped)


def _needs_all_ranks_alive(error: BaseException) -> bool:
    """Whether all ranks come to raise this error, and must be left to write a checkpoint or remove a broken one."""
    return isinstance(error, ServerLost | WriteFailed)


def _store() -> distributed.Store:
    return distributed.distributed_c10d._get_default_store()
