"""verl's Parquet files: `prompt`, `reward_model.ground_truth`, and optional media."""

import json
from collections.abc import Sequence
from typing import ClassVar

from omni.datamodules.cells import Row, nested, optional_text
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout
from omni.datamodules.layouts.chat import read_chat

_ANSWER = "reward_model.ground_truth"


class Verl(TableLayout):
    """The prompt is used as it is: verl's scripts have already put their instruction in."""

    columns = frozenset({"prompt", "reward_model"})
    rewards: ClassVar[Sequence[RewardSettings]] = (RewardSettings("math_verify"),)
    check_at_start = True

    def read(self, row: Row) -> Example:
        turns, inline = read_chat(row.get("prompt"), "prompt")
        truth = nested(row, _ANSWER)
        is_structured = isinstance(truth, list | dict)  # such as test cases, for a grader of the user's
        answer = json.dumps(truth, default=str) if is_structured else optional_text(row, _ANSWER)
        return Example(turns, self.media_of(row, inline), answer)
