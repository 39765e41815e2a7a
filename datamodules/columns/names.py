"""The roles that a column can have, and what the layouts of this field call them.

A text does not show whether it is a question or a note, so these go by name. Media go by their values.
"""

import difflib
import re
import string
from collections.abc import Collection, Sequence

from omni.datamodules.tables.processing import UNUSED
from omni.modules.errors import require

# For each role, the first of these names that a table has is taken.
NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "question": ("question", "problem", "prompt", "query", "instruction", "input"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "options": ("options", "choices", "answer_choices", "answer_options", "endings"),
    "tools": ("tools",),
    "answer": (
        *("answer", "expected_answer", "answers", "final_answer", "correct_answer", "ground_truth", "gt_answer"),
        *("answerkey", "answer_key", "golden_answers", "gold", "solution"),
    ),
    "whole_answer": (),  # a list that is one answer, and not several accepted ones
    "answer_index": ("answer_index", "answer_idx"),  # of the right choice, from 0
    "answer_number": (),  # the same, from 1
    "response": ("response", "completion", "output", "chosen"),
    "desirable": ("kto_tag", "label"),  # false marks a bad response, as in KTO
}
# Every one of these that a table has is shown above the question.
CONTEXTS = ("instruction", "context", "passage", "paragraph", "article", "hint", "input")
SURE_CONTEXTS = ("instruction", "context", "passage", "input")  # the user is warned of the others
# These may as well name a topic, so they are the answer only where nothing else is.
LABELS = ("label", "target")
MEDIA_ROLES = ("images", "videos", "audios")
ROLES = (*NAMES, "context", *MEDIA_ROLES, "id")
# One of these tells a CSV file's header from a title above it.
HEADERS = (*NAMES["messages"], *NAMES["question"], "answer")

_CHOICE = re.compile(r"((?:option|choice|op|answer|ans|a|mc_answer|ending|sol)[ _-]?|)([a-z]|\d+)")
_LABELINGS = (string.ascii_lowercase, [str(n) for n in range(26)], [str(n) for n in range(1, 27)])


def choice_columns(columns: Collection[str]) -> tuple[str, ...]:
    """The columns that hold one choice each, in order: `A`, `B`, `C`, or `option_1`, `option_2`."""
    prefixes = dict.fromkeys(match[1] for name in columns if (match := _CHOICE.fullmatch(name)))
    for prefix in prefixes:
        for labels in _LABELINGS:
            count = next((n for n, label in enumerate(labels) if prefix + label not in columns), len(labels))
            if count >= 2:
                return tuple(prefix + label for label in labels[:count])
    return ()


def are_plainly_choices(names: Sequence[str]) -> bool:
    """Whether the names of `choice_columns` leave no doubt, as `a` and `b`, or `answer1` and `answer2`, would."""
    return bool(names) and names[0].startswith(("op", "choice", "mc_", "ending"))


def check_mapping(mapping: Collection[str]) -> None:
    """Refuses a key of `columns` that is none of Omni's."""
    keys = (*ROLES, UNUSED)
    for name in mapping:
        close = difflib.get_close_matches(name, keys, n=1)
        require(
            name in keys,
            f"`columns` has the key `{name}`{f'; did you mean `{close[0]}`?' if close else '.'} Write Omni's name "
            f"first ({', '.join(keys)}) and the data set's second, as in `question: problem`.",
        )
