"""CLEVR-CoGenT, as in `MMInstruction/Clevr_CoGenT_TrainA_70K_Complex`, `_ValA` and `_ValB`."""

from omni.datamodules.files import MediaFolder
from omni.datamodules.grading.answers import last_block
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout, image_of, text_of
from omni.datamodules.media import ImageFile
from omni.datamodules.tables import Row, Table


class Clevr(TableLayout):
    columns = frozenset({"image", "problem", "solution"})
    prompt_template = (
        "Reason step by step, then write only the final answer, such as a number or yes or no, "
        "between <answer> and </answer>.\n{question}"
    )
    rewards = (RewardSettings("format", 0.2), RewardSettings("exact_alnum", 0.8))

    def __init__(self, table: Table, folder: MediaFolder) -> None:
        super().__init__(table)
        self.folder = folder

    def read(self, row: Row) -> Example:
        solution = text_of(row.get("solution"), "solution")
        answer = last_block(solution, "answer")
        image = image_of(row.get("image"), lambda path: ImageFile(path, self.folder.resolve(path).read_bytes))
        turns = [("user", text_of(row.get("problem"), "problem"))]
        return Example(turns, [image], solution if answer is None else text_of(answer, "solution"))
