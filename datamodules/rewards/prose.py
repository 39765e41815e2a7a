"""Reading the one number that a sentence gives. In doubt there is none: a wrong number must never pass."""

import re

from omni.datamodules.rewards.extraction import bare, sentences
from omni.datamodules.rewards.notation import CURRENCY, FUNCTIONS, LETTER, SHORT_WORDS, plain, without_separators

_NUMBER = re.compile(
    rf"-?(?:{CURRENCY} ?)?-?(?:\d+ (?=\d+/))?(?:(?<![\w.])\.)?\d++(?:[.,/]\d++)*+(?: ?(?:[%°]|{CURRENCY}))?"
)
_BOLD_NUMBER = re.compile(r"(\*\*[^*\d]*+\d[^*]*+\*\*)")
_COURTESY = re.compile(r"(?:(?:I )?hope|(?:please )?let me know|feel free)\D*", re.IGNORECASE)
_UNIT_POWER = re.compile(r"\b([cdkm]?m|ft|in|units?|s) ?\^[23]\b")
_EQUALS = re.compile(rf" (?:is(?: equal to)?|equals) (?={_NUMBER.pattern})")
_SEVERAL_EQUATIONS = re.compile(r"[,;]|\b(?:and|or)\b")
_CIRCUMSTANCE = re.compile(rf"(?<={LETTER}) (?:in|for|after|per|on|at|within|during|every) (?:the )?{_NUMBER.pattern}")

# What makes a number another one, a bound, or one of several: by what stands before it, and by what follows.
_DENIED = re.compile(r"\b(?:not|never|cannot|neither|either)\b|n't\b|^or\b|不")
_CHANGED_BY_START = re.compile(
    rf"""(?: [a-z(.] | [负負] | [大小多少]于 | 超过 | 至[少多] | \b(?:
        or|than|least|most|over|under|above|below|up\ to|minus|negative|plus|times|twice|double|{FUNCTIONS}
        |(?:half|third|quarter|root|square|cube)(?:\ of)?
    )\ )\Z""",
    re.VERBOSE,
)
_CHANGED_BY_END = re.compile(
    rf"""\bor\b | \? | ^\ ?[:万萬亿億千百] | 以[上下] | 或 | ^\ ?(?:
        (?:hundred|thousand|(?:m|b|tr)ill?i?[oóa][nr])\w* | (?:dozen|lakh|crore|third|fourth|fifth|tenth)s?
        |halves|(?:six|seven|eigh|nin)ths?|below\ zero
        |squared|cubed|factorial|pi|{FUNCTIONS}|plus|minus|and\ a|to\ the\ power|is\ (?:not|wrong|incorrect)
    )\b""",
    re.VERBOSE,
)
# Letters that touch a number, or one or two after it, are a variable or a scale, unless they are a unit.
_UNIT = re.compile(r" ?(?:[cmk]m|[mk]?g|ml|ft|yd|mi|sq|hr|pm|oz|lbs?|mph|min|st|nd|rd|th)\b| [acfhlmsp]\b|(?<=°)[cf]\b")
_VARIABLE = re.compile(rf"[a-zα-ω]| (?!(?:{SHORT_WORDS})\b)[a-zα-ω]{{1,2}}\b(?!-[a-z]{{3}})")  # noqa: RUF001
_JOINED_WORDS = re.compile(rf"(?<={LETTER})[-/'](?={LETTER})|(?<=s)'|^-(?={LETTER}{{3}})")
_SYMBOL = re.compile(r"[^\w ,.:;!()\"\u0400-\u1fff]")


def is_number(text: str) -> bool:
    """Whether this is a number alone, perhaps with a sign for currency, degrees or per cent."""
    return _NUMBER.fullmatch(_lowered(text)) is not None


def opening_number(text: str) -> str | None:
    """The number that an announced answer starts with, as in `72 clips in 2 months`."""
    text = _lowered(text)
    return _sole_number(_CIRCUMSTANCE.sub("", text)) if _NUMBER.match(text) and "=" not in text else None


def closing_number(text: str) -> str | None:
    """The number of the last sentence: its only one, the result of its calculation, or the only one in bold."""
    telling = [part for part in sentences(text) if re.search(r"\w", part) and not _COURTESY.fullmatch(part)]
    previous, last = ["", "", *telling][-2:]
    if is_number(last) and is_number(previous):  # a list of guesses
        return None
    pieces = _BOLD_NUMBER.split(last)
    if len(pieces) == 3 and "=" not in last:
        last = _NUMBER.sub("some", pieces[0]) + pieces[1] + _NUMBER.sub("some", pieces[2])
    last = re.sub("(?<=.)≈", "=", _lowered(last))
    if len(_NUMBER.findall(last)) > 1:
        last = _EQUALS.sub(" = ", last)
    working, _, result = last.rpartition("=")
    if _DENIED.search(working) or " or " in working or _SEVERAL_EQUATIONS.search(working.partition("=")[2]):
        return None
    return _sole_number(result.strip())


def _lowered(text: str) -> str:
    text = _UNIT_POWER.sub(r"\1", without_separators(plain(bare(text))).lower())
    return re.sub(r" ?per ?cent\b", "%", text)


def _sole_number(text: str) -> str | None:
    """The number in a text that has only words besides."""
    number = _NUMBER.search(text)
    if number is None:
        return None
    start = text[: number.start()]
    end = text[number.end() :]
    words = f"{_JOINED_WORDS.sub('', start.removeprefix('- ') if start[2:] else start)} {_JOINED_WORDS.sub('', end)}"
    if re.search(r"\d", end) or _SYMBOL.search(words) or (end.startswith("!") and not start):
        return None
    if _DENIED.search(start) or _CHANGED_BY_START.search(start[-20:]) or _CHANGED_BY_END.search(end):
        return None
    return None if _VARIABLE.match(end) and not _UNIT.match(text, number.end()) else number[0]
