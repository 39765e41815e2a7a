"""Comparing answers as mathematics, with math-verify. This can run for ever, so it belongs in a worker process."""

import logging
import re

from omni.datamodules.rewards.answers import BOX, last_box, unwrapped

_WORD = re.compile(r"[^\W\d_]{3,}")

for _name in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_name).addFilter(lambda record: not record.getMessage().startswith("Timeout is disabled"))


def same_math(given: str, expected: str) -> bool:
    """Equal as mathematics, both read as LaTeX."""
    return states_math(_boxed(given), expected)


def states_math(text: str, expected: str) -> bool:
    """Whether the result that math-verify finds in a text equals `expected`."""
    from math_verify import parse, verify  # sympy takes a second to import

    words = [unwrapped(last_box(text) or text), unwrapped(expected)]
    if all(map(_WORD.fullmatch, words)):  # as products of letters, "tea" equals "eat"
        return words[0].lower() == words[1].lower()
    # Its own limits are alarms, which fail off the main thread and cannot interrupt C code.
    gold, given = (parse(side, parsing_timeout=None) for side in (_boxed(expected), text))
    return verify(gold, given, timeout_seconds=None, raise_on_error=True)


def _boxed(text: str) -> str:
    text = text.strip()
    return text if text.startswith(BOX) else f"{BOX}{text}}}"
