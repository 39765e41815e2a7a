"""Comparing answers as mathematics, with math-verify. This can run for ever, so it belongs in a worker process."""

import cmath
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from omni.datamodules.rewards.comparison import same_text
from omni.datamodules.rewards.extraction import bare, innermost, sentences, stated_answer
from omni.datamodules.rewards.lenient import Reading, is_short
from omni.datamodules.rewards.markup import BOX
from omni.datamodules.rewards.notation import (
    CURRENCY,
    FUNCTIONS,
    LETTER,
    SHORT_WORDS,
    plain,
    usual_unicode,
    without_separators,
)
from omni.datamodules.rewards.prose import closing_number, is_number, opening_number

_WORD = re.compile(rf"(?<![\\\w{{+*/^=])(?!(?:{FUNCTIONS}|and)\b)(?:{LETTER}{{3,}}+|{SHORT_WORDS})(?![\w+*/^=])")
_OTHER_SCRIPT = re.compile(r"[\u0400-\u1fff\u3040-\ud7ff]")
_NOTATION = re.compile(r"[\d\\+*/^=<>()\u0370-\u03ff\u2200-\u22ff△▵]")
_DELIMITER = re.compile(r"\$|\\[(\[]")
_SPACED_NUMBERS = re.compile(r"\d+(?: \d+)+")  # math-verify would add them up
_NUMBER = r"\$?-?\d++(?:[.,/]\d++)*+%?\$?"
_ALTERNATIVES = re.compile(rf"(?<![\d.,/])({_NUMBER}),? or ({_NUMBER})\W*+\Z")
_DENIED_NUMBER = re.compile(rf"(?:\bnot|n't)(?: be)? {_NUMBER}\W*+\Z")
_SMALL = 1e-3  # math-verify compares six decimals, which leaves a smaller number too few digits

# Mathematics as people type it.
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
_UNIT_POWER = re.compile(r"(?:(?<=\d )|(?<=[a-z]/))([cdkm]?m|s)[²³]")
_TYPED_NAME = re.compile(rf"(?<![\\A-Za-z{{])(?!sqrt)(?:pi|{FUNCTIONS})\b")
_TYPED_POWER = re.compile(r"(?<=[\w)])\*\*(-?\d+|[a-z]\b)(?!\*\*)")
_E_NOTATION = re.compile(r"(-?\d+(?:\.\d+)?)[eE]\+?(-?)0*(\d{1,3})")
_LAST_LETTERS = re.compile(r"(?<=[\d}\s])[a-z]{1,2}\Z")
_NO_VARIABLE = re.compile(rf"\\(?:text|mathrm)\{{[^{{}}]*\}}|\\[A-Za-z]+|{LETTER}{{3,}}|\bsq\b")
_SHORT_UNIT = re.compile("[cdkm]?m|[km]?g|ml|ft|in|yd|mi|hr|oz|lb|st|nd|rd|th|[ap]m|s")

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
    powers = [_without_e_notation(text) for text in (given, expected)]
    if "e" not in plain(" ".join(powers)):  # beside Euler's number, 2e-1 is a difference
        given, expected = powers
    if is_number(expected) and not is_number(given):  # it may come with a unit, or in a sentence
        given = opening_number(given) or closing_number(given) or given
    elif is_number(given) and not is_number(expected):
        expected = opening_number(expected) or expected
    if any(_SPACED_NUMBERS.fullmatch(without_separators(text)) for text in (given, expected)):
        return same_text(given.replace(",", " "), expected.replace(",", " "))
    return not _is_anagram(given, expected) and _verify(expected, _parse_formula(given))


def states_math(text: str, expected: str) -> bool:
    """Whether the result that a text states equals `expected`."""
    return read_math(text, [expected]).is_right


def read_math(reply: str, references: Sequence[str]) -> Reading:
    """Compares the stated answer, or else the last expression that math-verify finds, with each reference."""
    statement = stated_answer(reply)
    if statement and statement.is_withdrawn():
        return Reading(statement.text, False)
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
    if statement and all(map(is_number, references)) and "**" in given and (number := closing_number(given)):
        return Reading(number, any(same_math(number, reference) for reference in references))
    reading = _last_expression(f"Answer: {statement.text}" if statement else reply, references)
    return reading if reading.extracted or statement is None else Reading(given, False)


