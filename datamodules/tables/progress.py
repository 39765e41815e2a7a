"""Shows how far a long pass over rows has come. A short one shows nothing."""

import math
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from lightning.pytorch.utilities import rank_zero_only
from tqdm.auto import tqdm

Item = TypeVar("Item")
Advance = Callable[[int], object]  # takes how many more are done

DELAY_SECONDS = 1.5
LOG_SECONDS = 30.0  # between the lines of a log file, which keeps each


@dataclass
class _Pause:
    """The time before which no further line goes to a log file."""

    until: float = -math.inf


_pause_of_files = _Pause()  # one for all, since a data set may have a thousand shards


@contextmanager
def progress(
    title: str, total: int, unit: str = "rows", on_any_rank: bool = False, of_a_file: bool = False
) -> Iterator[Advance]:
    """A bar in a terminal or a notebook, and elsewhere a plain line now and then. Only the first rank shows it.

    `on_any_rank` is for work that one rank does for all, whichever comes first. `of_a_file` is for a pass over one of
    the files of a data set, whose lines in a log take turns with those of the others.
    """
    if not on_any_rank and getattr(rank_zero_only, "rank", 0) > 0:
        yield lambda _: None
    elif sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
        with tqdm(
            desc=title, total=total, unit=f" {unit}", unit_scale=total >= 10**6, delay=DELAY_SECONDS, leave=False
        ) as bar:
            yield bar.update
    else:
        yield _LogLines(title, total, unit, _pause_of_files if of_a_file else _Pause()).advance


def with_progress(
    items: Collection[Item], title: str, unit: str = "rows", on_any_rank: bool = False, of_a_file: bool = False
) -> Iterator[Item]:
    """The items, with `progress` over the loop that takes them."""
    with progress(title, len(items), unit, on_any_rank, of_a_file) as advance:
        for item in items:
            yield item
            advance(1)


class _LogLines:
    def __init__(self, title: str, total: int, unit: str, pause: _Pause) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._pause = pause
        self._done = 0
        self._first_due = monotonic() + DELAY_SECONDS

    def advance(self, count: int) -> None:
        self._done += count
        now = monotonic()
        if now >= self._first_due and now >= self._pause.until and self._done < self._total:
            self._pause.until = now + LOG_SECONDS
            print(f"{self._title}: {self._done:,} of {self._total:,} {self._unit}", file=sys.stderr, flush=True)
