"""What every layout provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.media import ImageFile
from omni.datamodules.tables import Row, Table
from omni.modules.errors import OmniError, require
from omni.modules.types import Image


@dataclass(frozen=True)
class Example:
    turns: Sequence[tuple[str, str]]  # role and text, with markers where the images go
    images: Sequence[Image]
    answer: str


class Layout(ABC):
    """A data set, and how it is prompted and graded unless the recipe says otherwise."""

    prompt_template: ClassVar[str] = "{question}"
    rewards: ClassVar[Sequence[RewardSettings]]
    check_at_start: ClassVar[bool] = False  # read every row before the model loads
    skips_bad_rows: ClassVar[bool] = False  # for published data, which the user cannot mend

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int) -> Example: ...

    @abstractmethod
    def where(self, index: int) -> str:
        """Names the row in messages and logs."""


class TableLayout(Layout):
    def __init__(self, table: Table) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def example(self, index: int) -> Example:
        return self.read(self.table.row(index))

    def where(self, index: int) -> str:
        name = self.table.row(index).get("id") if "id" in self.table.columns else None
        return self.table.where(index) + ("" if name in (None, "") else f" (id {name})")

    @abstractmethod
    def read(self, row: Row) -> Example: ...


def text_of(value: Any, column: str) -> str:
    require(value is not None and str(value).strip(), f"`{column}` is empty. Fill it in or remove the row.")
    require(not isinstance(value, list | dict), f"`{column}` must be a single text or number, not {value!r}.")
    if isinstance(value, bool):
        return str(value).lower()
    # Parquet stores a column of whole numbers as floats as soon as one cell is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def image_of(value: Any, open_path: Callable[[str], Image]) -> Image:
    """A path, or the {bytes, path} pair that `datasets` stores."""
    data, path = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, value)
    if isinstance(data, bytes):
        return ImageFile(path if isinstance(path, str) else "stored in the row", lambda: data)
    if isinstance(path, str) and path.strip():
        return open_path(path.strip())
    raise OmniError(f"an image must be a path or stored bytes, not {value!r}.")
