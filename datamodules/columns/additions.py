"""Puts into the prompt what a row holds beside its question: a system turn, earlier turns, a context and choices."""

import json
from collections.abc import Sequence
from typing import Any

from omni.datamodules.columns.calls import Turn, question_index, with_text
from omni.datamodules.columns.chat import read_history
from omni.datamodules.columns.choices import Options, listing
from omni.datamodules.columns.roles import Columns
from omni.datamodules.tables.values import Row, plain, text_of

_ADDED_ROLES = ("context", "history", "system")


def with_additions(turns: Sequence[Turn], row: Row, columns: Columns, options: Options, answer: str) -> list[Turn]:
    """The turns, with those of the row's additions that they do not hold already."""
    if not turns or (not options and columns.roles.keys().isdisjoint(_ADDED_ROLES)):
        return list(turns)
    asking = question_index(turns)
    earlier = turns[:asking]
    question = turns[asking][1]
    shown = "\n".join(text for _, text in turns[: asking + 1])
    contexts = dict.fromkeys(as_text(cell, name) for name, cell in columns.cells(row, "context").items())
    choices = listing(options, shown, answer)
    question = "\n\n".join([*(text for text in contexts if text not in shown), question])
    question = f"{question}\n{choices}" if choices else question

    history = [turn for name, cell in columns.cells(row, "history").items() for turn in read_history(cell, name)]
    systems = [turn for turn in earlier[:1] if turn[0] == "system"]
    result = [*systems, *history, *earlier[len(systems) :], with_text(turns[asking], question), *turns[asking + 1 :]]
    for name, cell in columns.cells(row, "system").items():
        result = with_system(result, as_text(cell, name))
    return result


def with_system(turns: Sequence[Turn], text: str) -> list[Turn]:
    """The turns under this system prompt. It goes above one that they have, since templates take only one."""
    if not turns or turns[0][0] != "system":
        return [("system", text), *turns]
    own = turns[0][1]
    return [("system", own if text in own else f"{text}\n\n{own}".rstrip()), *turns[1:]]


def as_text(cell: Any, column: str) -> str:
    """A cell as the model is to read it: a list of texts line by line, and anything deeper as JSON."""
    if not isinstance(cell, (list, dict)):
        return text_of(cell, column)
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n".join(cell)
    return json.dumps(plain(cell), ensure_ascii=False, default=str)
