"""CLEVR-CoGenT, as in `MMInstruction/Clevr_CoGenT_TrainA_70K_Complex`, `_ValA` and `_ValB`."""

from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout
from omni.datamodules.rewards.answers import last_block
from omni.datamodules.tables.values import Row, text_of, verbatim


class Clevr(TableLayout):
    """`solution` holds the answer in tags. Supervised training teaches all of it."""

    columns = frozenset({"image", "problem", "solution"})
    prompt_template = (
        "Reason step by step, then write only the final answer, such as a number or yes or no, "
        "between <answer> and </answer>.\n{question}"
    )
    rewards = (RewardSettings("format", 0.2), RewardSettings("exact_alnum", 0.8))

    def read(self, row: Row) -> Example:
        solution = verbatim(row.get("solution"), "solution")
        answer = last_block(solution, "answer")
        image = self.media.image(row.get("image"))
        turns = [("user", text_of(row.get("problem"), "problem"))]
        return Example(turns, [image], text_of(solution if answer is None else answer, "solution"), solution)
