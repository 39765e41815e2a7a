"""What every layout provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.chat import Inline, Turn
from omni.datamodules.media.markers import KINDS
from omni.datamodules.media.reader import USE_SOUND, MediaReader, source_in
from omni.datamodules.tables.table import Table
from omni.datamodules.tables.values import Row, flag_of, is_blank, items_of, mapping_of, plain
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import MediaPart

TEMPLATE_KWARGS = "chat_template_kwargs"


@dataclass(frozen=True)
class Example:
    """What a layout reads from one row. A source makes a `Prompt` of it, with the template and the rewards."""

    turns: Sequence[Turn]  # role and text, with markers where the media go
    media: Sequence[MediaPart]  # images, videos and sounds
    answer: str  # empty if the row has none
    response: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    row: Mapping[str, Any] = field(default_factory=dict)


class Layout(ABC):
    """A data set, and how it is prompted and graded unless the recipe says otherwise."""

    prompt_template: ClassVar[str] = "{question}"
    rewards: ClassVar[Sequence[RewardSettings]]
    check_at_start: ClassVar[bool] = False  # read every row before the model loads
    marked: Collection[str] = ("image",)  # kinds of media whose marker is a mistake, not text, in a row without them

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int) -> Example: ...

    @abstractmethod
    def where(self, index: int) -> str:
        """Names the row in messages and logs."""

    def rewards_for(self, example: Example) -> Sequence[RewardSettings]:
        """The row's rewards if the recipe names none. Raises if the usual ones would not suit it."""
        return self.rewards


class TableLayout(Layout):
    """A layout of rows in files. A new one sets `columns` and `rewards`, defines `read`, and joins `_LAYOUTS`."""

    columns: ClassVar[frozenset[str]]  # by which it is recognised

    def __init__(self, table: Table, media: MediaReader) -> None:
        self.table = table
        self.media = media
        self.marked = {*self.marked, *(kind for kind in KINDS if {kind, f"{kind}s"} & set(table.columns))}

    @classmethod
    def fits(cls, table: Table) -> bool:
        return cls.columns <= set(table.columns)

    def __len__(self) -> int:
        return len(self.table)

    def example(self, index: int) -> Example:
        row = self.table.row(index)
        example = self.read(row)
        arguments = mapping_of(row.get(TEMPLATE_KWARGS), TEMPLATE_KWARGS) | dict(example.template_kwargs)
        return replace(example, template_kwargs=plain(arguments), row=plain(row))

    def where(self, index: int) -> str:
        name = None
        with suppress(OmniError):  # a row that its processor fails on has a place all the same
            name = self.table.row(index).get("id") if "id" in self.table.columns else None
        return self.table.where(index) + ("" if is_blank(name) else f" (id {name})")

    @abstractmethod
    def read(self, row: Row) -> Example: ...

    def media_of(self, row: Row, inline: Sequence[Inline] = ()) -> list[MediaPart]:
        """The row's media: those in its columns, or those that its messages hold."""
        use_sound = flag_of(row.get(USE_SOUND), USE_SOUND)
        media = []
        for kind in KINDS:
            listed = [item for column in (f"{kind}s", kind) for item in items_of(row.get(column), column)]
            parts = [part for its_kind, part in inline if its_kind == kind]
            sourced = [part for part in parts if source_in(kind, part) is not None]
            require(not (listed and sourced), f"it has {kind}s both in its messages and in `{kind}s`. Use one of them.")
            require(
                listed or len(sourced) == len(parts),
                f"one of its {kind} parts has no source. Give a path or a URL as `{kind}_url`.",
            )
            media += [self.media.open(kind, item, use_sound) for item in listed or sourced]
        return media
