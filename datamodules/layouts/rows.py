"""Users' own rows: `question` or `messages`, `answer`, and optional `images` and `id`."""

import json
from typing import Any

from omni.datamodules.files import MediaFolder
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example, TableLayout, image_of, text_of
from omni.datamodules.markers import IMAGE
from omni.datamodules.media import ImageFile
from omni.datamodules.tables import Row, Table
from omni.modules.errors import OmniError, require
from omni.modules.types import Image

_ROLES = ("system", "user", "assistant")
_COLUMNS = ("images", "image")


class OwnRows(TableLayout):
    rewards = (RewardSettings("final_answer"),)
    check_at_start = True

    def __init__(self, table: Table, folder: MediaFolder) -> None:
        super().__init__(table)
        self.folder = folder
        # Left alone, a column such as `image_path` would silently train on the questions without their pictures.
        lookalikes = [name for name in table.columns if name.startswith(("image", "img", "picture", "photo"))]
        require(
            not lookalikes or {*_COLUMNS, "messages"} & set(table.columns),
            f"{table.files[0]} has the column `{next(iter(lookalikes), '')}` but none named `images`. Rename it.",
        )

    def read(self, row: Row) -> Example:
        for column in ("videos", "video", "audios", "audio"):
            require(not _items(row.get(column), column), f"`{column}` is not supported yet. Use text and images.")
        sources = [item for column in _COLUMNS for item in _items(row.get(column), column)]
        if messages := _items(row.get("messages"), "messages"):
            inline: list[Any] = []
            turns = [_turn(message, inline) for message in messages]
            require(not (inline and sources), "it has images both in `messages` and in `images`. Use one of the two.")
            require(turns[-1][0] == "user", "`messages` must end with a user turn; the answer goes in `answer`.")
            sources += inline
        else:
            turns = [("user", text_of(row.get("question"), "question"))]
        return Example(turns, [image_of(item, self._open) for item in sources], text_of(row.get("answer"), "answer"))

    def _open(self, path: str) -> Image:
        return ImageFile(path, self.folder.resolve(path).read_bytes)


def _items(value: Any, column: str) -> list[Any]:
    """A list, a single item, or, as in a CSV cell, a list written as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise OmniError(f'`{column}` is not a JSON list ({error.msg}). Write it as ["a.png", "b.png"].') from error
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    return value if isinstance(value, list) else [value]


def _turn(message: Any, images: list[Any]) -> tuple[str, str]:
    """A message's role and text. Image parts become markers, and their sources are appended to `images`."""
    require(
        isinstance(message, dict) and message.get("role") in _ROLES,
        f"each of `messages` needs a `role` ({', '.join(_ROLES)}) and a `content`.",
    )
    content = message.get("content")
    if not isinstance(content, list):
        return message["role"], text_of(content, "content")
    text = ""
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        require(kind in ("text", "image"), f"a content part's `type` must be text or image, not {kind}.")
        text += IMAGE if kind == "image" else str(part.get("text") or "")
        if kind == "image" and (source := part.get("image") or part.get("path") or part.get("url")):
            images.append(source)
    return message["role"], text_of(text, "content")
