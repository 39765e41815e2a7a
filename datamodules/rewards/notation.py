"""One spelling for what Unicode, LaTeX and Markdown can write in several ways."""

import re
import unicodedata
from html.entities import html5

from omni.datamodules.rewards.markup import STYLES

LETTER = r"[^\W\d_]"
CURRENCY = r"[$¢£¥฿\u20a0-\u20c0]"
FUNCTIONS = "sqrt|log|ln|exp|sin|cos|tan|cot|sec|csc"
# Any other two letters may be a product, or a segment such as AB.
SHORT_WORDS = "am|an|as|at|be|by|do|go|he|if|in|is|it|me|my|no|of|on|so|to|up|us|we"

_MAX_NESTING = 8
_SAME_MARKS = {
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212",  # hyphens, dashes and the minus sign
    "'": "\u2018\u2019\u2032",  # single quotes and the prime
    '"': "\u201c\u201d\u201e\u2033«»「」『』《》",
    "/": "\u2044\u2215÷",
    "*": "\u00d7\u00b7\u22c5\u2217",  # signs of multiplication
    ".": "\u3002\u0964\u06d4\u066b",  # Chinese, Indic and Urdu full stops, and the Arabic decimal point
    ",": "\u3001\u060c\u066c",  # Chinese and Arabic
    "[": "\u3010\u3014",
    "]": "\u3011\u3015",
    "≤": "⩽≦",
    "≥": "⩾≧",
    "": "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufe0e\ufe0f\ufeff",  # invisible
}
_MARKS = {ord(mark): usual for usual, marks in _SAME_MARKS.items() for mark in marks}
# NFKC alone would make 22 of 2², 11/2 of 1½, and 35o of 35º.
_RAISED = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿⁱ]+")
_LOWERED = re.compile("[₀-₉]+")
_FRACTION = re.compile("(?<=\\d)(?=[¼-¾⅐-⅞])")
_DEGREE = re.compile(r"(?<=\d)[º˚]|\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\(?:text)?degree\b")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")

_MATHS_MODE = re.compile(r"(?<!\\)\$\$?(?=\S)((?:[^$\\]|\\.)++)(?<=\S)\$\$?(?!\d)|\$\$|\\[()\[\]]")
_BOLD = re.compile(r"(?<![\w)])\*\*([^*]+)\*\*")
_COMMAND = re.compile(r"\\([A-Za-z]+|[,;:! %$&#_])")
# HTML names most symbols as LaTeX does. These are the others.
_COMMANDS = {
    **dict.fromkeys(("left", "right", "displaystyle", "textstyle", "bf", "it", "rm", "!"), ""),
    **dict.fromkeys(("quad", "qquad", *",;: "), " "),
    **{name: name for name in (*"%$&#_", *FUNCTIONS.split("|"))},
    **{"sqrt": "√", "cdot": "*", "infty": "∞", "neq": "≠", "to": "→", "dfrac": "\\frac", "tfrac": "\\frac"},
}
_SIGNS = {"<=": "≤", ">=": "≥", "!=": "≠", "+/-": "±", "->": "→", "sqrt(": "√(", "{,}": ","}
# Also the styles that mean something to mathematics, and a group that only limits a style, as in {\bf B}.
_STYLED = re.compile(rf"\\(?:{STYLES}|(?:math|text)[a-z]+|underline|operatorname)\s*\{{([^{{}}]*)\}}")
_DECLARED_STYLE = re.compile(r"\{\\(?:bf|it|rm)\b ?")
_TIE = re.compile(r"(?<=[\d)}])~(?=[\\A-Za-z])")  # LaTeX's space, as in 5~\text{cm}
_FRAC = re.compile(r"\\frac\s*(?:\{([^{}]*)\}|(\d))\s*(?:\{([^{}]*)\}|(\d))")
_ARGUMENT = re.compile(r"([\^_√])\s*(?:\{([^{}]*)\}|\((-?[\w.]+)\))")
_ATOM = re.compile(rf"-?√?\s*(?:[\d.]+|{LETTER})")
_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )[1-9]\d{0,2}(?:(?:,\d{3})++|(?: \d{3})++|(?:,\d\d(?=,))++,\d{3})(?!,?\d)")


def usual_unicode(text: str) -> str:
    """The text in one Unicode form, with plain dashes, quotes and digits, and with 2² as 2^{2}."""
    text = _RAISED.sub(r"^{\g<0>}", text)
    text = _LOWERED.sub(r"_{\g<0>}", text)
    text = _DEGREE.sub("°", _FRACTION.sub(" ", text))
    text = unicodedata.normalize("NFKC", text.translate(_MARKS)).translate(_MARKS)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)


def plain(text: str) -> str:
    """The text without styles, and with LaTeX written as it would be typed: `\\frac{\\pi}{2}` becomes `π/2`."""
    text = _MATHS_MODE.sub(lambda match: match[1] or "", usual_unicode(text))
    text = _TIE.sub(" ", _DECLARED_STYLE.sub(r"\\text{", text))
    text = _COMMAND.sub(_symbol, _BOLD.sub(r"\1", text)).translate(_MARKS)
    for typed, sign in _SIGNS.items():
        text = text.replace(typed, sign)
    for _ in range(_MAX_NESTING):
        flatter = _FRAC.sub(_fraction, _ARGUMENT.sub(_argument, _STYLED.sub(r"\1", text)))
        if flatter == text:
            break
        text = flatter
    return " ".join(text.replace("\\{", "{").replace("\\}", "}").split())


def without_separators(text: str) -> str:
    """The text with 1,080 and 1 080 as 1080. Other commas, as in 1,5, stay."""
    return _THOUSANDS.sub(lambda number: re.sub("[, ]", "", number[0]), text)


def _symbol(command: re.Match[str]) -> str:
    return _COMMANDS.get(command[1], html5.get(f"{command[1]};", command[0]))


def _argument(match: re.Match[str]) -> str:
    """A space follows it, so that a digit after it does not join it."""
    return f"{match[1]}{_grouped(match[2] or match[3] or '')} "


def _fraction(match: re.Match[str]) -> str:
    above = (match[1] or match[2] or "").strip()
    is_sum = "+" in above or "-" in above[1:]
    return f" {_grouped(above) if is_sum else above}/{_grouped(match[3] or match[4] or '')} "


def _grouped(text: str) -> str:
    text = text.strip()
    return text if _ATOM.fullmatch(text) else f"({text})"