def _last_expression(prose: str, references: Sequence[str]) -> Reading:
    found = _parse(_with_latex(prose))
    if not found:  # math-verify finds no number that touches a word, as all do in Chinese
        number = closing_number(prose) or ""
        return Reading(number, any(same_math(number, reference) for reference in references))
    is_right = any(_verify(innermost(reference), found) for reference in references)
    return Reading(str(found[-1]), is_right and not _is_doubted(prose, str(found[-1])))


def _is_doubted(prose: str, found: str) -> bool:
    """Whether the text ends by denying the number that was found, or by offering two different ones."""
    if denied := _DENIED_NUMBER.search(prose):
        return same_math(denied[0].split()[-1], found) and found not in prose[: denied.start()]
    either = _ALTERNATIVES.search(prose)
    return either is not None and not same_math(either[1], either[2])


def _parse_formula(text: str) -> list[Any]:
    latex = _latex(text)
    return _parse(f"{BOX}{latex}}}", drops_units=not _ends_in_variable(latex))


def _parse(text: str, drops_units: bool = True) -> list[Any]:
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse  # sympy takes a second to import

    normalization = replace(LatexExtractionConfig().normalization_config, units=drops_units)
    targets = [LatexExtractionConfig(normalization_config=normalization), ExprExtractionConfig()]
    # Its own limits are alarms, which fail off the main thread and cannot interrupt C code.
    return parse(text, targets, parsing_timeout=None)


def _verify(expected: str, found: list[Any]) -> bool:
    from math_verify import verify

    wanted = _parse_formula(expected)
    try:
        is_equal = verify(wanted, found, timeout_seconds=None, raise_on_error=True)
    except KeyError:  # math-verify 0.9 cannot turn a ≠ round, which it tries once two relations differ
        return False
    return is_equal and not _are_small_and_different(wanted[0], found[0])


def _are_small_and_different(wanted: Any, found: Any) -> bool:
    """math-verify rounds, so to it the charges of one and of two electrons are equal."""
    values = [_assigned(value) for value in (wanted, found)]
    if not all(getattr(value, "is_number", False) for value in values):
        return False
    try:
        left, right = (complex(value.doit()) for value in values)
    except (TypeError, ValueError, OverflowError):  # sympy cannot work it out
        return False
    return abs(left) < _SMALL and not cmath.isclose(left, right, rel_tol=_SMALL, abs_tol=1e-100)


def _assigned(value: Any) -> Any:
    """The 5 of x = 5."""
    return value.rhs if getattr(value, "is_Equality", False) and value.lhs.is_Symbol else value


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


def _without_e_notation(text: str) -> str:
    """1.5e-3 as a power of ten. Any other text stays as it is."""
    match = _E_NOTATION.fullmatch(text)
    return match.expand(r"\1\\times 10^{\2\3}") if match else text


def _ends_in_variable(latex: str) -> bool:
    """Whether the last letters are a factor, as in `2ab` or `r^2 h`. math-verify would drop them as a unit."""
    letters = _LAST_LETTERS.search(latex)
    if letters is None:
        return False
    before = latex[: letters.start()].rpartition("=")[2]
    has_variables = re.search(LETTER, _NO_VARIABLE.sub("", before)) is not None
    return has_variables or not (before.endswith(" ") or _SHORT_UNIT.fullmatch(letters[0]))


def _latex(text: str) -> str:
    """A formula in LaTeX. A number loses its thousands separators and its currency."""
    if is_number(text) and "frac" not in text and not re.search("[A-Za-z]", plain(text)):
        text = re.sub(CURRENCY, "", without_separators(plain(text)))
    text = _TYPED_POWER.sub(r"^{\1}", _TYPED_NAME.sub(r"\\\g<0>", text))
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

    return usual_unicode(_FORMULA.sub(marked, _UNIT_POWER.sub(r"\1", prose))).replace("°", "")
