"""From a data set's answer, as it is written, to the final answers that it accepts."""

import re
from functools import lru_cache

from omni.datamodules.rewards.extraction import bare, stated_answer
from omni.datamodules.rewards.literals import read_literal
from omni.datamodules.rewards.markup import reply_of
from omni.datamodules.rewards.rectangles import reference_rectangle

# "The final answer is $72$. I hope it is correct." After a word, a full stop may end an abbreviation.
_REMARK = re.compile(r"(?<=[\d$}])\. [A-Z][a-z]*+ .*")


def accepted_answers(answer: str) -> list[str]:
    """The final answers that a reference accepts: one, or each item of a list of texts. It is never empty."""
    return list(_accepted(answer))


def right_answers(answer: str) -> list[str]:
    """What a response is compared with: the accepted answers and, if they come as a list, the whole list."""
    return list(dict.fromkeys([*_accepted(answer), final_part(answer)]))


@lru_cache(maxsize=256)  # the responses of a group share their reference
def final_part(answer: str) -> str:
    """The final answer of a worked or wrapped reference. Any other stays as it is."""
    reply = reply_of(answer)
    statement = None if _listed(reply) else stated_answer(reply)
    if statement and not statement.following:
        text = bare(_REMARK.sub("", statement.text)) if statement.form == "sentence" else statement.text
        return text or reply
    return reply or answer.strip()


@lru_cache(maxsize=256)
def _accepted(answer: str) -> tuple[str, ...]:
    whole = final_part(answer)
    return tuple(dict.fromkeys(map(final_part, _listed(whole)))) or (whole,)


def _listed(text: str) -> list[str]:
    """The items of a list of texts. There are none in a list of numbers or of lists, or in a rectangle."""
    if not (text.startswith("[") and text.endswith("]")) or reference_rectangle(text):
        return []
    try:
        items = read_literal(text)
    except ValueError:
        return []
    is_flat = isinstance(items, list) and all(isinstance(item, str | int | float | None) for item in items)
    if not is_flat or not any(isinstance(item, str) for item in items):
        return []
    return [str(item) for item in items if item is not None and str(item).strip()]
