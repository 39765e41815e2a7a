"""Finding the answer in a response, and comparing it."""

import json
import math
import re
import string
from collections.abc import Mapping
from typing import Any

Rectangle = tuple[float, float, float, float]

BOX = "\\boxed{"
_WRAPPER = re.compile(r"\\(?:boxed|text)\{")
_LETTER_ALONE = re.compile(r"[^A-Za-z]*([A-Z])[^A-Za-z]*")
_LABEL = re.compile(r"([A-Z])\s*[:).-]")
_ANOTHER_LABEL = re.compile(r"\b([A-Z])\s*[:).-]|(?:^|\bor|\band|[,/])\s*([A-Z])\W*$")
# Letters and digits, and the marks that change a number: a sign or point before it, anything between two digits.
_SIGNIFICANT = re.compile(r"[^\W_]|(?<=\d)[\W_]+(?=\d)")
_OPERATOR = re.compile(r"[+<>/^]|-(?=[\s$({]*\d)|(?<=\d)-")
_LEADING = re.compile(r"[\W_]*?(-(?=\.?[^\W_]))?((?<!\.)\.(?=\d))?(?=[^\W_])")


def last_block(text: str, tag: str) -> str | None:
    """The inside of the last complete <tag>...</tag>."""
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    start = text.rfind(opening, 0, max(text.rfind(closing), 0))
    return None if start < 0 else text[start + len(opening) : text.index(closing, start)]


def last_box(text: str) -> str | None:
    """The inside of the last \\boxed{...}, or None if it is not closed."""
    _, found, rest = text.rpartition(BOX)
    return _balanced(rest) if found else None


def same_text(given: str, expected: str) -> bool:
    """Equal but for case, spacing and punctuation that does not change a number."""
    left = _essence(given)
    right = _essence(expected)
    return left == right if left or right else given.strip() == expected.strip()


def same_operators(given: str, expected: str) -> bool:
    """Whether the operators agree, which `same_text` overlooks: `x = -3` is not `x = 3`. A word's hyphen is none."""
    left, right = (_OPERATOR.findall(text.replace("\N{MINUS SIGN}", "-")) for text in (given, expected))
    return left == right


def unwrapped(text: str) -> str:
    """The text without the \\boxed{} and \\text{} that enclose all of it."""
    while (match := _WRAPPER.match(text := text.strip())) and _balanced(text[match.end() :]) == text[match.end() : -1]:
        text = text[match.end() : -1]
    return text


def split_reasoning(response: str) -> tuple[str, str]:
    """The thinking and the reply. Thinking that never ends leaves no reply."""
    thought, _, rest = response.rpartition("</think>")
    reply, _, unfinished = rest.partition("<think>")
    return thought.replace("<think>", "", 1) + unfinished, reply


def read_rectangle(text: str) -> Rectangle | None:
    """x1, y1, x2, y2, or None unless these are four finite numbers with the corners in order."""
    try:
        left, top, right, bottom = map(float, re.sub(r"[\[\]]", "", text).split(","))
    except ValueError:
        return None
    is_valid = left <= right and top <= bottom and math.isfinite((right - left) * (bottom - top))
    return (left, top, right, bottom) if is_valid else None


def read_options(options: Any) -> dict[str, str]:
    """Letter to text, from a mapping, a list of mappings, a list of texts, any of those as JSON, or bare letters."""
    if isinstance(options, str):
        is_json = options.lstrip().startswith(("[", "{"))
        return read_options(json.loads(options)) if is_json else dict.fromkeys(re.findall("[A-Z]", options), "")
    entries = [options] if isinstance(options, Mapping) else options or []
    if not all(isinstance(entry, Mapping) for entry in entries):
        entries = [dict(zip(string.ascii_uppercase, entries, strict=False))]
    # Parquet gives every entry all the letters, with nulls.
    return {key.upper(): str(text) for entry in entries for key, text in entry.items() if text is not None}


def chosen_letter(box: str, options: Mapping[str, str]) -> str | None:
    """The one offered letter that the box holds or starts with."""
    text = unwrapped(box)
    match = _LETTER_ALONE.fullmatch(text) or _LABEL.match(text)
    if match is None or match[1] not in options:
        return None
    rest = re.sub(re.escape(options[match[1]]), "", text[match.end() :], count=1, flags=re.IGNORECASE)
    named = {label or alternative for label, alternative in _ANOTHER_LABEL.findall(rest)}
    return None if named & options.keys() - {match[1]} else match[1]


def _balanced(text: str) -> str | None:
    """The text up to the brace that closes one opened just before it."""
    depth = 1
    for index, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return text[:index]
    return None


def _essence(text: str) -> str:
    """What `same_text` compares: letters and digits in lower case, and the marks that change a number."""
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    leading = _LEADING.match(text)
    pieces = ["".join(piece.split()) or " " for piece in _SIGNIFICANT.findall(text)]
    return "".join([*(leading.groups("") if leading else ()), *pieces])
