"""Draws a run's progress in the way that suits the output: a terminal, a notebook's cell or a log file."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

_REDRAW_SECONDS = 0.5
_LOG_SECONDS = 60.0


class Screen:
    """Keeps two texts up to date, from a thread of its own: the bar, and what is being done right now.

    A terminal gets a line for each. A notebook can redraw only one line, so there they share it. A log file gets no
    bar, and a line about the work at hand whenever nothing was printed for a minute.

    Args:
        bar: Gives the bar for a width, or for any width with None. It is empty where there are no steps to count.
        activity: Gives the second text, which may be empty.
    """

    def __init__(self, bar: Callable[[int | None], str], activity: Callable[[], str]) -> None:
        self._bar = bar
        self._activity = activity
        self._is_terminal = sys.stdout.isatty()
        self.is_live = self._is_terminal or type(sys.stdout).__module__.startswith("ipykernel")
        self._printed_at = time.monotonic()
        self._cleanup = ExitStack()
        self._lines: list[tqdm[Any]] = []
        for position in range(self.is_live + self._is_terminal):
            line = tqdm(
                bar_format="{desc}", file=sys.stdout, position=position, leave=False, dynamic_ncols=self._is_terminal
            )
            self._lines.append(self._cleanup.enter_context(line))
        if self._is_terminal and logging.getLogger("omni").handlers:  # so that a warning goes above the bar
            self._cleanup.enter_context(logging_redirect_tqdm([logging.getLogger("omni")]))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_drawing, name="progress", daemon=True)
        self._thread.start()

    def print(self, text: str) -> None:
        """Write lines that stay."""
        self._printed_at = time.monotonic()
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()

    def draw(self) -> None:
        if self._is_terminal:
            first, second = self._lines
            first.set_description_str(self._bar(first.format_dict["ncols"]))
            second.set_description_str(self._activity())
        elif self.is_live:
            self._lines[0].set_description_str("; ".join(filter(None, (self._bar(None), self._activity()))))
        elif time.monotonic() - self._printed_at >= _LOG_SECONDS and (activity := self._activity()):
            self.print(activity)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._cleanup.close()

    def _keep_drawing(self) -> None:
        while not self._closing.wait(_REDRAW_SECONDS):
            self.draw()
