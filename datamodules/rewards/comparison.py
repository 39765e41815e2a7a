"""Whether two answers are the same text. Every character counts, but for those that a rule here takes away."""

import re
import unicodedata

from omni.datamodules.rewards.extraction import bare
from omni.datamodules.rewards.notation import CURRENCY, FUNCTIONS, LETTER, plain, without_separators

# Marks are punctuation beside a word, and notation beside a digit or a single letter: `Yes!`, but `5!` and `x'`.
_SCRIPT = r"[\u0400-\u1fff\u3040-\ud7ff]"  # neither Latin nor Greek, so not a variable
_AFTER_WORD = rf"(?:(?<={LETTER}{{2}})|(?<={_SCRIPT}))"
_WORD = rf"(?!(?:{FUNCTIONS})\b)(?:{LETTER}{{2}}|{_SCRIPT})"
_PUNCTUATION = re.compile(
    rf"""
    [?¿¡] | (?<!\d)" | \.{{2,}} | \.(?!\d) | (?<={LETTER})[._]
    | {_AFTER_WORD}[,;:!']+ | [,;:](?=\ ?{_WORD}|$) | '(?={_WORD})
    | ^[-*•](?=\ {_WORD})                                                     # a bullet
    | {_AFTER_WORD}(?:-|\ -\ )(?={_WORD})                                     # light-blue
    | (?<={LETTER}{{3}})-(?=\w) | (?<=\w)-(?={_WORD})(?={LETTER}{{3}})        # COVID-19, T-shirt
    """,
    re.VERBOSE,
)
_BESIDE_SCRIPT = re.compile(rf"(?<={_SCRIPT})(?<!\d)[^\w\x00-\x7f](?!\d)")
_QUOTED = re.compile(r"""(?<![\w)'"])(['"])([^'"]*)\1""")
_ASIDE = re.compile(rf"(?<= )\(({_WORD}[\w ]*+)\)")
_BRACKETED = re.compile(r"\(([^(),;]+)\)|\[([^\[\],;]+)\]")  # with a comma it is a point or an interval
_NEEDLESS_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_BARE_POINT = re.compile(r"(?<![\w.])\.(?=\d)")
_DECIMAL = re.compile(r"(?<![\d.])\d++\.\d++(?!\.\d)")
_VERSION = re.compile(rf"\D*{LETTER} ?(?=\d)")  # the first number, after a name: Python 3.10
_QUANTITY = re.compile(rf"([-+]?)({CURRENCY}?)(-?\d[\d.,/ ]*)({CURRENCY}|°|)")
_OPERATOR = re.compile(r"[+<>/^]|-(?=[\s$({]*\d)|(?<=\d)-")


def same_text(given: str, expected: str) -> bool:
    """Equal but for case, spacing, punctuation and the way in which a symbol or number is written.

    One of them may leave out the currency or degree sign of a number.
    """
    left = _tidied(given)
    right = _tidied(expected)
    if not (left and right):
        return given.strip() == expected.strip()
    # A comma between digits may part a list or thousands.
    return _same_tidied(left, right) or _same_tidied(without_separators(left), without_separators(right))


def same_operators(given: str, expected: str) -> bool:
    """Whether the operators agree: `x = -3` is not `x = 3`. A word's hyphen is none."""
    left, right = (_OPERATOR.findall(text.replace("\N{MINUS SIGN}", "-")) for text in (given, expected))
    return left == right


def _tidied(text: str) -> str:
    """In lower case and plain notation, without punctuation."""
    text = _BESIDE_SCRIPT.sub(_unless_punctuation, bare(text))
    text = plain(text).casefold().replace("i\N{COMBINING DOT ABOVE}", "i")
    if enclosed := _BRACKETED.fullmatch(text):
        text = enclosed[1] or enclosed[2]
    text = _ASIDE.sub(r"\1", _QUOTED.sub(r"\2", text))
    text = _PUNCTUATION.sub(" ", _BARE_POINT.sub("0.", text))
    return " ".join(text.split())


def _unless_punctuation(mark: re.Match[str]) -> str:
    """Each script has punctuation of its own, which Unicode lists. Brackets and quotes come off in pairs, later."""
    return " " if unicodedata.category(mark[0]) == "Po" else mark[0]


def _same_tidied(left: str, right: str) -> bool:
    left_value, left_unit = _value_and_unit(left)
    right_value, right_unit = _value_and_unit(right)
    return left_value == right_value and (left_unit == right_unit or not left_unit or not right_unit)


def _value_and_unit(text: str) -> tuple[str, str]:
    """The text without trailing zeros and spaces, and apart from it a number's currency or degree sign."""
    version = _VERSION.match(text)
    version_start = version.end() if version else None
    text = _DECIMAL.sub(lambda n: n[0] if n.start() == version_start else n[0].rstrip("0").rstrip("."), text)
    text = _NEEDLESS_SPACE.sub("", text)
    if quantity := _QUANTITY.fullmatch(text):
        sign, before, number, after = quantity.groups()
        return sign.strip("+") + number, before + after
    return text, ""
