"""Writes a reply as it grows, in whole characters, and without anything that could steer the terminal."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

from omni.app.run.terminal import printable
from omni.modules.engines.engine import Engine, Request
from omni.modules.engines.replies import reply_text
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.policy.policy import Policy
from omni.modules.types.rollouts import Encoded, Rollout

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


class Speaker(Engine):
    """Streams each turn of one reply. `text` is the latest turn so far, or None before its first token."""

    applies_filters = True

    def __init__(self, policy: Policy) -> None:
        self.text: str | None = None
        self._policy = policy

    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        (request,) = requests
        with self.streaming(request.prompt) as on_tokens:
            return TorchEngine(self._policy, on_tokens).generate(requests, temperature, seed)

    @contextmanager
    def streaming(self, prompt: Encoded) -> Iterator[Callable[[list[int]], None]]:
        """Gives the function that takes the tokens of the turn after this prompt."""
        ids: list[int] = []
        stream = Stream()

        def on_tokens(tokens: list[int]) -> None:
            ids.extend(tokens)
            self.text = reply_text(self._policy, prompt, ids)
            stream.update(self.text)

        try:
            yield on_tokens
        finally:
            stream.finish(reply_text(self._policy, prompt, ids))
