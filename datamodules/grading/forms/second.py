"""What the parameter after the response gets, where its name is not `answer`: the answer, a column or its default."""

import re
from dataclasses import dataclass
from typing import Literal

from omni.datamodules.grading.grader import Task

Choice = Literal["answer", "column", "default", "nothing"]

_MEANS_THE_ANSWER = re.compile(r"answer|truth|gold|reference|expected|solution|target|label|^(gt|ref)$", re.IGNORECASE)


@dataclass(frozen=True)
class SecondParameter:
    """Such as `gold` in `(text, gold)`, and `keyword` in `(response, keyword)`. The rows decide which is meant."""

    name: str
    has_default: bool
    is_setting: bool  # its default is a value of its own, and not None or an empty text

    @property
    def means_the_answer(self) -> bool:
        return bool(_MEANS_THE_ANSWER.search(self.name))

    def choice(self, task: Task) -> Choice:
        has_column = self.name.lower() in map(str.lower, task.columns)
        if "answer" not in task.columns:
            return "column" if has_column else "default" if self.has_default else "nothing"
        if self.means_the_answer or self._is_renamed_answer(task):
            return "answer"
        return "column" if has_column else "default" if self.is_setting else "answer"

    def remark(self, task: Task) -> str | None:
        """What to tell the user where the rows have an answer, and the parameter could mean something else."""
        if not task.answer:
            return None
        choice = self.choice(task)
        if choice != "answer":
            got = "the column of that name" if choice == "column" else "its default"
            return f"gets {got} as `{self.name}`, and not the answer. For the answer, name the parameter `answer`."
        cell = task.row.get(self.name.lower())
        if "answer" not in task.row or cell is None or str(cell) in (task.answer, str(task.row["answer"])):
            return None
        return (
            f"gets the answer as `{self.name}`, and not the column of that name. For the column, write "
            f"`(response, answer, {self.name})`."
        )

    def _is_renamed_answer(self, task: Task) -> bool:
        renamed = {name.lower(): cell for name, cell in task.other_columns.items() if name.lower() not in task.row}
        return self.name.lower() in renamed and renamed[self.name.lower()] == task.columns["answer"]
