"""Shares a pass over many rows among this machine's cores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

_MAX_WORKERS = 16
_FEWEST_PARTS_EACH = 4  # less would not pay for starting a process

_work: Callable[[range], Any]  # set once in each worker process, so that a task is only a range


def in_workers(work: Callable[[range], Result], parts: Sequence[range]) -> Iterator[Result]:
    """Like `map`. The workers are forked, so they share the tables. If they fail, this process does the rest."""
    done = 0
    if (count := worker_count(parts)) > 1:
        with suppress(BrokenProcessPool, OSError):
            for result in _forked(work, parts, count):
                yield result
                done += 1
    yield from map(work, parts[done:])


def worker_count(parts: Sequence[range]) -> int:
    return min(_usable_cores(), len(parts) // _FEWEST_PARTS_EACH, _MAX_WORKERS)


def _usable_cores() -> int:
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if can_fork else 1


def _forked(work: Callable[[range], Result], parts: Sequence[range], count: int) -> Iterator[Result]:
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (work,))
    try:
        yield from pool.map(_work_on, parts)
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in set(multiprocessing.active_children()) - others:  # left by a pool that could not start all
            worker.kill()


def _start_worker(work: Callable[[range], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # or a collection would copy every page of the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker that outlived a killed parent would keep its locks, and the next start would wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work_on(part: range) -> Any:
    return _work(part)
