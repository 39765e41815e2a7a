"""verl's Parquet files: `prompt`, `reward_model.ground_truth`, and optional media."""

from collections.abc import Sequence
from typing import ClassVar

from omni.datamodules.columns.chat import read_chat
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout
from omni.datamodules.tables.values import Row, ground_truth
from omni.modules.errors import require


class Verl(TableLayout):
    """The prompt is used as it is: verl's scripts have already put their instruction in."""

    title: ClassVar[str] = "verl"
    columns = frozenset({"prompt", "reward_model"})
    notes = ("data_source", "ability", "extra_info")
    rewards: ClassVar[Sequence[RewardSettings]] = (RewardSettings("math_verify"),)
    check_at_start = True

    def read(self, row: Row) -> Example:
        turns, inline = read_chat(row.get("prompt"), "prompt")
        answer = ground_truth(row, *self.found.roles.get("answer", ["reward_model.ground_truth"]))
        return Example(turns, self.media_of(row, inline), answer)

    def rewards_for(self, example: Example) -> Sequence[RewardSettings]:
        require(
            not example.answer.startswith(('{"', '["', "[{")),
            "its ground truth is an object or a list, which would always score 0 as maths. Set data.rewards.",
        )
        return self.rewards
