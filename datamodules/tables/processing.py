"""A table as the user's processor and column mapping present it."""

import copy
import hashlib
import pickle
from array import array
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from omni.datamodules.grading.calling import describe, resolve
from omni.datamodules.tables.objects.base import ObjectRows, Processor
from omni.datamodules.tables.progress import with_progress
from omni.datamodules.tables.table import Table
from omni.datamodules.tables.values import Row, column_name, is_blank, items_of, lower_case, nested, text_of
from omni.modules.errors import OmniError, require

ColumnMapping = Mapping[str, str | list[str] | None]  # from Omni's names to the data set's

UNUSED = "unused"  # the key under which a mapping lists columns that the model is not to see

# What a mapped column takes the place of. Left in, these would win over it or add to it.
_RIVALS = {"question": "messages", "images": "image", "videos": "video", "audios": "audio"}
_JOINED = {"question": "\n", "system": "\n\n", "context": "\n\n"}  # several columns of these become one text


class ProcessedTable(Table):
    """Applies both whenever a row is read.

    A processor may import or read anything, so its code does not tell whether it has changed. It runs over all rows
    at each start, and what it returns becomes part of the table's `identity`.
    """

    def __init__(
        self,
        source: Sequence[Path] | ObjectRows,
        processor: Processor | None,
        mapping: ColumnMapping,
        header_names: Collection[str],
        shared_mapping: ColumnMapping,
        option: str,
    ) -> None:
        """`shared_mapping` is meant for several tables, and holds where they have its columns.

        `option` is the one that sets this table's mapping, for messages.
        """
        self.option = option
        self.mapping = {**shared_mapping, **mapping}
        wanted = [column_name(name) for ours in self.mapping for name in self.sources_of(ours)]
        self._code = "the processor" if processor else "the transform"  # whose fault a message names
        if isinstance(source, ObjectRows):
            processor = source.processor(processor)
        super().__init__(source, () if processor is not None else {*header_names, *wanted})
        self._processor = processor
        self.has_processor = processor is not None
        self._kept: Sequence[int] = range(super().__len__())
        if self.has_processor:
            self.names = {}
            self._kept, self.columns = self._survey()
        for ours in list(self.mapping):
            if missing := [name for name in self.sources_of(ours) if not self._has(name)]:
                columns = ", ".join(self.columns)
                message = f"`columns` takes `{ours}` from `{missing[0]}`, but {self.origin} has only: {columns}."
                require(ours not in mapping, message)
                present = [name for name in self.sources_of(ours) if name not in missing]
                if ours == UNUSED and present:
                    self.mapping[ours] = present
                else:
                    del self.mapping[ours]
        self.declared_unused = [column_name(name) for name in self.sources_of(UNUSED)]
        self._renamed = [ours for ours in self.mapping if ours != UNUSED and self.sources_of(ours)]
        self._hidden = {column_name(name) for ours in self._renamed for name in self.sources_of(ours)}
        self._hidden |= {_RIVALS[ours] for ours in self._renamed if ours in _RIVALS}
        self._spellings = {str(self.names[name]): name for name in self.columns}  # of the columns before the mapping
        self.columns = list(self._mapped(dict.fromkeys(self.columns)))
        self.identity += repr(self.mapping)

    def __len__(self) -> int:
        return len(self._kept)

    def row(self, index: int) -> Row:
        self.check(stored := self._kept[index])
        row = self._processed(stored)
        if row is None:
            raise OmniError("the processor kept it at first, but now returns None. Let it depend on the row alone.")
        return self._mapped(row)

    def where(self, index: int) -> str:
        return super().where(self._kept[index])

    def other_columns(self, index: int, row: Row) -> Row:
        """The columns that `row` lacks under the data set's own names: renamed ones, and None for absent ones."""
        lacking = {spelling: name for spelling, name in self._spellings.items() if spelling not in row}
        whole = (self._processed(self._kept[index]) or {}) if lacking else {}
        return {spelling: whole.get(name) for spelling, name in lacking.items()}

    def unmapped_example(self) -> Row:
        """The first row, before the mapping applies. Empty if it is bad."""
        try:
            return self._processed(self._kept[0]) or {}
        except OmniError:
            return {}

    def as_stored(self, index: int) -> Row:
        """The row before the processor and the mapping apply."""
        return self.stored(self._kept[index])

    def sources_of(self, ours: str) -> list[str]:
        """The data set's columns that the mapping names under this key."""
        theirs = self.mapping.get(ours) or []
        return [theirs] if isinstance(theirs, str) else list(theirs)

    def source_of(self, column: str) -> str:
        """What the data set itself calls a column."""
        return next(iter(self.sources_of(column)), column)

    def _has(self, name: str) -> bool:
        return column_name(name) in self.columns or column_name(name.partition(".")[0]) in self.columns

    def _mapped(self, row: Row) -> Row:
        if not self._renamed:
            return row
        rest = {name: value for name, value in row.items() if name not in self._hidden}
        return rest | {ours: self._value(row, ours) for ours in self._renamed}

    def _value(self, row: Row, ours: str) -> Any:
        cells = {name: nested(row, name) for name in self.sources_of(ours)}
        if len(cells) == 1:
            return cells.popitem()[1]
        if ours == "options":  # an empty one keeps its letter
            return [None if is_blank(cell) else cell for cell in cells.values()]
        filled = {name: cell for name, cell in cells.items() if not is_blank(cell)}
        if ours in _JOINED:
            return _JOINED[ours].join(text_of(cell, name) for name, cell in filled.items())
        items = [item for name, cell in filled.items() for item in items_of(cell, name)]
        return [text_of(item, ours) for item in items] if ours == "answer" else items

    def _processed(self, index: int) -> Row | None:
        if self._processor is None:
            return super().row(index)
        stored = self.stored(index)
        if not self.files:  # a row that could not be copied is empty
            self.check(index)
        try:
            row = self._processor(copy.deepcopy(stored) if self.files else stored)  # for an object, it makes a copy
        except Exception as error:
            raise OmniError(f"{self._code} raised {describe(error)}") from error
        require(isinstance(row, Mapping | None), f"the processor returned a {type(row).__name__}, not a dict or None.")
        if row is None:
            return None
        for spelling in row:
            self.names.setdefault(column_name(spelling), spelling)
        return lower_case(row)

    def _survey(self) -> tuple[Sequence[int], list[str]]:
        """The rows that the processor keeps, and the columns that it makes. Rows it fails on are reported later."""
        columns: Row = {}
        kept = array("q")
        fault = None
        results = hashlib.blake2b(digest_size=16)
        for index in with_progress(self._kept, f"Processing {Path(self.origin).name}"):
            try:
                row = self._processed(index)
                results.update(self._pickled(row))
                if row is None:
                    continue
                columns |= dict.fromkeys(row)
            except OmniError as error:
                fault = fault or f"{super().where(index)}: {error}"
                results.update(self._pickled(str(error)))
            kept.append(index)
        self.identity += results.hexdigest()
        require(columns, fault or f"The processor returns None for every row of {self.origin}. Return the row.")
        return kept, list(columns)

    def _pickled(self, result: Row | str | None) -> bytes:
        """A processor's result as bytes to hash. One that has none keeps the table out of the cache."""
        try:
            return pickle.dumps(result) if self.is_cached else b""
        except Exception:  # whatever an object of the user's raises
            self.is_cached = False
            return b""


def load_processor(name: str | Processor) -> Processor:
    if callable(name):
        return name
    try:
        processor = resolve(name)
    except Exception as error:  # whatever the user's file raises as it is imported
        raise OmniError(
            f"Cannot load the processor `{name}` ({describe(error)}). Give `module.name` on PYTHONPATH, "
            "or `file.py:name`."
        ) from error
    require(callable(processor), f"The processor `{name}` is not a function.")
    return processor
