"""Showing text that came from rows or responses, without letting it steer the terminal. It imports no torch.

Omni's log lines and errors pass through here by themselves. A command prints with `show`.
"""

import logging
import sys
from typing import TextIO

from omni.modules.common.console import printable as printable


def show(*lines: object, file: TextIO | None = None) -> None:
    """Print each argument on a line of its own, at once, with nothing in it that the stream cannot take."""
    stream = file or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = printable("\n".join(map(str, lines)))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show_error(error: object) -> None:
    show(f"error: {error}", file=sys.stderr)


class PrintableFormatter(logging.Formatter):
    """Formats log lines as usual, and then makes them `printable`."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
