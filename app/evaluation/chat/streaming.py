"""Writes a reply as it grows, in whole characters, and without anything that could steer the terminal."""

import sys
from itertools import takewhile

from omni.app.run.terminal import printable

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer makes of the first bytes of a character


class Stream:
    """One reply on its way to stdout."""

    def __init__(self) -> None:
        self._shown = ""

    def update(self, text: str) -> None:
        """Take the reply so far. The bytes of an unfinished character wait for the rest."""
        self._write(text.rstrip(_UNFINISHED))

    def finish(self, text: str) -> None:
        self._write(text)
        print(flush=True)

    def _write(self, text: str) -> None:
        if self._shown.startswith(text):
            return
        # A later token can change how earlier ones are read. What is on the screen stays, and the rest follows it.
        same = takewhile(lambda pair: pair[0] == pair[1], zip(self._shown, text, strict=False))
        new = text[len(self._shown) if text.startswith(self._shown) else len(list(same)) :]
        self._shown = text
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(new).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
