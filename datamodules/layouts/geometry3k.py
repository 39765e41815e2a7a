"""Geometry3K, as in `hiyouga/geometry3k`."""

from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout
from omni.datamodules.tables.values import Row, text_of


class Geometry3k(TableLayout):
    """`answer` is the value itself, not the letter of a choice, so it is compared as mathematics."""

    columns = frozenset({"images", "problem", "answer"})
    prompt_template = (
        "{question}\nReason step by step, then write only the final answer, a number or a LaTeX expression without "
        "units, between <answer> and </answer>."
    )
    rewards = (RewardSettings("format", 0.1), RewardSettings("math_expr", 0.9))
    check_at_start = True

    def read(self, row: Row) -> Example:
        turns = [("user", text_of(row.get("problem"), "problem"))]
        return Example(turns, self.media_of(row), text_of(row.get("answer"), "answer"))
