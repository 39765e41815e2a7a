"""Users' own rows: `question` or `messages`, `answer` or `response`, and optional media and `id`."""

import re

from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout
from omni.datamodules.layouts.chat import read_chat
from omni.datamodules.media.reader import MediaReader
from omni.datamodules.tables.table import Table
from omni.datamodules.tables.values import Row, is_blank, optional_text, text_of, verbatim
from omni.modules.errors import require

_LOOKALIKES = {
    "image": r"(image|img|picture|photo).*",
    "video": r"(video|clip)s?.?(path|file|file_?name|name|url)s?",
    "audio": r"(audio|sound|wav)s?.?(path|file|file_?name|name|url)s?",
}


class OwnRows(TableLayout):
    """Any table with a `question` or `messages` column."""

    rewards = (RewardSettings("final_answer"),)
    check_at_start = True

    def __init__(self, table: Table, media: MediaReader) -> None:
        super().__init__(table, media)
        # Left alone, a column such as `image_path` would silently train on the questions without their pictures.
        for kind, pattern in _LOOKALIKES.items():
            name = next((name for name in table.columns if re.fullmatch(pattern, name)), None)
            require(
                name is None or {"messages", kind, f"{kind}s"} & set(table.columns),
                f"{table.files[0]} has the column `{name}` but none named `{kind}s`. Rename it, or map it with "
                f"`columns: {{{kind}s: {name}}}`.",
            )

    @classmethod
    def fits(cls, table: Table) -> bool:
        return "question" in table.columns or "messages" in table.columns

    def read(self, row: Row) -> Example:
        if row.get("messages") or "question" not in self.table.columns:
            turns, inline = read_chat(row.get("messages"), "messages")
        else:
            turns = [("user", text_of(row.get("question"), "question"))]
            inline = []
        response = None if is_blank(row.get("response")) else verbatim(row["response"], "response")
        if turns[-1][0] == "assistant":
            last = turns.pop()[1]
            require(response in (None, last), "its last turn and its `response` differ. Keep one of the two.")
            response = last
        answer = optional_text(row, "answer", "expected_answer") or response or ""
        return Example(turns, self.media_of(row, inline), answer, response)


class Tulu3(OwnRows):
    """`allenai/tulu-3-sft-mixture`: a million chats, too many to read before every start."""

    columns = frozenset({"id", "messages", "source"})
    marked = ()
    check_at_start = False

    @classmethod
    def fits(cls, table: Table) -> bool:
        return cls.columns == set(table.columns)
