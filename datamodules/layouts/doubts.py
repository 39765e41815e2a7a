"""Rows that can be trained on, but that their author hardly meant as they are."""

import re

from omni.datamodules.layouts.base import Example
from omni.datamodules.media.markers import without_markers
from omni.datamodules.rewards.choices import read_options

_LETTER = re.compile("[A-Z]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|NAME\?)")


def doubt_about(example: Example) -> str | None:
    """What is odd about a row, and the remedy."""
    question = example.question
    for name, text in (("question", question), ("answer", example.answer)):
        if _SPREADSHEET_ERROR.fullmatch(text):
            return f"its {name} is {text}, which a spreadsheet writes for a formula that fails. Correct the cell."
    asked = example.row.get("question")
    if isinstance(asked, str) and example.row.get("messages") and not _has(example, asked):
        return "its `question` is not in its `messages`, which are all that the model gets. Keep one of the two."
    options = _options(example) if _LETTER.fullmatch(example.answer) else {}
    if options and example.answer not in {*options, *options.values()}:
        return f"its answer is {example.answer}, but its choices are {', '.join(options)}. Correct the answer."
    return None


def _has(example: Example, question: str) -> bool:
    return without_markers(question).strip() in without_markers("".join(text for _, text in example.turns))


def _options(example: Example) -> dict[str, str]:
    try:
        return read_options(example.row.get("options"))
    except ValueError:  # the column holds something else
        return {}
