"""How `final_answer` reads a reply. What it looks for follows the reference: a choice, a number or a text."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from omni.datamodules.rewards.choices import read_options
from omni.datamodules.rewards.comparison import same_text
from omni.datamodules.rewards.extraction import Statement, bare, stated_answer
from omni.datamodules.rewards.letters import picked_by_reply, right_picks
from omni.datamodules.rewards.prose import closing_number, is_number, opening_number
from omni.datamodules.rewards.references import final_part, right_answers

_USUAL_LETTERS = "ABCDEFGHIJ"
_LETTER = re.compile(r"\(?([A-Z])\)?")
_VERDICTS = "yes|no|true|false"
_VERDICT = re.compile(rf"\b({_VERDICTS})\**+(?:[,.;:!/]|\s*$| - | or\b)", re.IGNORECASE | re.MULTILINE)
_FORM_WITHOUT_ANSWER = re.compile(r"</?answer>|\\boxed|answer\W*$", re.IGNORECASE)  # empty, or cut off
# A reply that marks no answer is itself the answer if it is at most so much longer than the reference.
_SPARE_WORDS = 2
_SPARE_CHARACTERS = 30
_LONGEST_SPELLING = 20  # no way of writing an answer is so many times as long, so a long reply need not be compared


class Reading(NamedTuple):
    """The answer that was read, which is empty if there is none, and whether it is right."""

    extracted: str
    is_right: bool


def read_leniently(reply: str, answer: str, options: Any = None) -> Reading:
    """Reads the reply in every form, and compares it with what the reference accepts."""
    references = right_answers(answer)
    offered = _offered(options, answer)
    if offered and (wanted := right_picks(answer, offered)):
        picked = picked_by_reply(reply, offered, is_lenient=True)
        if picked is not None:
            return Reading(", ".join(sorted(picked)) or _read(reply, "").extracted or reply, picked in wanted)
        references += [offered[min(labels)] for labels in wanted if len(labels) == 1 and offered[min(labels)]]
    readings = [_read(reply, reference) for reference in references]
    return max(readings, key=lambda reading: (reading.is_right, bool(reading.extracted)))


def _offered(options: Any, answer: str) -> Mapping[str, str]:
    """The row's options. Without any, a reference that is a capital letter stands for a choice as well."""
    with suppress(ValueError):  # the column may mean something else, and then the answer is a text
        if offered := read_options(options):
            return offered
    letter = _LETTER.fullmatch(final_part(answer))
    return dict.fromkeys(_USUAL_LETTERS + letter[1], "") if letter else {}


def _read(reply: str, reference: str) -> Reading:
    statement = stated_answer(reply)
    if statement and statement.is_withdrawn():
        return Reading(statement.text, False)
    candidates = statement.readings() if statement else [reply]
    for candidate in candidates:
        if 0 < len(candidate) <= _LONGEST_SPELLING * (len(reference) + 10) and same_text(candidate, reference):
            return Reading(bare(candidate), True)
    if is_number(reference):
        found = _number(reply, statement)
        if found and "%" not in reference and "percent" not in reference:
            found = found.rstrip("% ")
    elif re.fullmatch(_VERDICTS, bare(reference), re.IGNORECASE):
        found = _verdict(candidates[0])
    else:
        found = None
    found = found or (candidates[-1] if statement else _unmarked(reply, reference))
    return Reading(found, bool(found) and same_text(found, reference))


def _number(reply: str, statement: Statement | None) -> str | None:
    if statement is None:
        return closing_number(reply)
    if statement.form in ("tags", "box"):
        return opening_number(statement.text) or closing_number(statement.text)
    rest = statement.following if statement.introduces_working() else statement.text
    return opening_number(statement.readings()[-1]) or closing_number(rest)


def _verdict(text: str) -> str | None:
    """The word that opens `Yes, it is red.`, unless another verdict follows."""
    opening = _VERDICT.match(text.lstrip("*"))
    return opening[1] if opening and len({word.lower() for word in _VERDICT.findall(text)}) == 1 else None


def _unmarked(reply: str, reference: str) -> str:
    """The reply, or its last paragraph, if that is short enough to be meant as the answer."""
    *earlier, last = (bare(paragraph) for paragraph in reply.split("\n\n"))
    if earlier and is_short(earlier[-1], reference):  # a list of guesses
        return ""
    return last if is_short(last, reference) else ""


def is_short(text: str, reference: str) -> bool:
    """Whether a text that marks no answer is short enough to be one.

    Against a number, words without a digit are no answer, unless it is a single word such as `seven`.
    """
    if (re.search(r"\w", reference) and not re.search(r"\w", text)) or _FORM_WITHOUT_ANSWER.search(text):
        return False
    spare_words = 0 if is_number(reference) and not re.search(r"\d", text) else _SPARE_WORDS
    has_few_words = len(text.split()) <= len(reference.split()) + spare_words
    return has_few_words and len(text) <= len(reference) + _SPARE_CHARACTERS
