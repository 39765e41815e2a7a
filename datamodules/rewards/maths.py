"""Comparing answers as mathematics, with math-verify. This can run for ever, so it belongs in a worker process."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from omni.datamodules.rewards.comparison import same_text
from omni.datamodules.rewards.extraction import bare, innermost, sentences, stated_answer
from omni.datamodules.rewards.lenient import Reading, is_short
from omni.datamodules.rewards.markup import BOX
from omni.datamodules.rewards.notation import FUNCTIONS, LETTER, SHORT_WORDS, plain, usual_unicode
from omni.datamodules.rewards.prose import closing_number, is_number, opening_number

_WORD = re.compile(rf"(?<![\\\w{{+*/^=])(?!(?:{FUNCTIONS}|and)\b)(?:{LETTER}{{3,}}+|{SHORT_WORDS})(?![\w+*/^=])")
_OTHER_SCRIPT = re.compile(r"[\u0400-\u1fff\u3040-\ud7ff]")
_NOTATION = re.compile(r"[\d\\+*/^=<>()\u0370-\u03ff\u2200-\u22ff△▵]")
_DELIMITER = re.compile(r"\$|\\[(\[]")
_SYMBOLS = {
    "π": r"\pi ",
    "θ": r"\theta ",
    "°": r"^\circ ",
    "∞": r"\infty ",
    "±": r"\pm ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "≈": r"\approx ",
    "∈": r"\in ",
    "\N{UNION}": r"\cup ",
    "∩": r"\cap ",
    "∅": r"\emptyset ",
}
_ROOTS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}
_ROOT = re.compile(rf"([√∛∜]) ?(?:\(((?:[^()]|\([^()]*+\))*+)\)|(\d+(?:\.\d+)?|{LETTER}))?")
_MIXED_NUMBER = re.compile(r"(?<=\d) (\d+)/(\d+)")
_UNICODE_MATHS = re.compile("[√∛∜π∞²³⁴-⁹¼-¾⅐-⅞]")
# Outside $...$, a run of numbers, single letters and operators.
_FORMULA = re.compile(
    r"\$[^$\n]+\$|(?:[\d√∛∜π∞²³⁴-⁹¼-¾⅐-⅞()^]|\.(?=\d)|(?<![a-z])[a-z](?![a-z])| ?[-+*/\u00d7\u2212] ?)+"
)

for _name in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_name).addFilter(lambda record: not record.getMessage().startswith("Timeout is disabled"))


def same_math(given: str, expected: str) -> bool:
    """Equal as mathematics, both read as LaTeX or Unicode. Words are compared as text."""
    given = innermost(given)
    expected = innermost(expected)
    if not given:
        return False
    if _is_text(given) and _is_text(expected):
        return same_text(given, expected)
    if is_number(expected) and not is_number(given):  # it may come with a unit, or in a sentence
        given = opening_number(given) or closing_number(given) or given
    return not _is_anagram(given, expected) and _verify(expected, _parse(_boxed(given)))


def states_math(text: str, expected: str) -> bool:
    """Whether the result that a text states equals `expected`."""
    return read_math(text, [expected]).is_right


def read_math(reply: str, references: Sequence[str]) -> Reading:
    """Compares the stated answer, or else the last expression that math-verify finds, with each reference."""
    statement = stated_answer(reply)
    given = statement.readings()[-1] if statement else bare(reply)
    is_marked = statement is not None and statement.form in ("tags", "box")
    if statement and statement.introduces_working() and ("=" in given or _words(given)) and not opening_number(given):
        return _last_expression(statement.following, references)
    is_one_piece = statement is not None or len(sentences(given)) == 1
    is_formula = is_one_piece and (not _words(given) or (given.startswith("\\") and not _DELIMITER.search(given)))
    texts = [reference for reference in references if _is_text(reference)]
    is_text = any(statement or is_short(given, text) for text in texts)
    if is_marked or is_formula or is_text:
        return Reading(given, any(same_math(given, reference) for reference in references))
    reading = _last_expression(f"Answer: {statement.text}" if statement else reply, references)
    return reading if reading.extracted or statement is None else Reading(given, False)


def _last_expression(prose: str, references: Sequence[str]) -> Reading:
    found = _parse(_with_latex(prose))
    if not found:
        return Reading("", False)
    return Reading(str(found[-1]), any(_verify(innermost(reference), found) for reference in references))


def _parse(text: str) -> list[Any]:
    from math_verify import parse  # sympy takes a second to import

    # Its own limits are alarms, which fail off the main thread and cannot interrupt C code.
    return parse(text, parsing_timeout=None)


def _verify(expected: str, found: list[Any]) -> bool:
    from math_verify import verify

    try:
        return verify(_parse(_boxed(expected)), found, timeout_seconds=None, raise_on_error=True)
    except KeyError:  # math-verify 0.9 cannot turn a ≠ round, which it tries once two relations differ
        return False


def _boxed(text: str) -> str:
    return f"{BOX}{_latex(text)}}}"


def _latex(text: str) -> str:
    """Unicode maths in LaTeX, which is all that math-verify reads."""
    text = _MIXED_NUMBER.sub(r"\\frac{\1}{\2}", usual_unicode(text))
    text = _ROOT.sub(_root, text)
    return text.translate(str.maketrans(_SYMBOLS)).strip()


def _root(match: re.Match[str]) -> str:
    radicand = match[2] or match[3]
    return _ROOTS[match[1]] + (f"{{{_ROOT.sub(_root, radicand)}}}" if radicand else "")


def _with_latex(prose: str) -> str:
    """The text with its Unicode maths between dollar signs. Of a bare 3√2, math-verify would read only the 3."""

    def marked(formula: re.Match[str]) -> str:
        return f" ${_latex(formula[0].strip('$'))}$" if _UNICODE_MATHS.search(formula[0]) else formula[0]

    return usual_unicode(_FORMULA.sub(marked, prose)).replace("°", "")


def _words(text: str) -> list[str]:
    return _WORD.findall(plain(text).lower()) or _OTHER_SCRIPT.findall(text)


def _is_text(text: str) -> bool:
    return bool(_words(text)) and not _NOTATION.search(plain(text))


def _is_anagram(given: str, expected: str) -> bool:
    """Whether their words differ only in order, of words or of letters. As products, `tea` and `eat` are equal."""
    if _NOTATION.search(re.sub(r"[\d/]", "", plain(expected))):
        return False
    left, right = ("".join(word for word in _words(text) if re.search("[aeiou]", word)) for text in (given, expected))
    return left != right and sorted(left) == sorted(right)
