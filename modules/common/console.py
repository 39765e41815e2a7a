"""Keeps a console that has gone away from ending a run. Ctrl-C ends `tee` too, and a log's disk may be full."""

import io
import sys
from typing import Any


def outlast_console() -> None:
    """From now on, drop whatever cannot be written to the standard output and error."""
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
