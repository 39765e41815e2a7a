"""A table as the user's processor and column mapping present it."""

import copy
import difflib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from omni.datamodules.grading.calling import describe, resolve
from omni.datamodules.tables.table import HEADER_NAMES, Table
from omni.datamodules.tables.values import Row, column_name, lower_case, nested
from omni.modules.errors import OmniError, require

Processor = Callable[[Row], Row | None]

_MAPPABLE = ("question", "messages", "answer", "response", "images", "videos", "audios", "options", "id")
# What a mapped column takes the place of. Left in, these would win over it or add to it.
_RIVALS = {"question": "messages", "images": "image", "videos": "video", "audios": "audio"}


class ProcessedTable(Table):
    """Applies both whenever a row is read. Nothing is stored, so an edited processor never meets a stale cache."""

    def __init__(self, files: Sequence[Path], processor: Processor | None, mapping: Mapping[str, str]) -> None:
        super().__init__(files, () if processor else {*HEADER_NAMES, *map(column_name, mapping.values())})
        self._processor = processor
        self._mapping = mapping
        self._kept: Sequence[int] = range(super().__len__())
        if processor:
            self._kept, self.columns = self._survey()
        for ours, theirs in mapping.items():
            require(
                {column_name(theirs), column_name(theirs.partition(".")[0])} & set(self.columns),
                f"`columns` takes `{ours}` from `{theirs}`, but {files[0]} has only: {', '.join(self.columns)}.",
            )
        self._hidden = {*map(column_name, mapping.values()), *(_RIVALS.get(name) for name in mapping)}
        self.columns = list(self._mapped(dict.fromkeys(self.columns)))

    def __len__(self) -> int:
        return len(self._kept)

    def row(self, index: int) -> Row:
        self.check(self._kept[index])
        row = self._processed(self._kept[index])
        if row is None:
            raise OmniError("the processor kept it at first, but now returns None. Let it depend on the row alone.")
        return self._mapped(row)

    def where(self, index: int) -> str:
        return super().where(self._kept[index])

    def _mapped(self, row: Row) -> Row:
        rest = {name: value for name, value in row.items() if name not in self._hidden}
        return rest | {ours: nested(row, theirs) for ours, theirs in self._mapping.items()}

    def _processed(self, index: int) -> Row | None:
        stored = self.stored(index)
        try:
            row = self._processor(copy.deepcopy(stored)) if self._processor else stored
        except Exception as error:
            raise OmniError(f"the processor raised {describe(error)}") from error
        require(isinstance(row, Mapping | None), f"the processor returned a {type(row).__name__}, not a dict or None.")
        return None if row is None else lower_case(row)

    def _survey(self) -> tuple[list[int], list[str]]:
        """The rows that the processor keeps, and the columns that it makes. Rows it fails on are reported later."""
        columns: Row = {}
        kept = []
        fault = None
        for index in self._kept:
            try:
                if (row := self._processed(index)) is None:
                    continue
                columns |= dict.fromkeys(row)
            except OmniError as error:
                fault = fault or f"{super().where(index)}: {error}"
            kept.append(index)
        require(columns, fault or f"The processor returns None for every row of {self.files[0]}. Return the row.")
        return kept, list(columns)


def load_processor(name: str) -> Processor:
    try:
        processor = resolve(name)
    except Exception as error:  # whatever the user's file raises as it is imported
        raise OmniError(
            f"Cannot load the processor `{name}` ({describe(error)}). Give `module.name` on PYTHONPATH, "
            "or `file.py:name`."
        ) from error
    require(callable(processor), f"The processor `{name}` is not a function.")
    return processor


def check_mapping(mapping: Mapping[str, str]) -> None:
    """Refuses a key of `columns` that is none of Omni's."""
    for name in mapping:
        close = difflib.get_close_matches(name, _MAPPABLE, n=1)
        require(
            name in _MAPPABLE,
            f"`columns` has the key `{name}`{f'; did you mean `{close[0]}`?' if close else '.'} Write Omni's name "
            f"first ({', '.join(_MAPPABLE)}) and the data set's second, as in `question: problem`.",
        )
