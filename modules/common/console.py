"""Keeps a console from harming a run, and a run's texts from steering the console."""

import io
import re
import sys
from typing import Any

# Control characters but for newline and tab, and halves of surrogate pairs, which no stream can write.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with each control character written out, as Python would: `\\x1b` for an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(text: str, length: int) -> str:
    """About `length` characters of a text, from both its ends."""
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def outlast_console() -> None:
    """From now on, drop whatever cannot be written to the standard output and error.

    Ctrl-C ends `tee` too, and a log's disk may be full.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):  # else the program has put its own there
            file = io.BufferedWriter(_Dropping(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True))


class _Dropping(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)  # nothing is written to a full pipe that does not block
        except OSError:
            return len(data)
