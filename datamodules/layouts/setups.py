"""Rows that set up an environment. Its `reset` poses the task, so they need no question."""

from omni.datamodules.columns.calls import Turn
from omni.datamodules.columns.chat import Inline
from omni.datamodules.layouts.base import Example, Layout, TableLayout
from omni.datamodules.layouts.rows import OwnRows
from omni.datamodules.media.reader import MediaReader
from omni.datamodules.tables.processing import ProcessedTable
from omni.datamodules.tables.values import Row

_BLANK_ROWS = 16384


class SetupRows(OwnRows):
    """The user's rows, where `reset` reads their columns. It may know what to do with one such as `image_id`."""

    title = "rows for an environment"

    def __init__(self, table: ProcessedTable, media: MediaReader, reward_reads_row: bool = False) -> None:
        TableLayout.__init__(self, table, media, reward_reads_row)

    def _prompt(self, row: Row) -> tuple[list[Turn], list[Inline]]:
        is_asked = any(self.found.first(row, role)[1] is not None for role in ("messages", "question"))
        return super()._prompt(row) if is_asked else ([("user", "")], [])


class Blank(Layout):
    """Empty prompts, for an environment that draws its tasks from the seed."""

    name = "builtin:blank"
    rewards = OwnRows.rewards

    def __init__(self, split: str) -> None:
        self._split = split

    def __len__(self) -> int:
        return _BLANK_ROWS

    def example(self, index: int) -> Example:
        return Example([("user", "")], [], answer="")

    def where(self, index: int) -> str:
        return f"{self.name} {self._split} row {index + 1}"
