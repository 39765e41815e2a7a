"""What narrows the choice of each token, and the texts that end a response."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

from omni.modules.errors import require

_TYPED_NEWLINE = re.compile(r"\\(\\?)n")


@dataclass(frozen=True)
class Filters:
    """Cuts unlikely tokens from a distribution. As in vLLM: after the temperature, `min_p`, then `top_k`, then `top_p`.

    Each works on what the one before has left. The defaults cut nothing.
    """

    top_p: float = 1.0  # keep the fewest likeliest tokens whose probabilities add up to this
    top_k: int = 0  # keep this many of the likeliest, and any that tie with the last
    min_p: float = 0.0  # keep those that are at least this share as likely as the likeliest

    def __post_init__(self) -> None:
        if self.top_k == -1:  # how verl and earlier vLLM switch it off
            object.__setattr__(self, "top_k", 0)

    @property
    def in_use(self) -> dict[str, float]:
        """Those that cut something, by name."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def check(self, prefix: str = "") -> None:
        """Refuse values out of range. `prefix` stands before the names in the user's options."""
        require(0 < self.top_p <= 1, f"{prefix}top_p is {self.top_p}; it must be above 0 and at most 1, which is off.")
        require(
            isinstance(self.top_k, int) and self.top_k >= 0,
            f"{prefix}top_k is {self.top_k}; it must be a whole number of tokens, or 0 for all.",
        )
        require(0 <= self.min_p <= 1, f"{prefix}min_p is {self.min_p}; it must lie between 0, which is off, and 1.")


NO_FILTERS = Filters()


def stop_strings(given: str | Sequence[str], option: str) -> tuple[str, ...]:
    r"""One text or several, as the user has typed them: `\n` is a newline, and `\\n` a backslash before an n."""
    texts = list(given) if isinstance(given, list | tuple) else [given]
    for text in texts:
        require(
            isinstance(text, str) and text,
            f"{option} has {text!r}. Each stop string must be a text of at least one character. For none, give [].",
        )
    return tuple(_TYPED_NEWLINE.sub(lambda match: r"\n" if match[1] else "\n", str(text)) for text in texts)
