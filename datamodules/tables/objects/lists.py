"""A list of dicts, or a pandas DataFrame, to rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas

from omni.datamodules.tables.objects.base import ObjectRows
from omni.datamodules.tables.objects.python_values import as_stored
from omni.datamodules.tables.progress import with_progress
from omni.datamodules.tables.values import Row
from omni.modules.errors import OmniError, require


class ListRows(ObjectRows):
    """A copy of the rows, so that a run is not touched by what the program does to them later.

    They do not pass through Arrow, which would refuse a column whose type differs from row to row.
    """

    def __init__(self, rows: Sequence[Mapping[str, Any]] | pandas.DataFrame, place: str) -> None:
        self.place = place
        self.title = "a DataFrame" if isinstance(rows, pandas.DataFrame) else "a list of dicts"
        self.faults: dict[int, str] = {}
        self._rows: list[Row] = []
        headers: dict[tuple[Any, ...], None] = {}
        listed = _records(rows, place) if isinstance(rows, pandas.DataFrame) else rows
        for index, row in enumerate(with_progress(listed, f"Copying {place}")):
            if not isinstance(row, Mapping):
                raise OmniError(
                    f"{place} row {index + 1} is of type {type(row).__name__}, not a dict. "
                    'Write each row as {"question": ...}.'
                )
            headers[tuple(row)] = None
            self._add(row)
        self.headers = list(headers)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def _add(self, row: Mapping[str, Any]) -> None:
        try:
            self._rows.append(as_stored(row))
        except (OmniError, RecursionError) as error:
            is_endless = isinstance(error, RecursionError)
            self.faults[len(self._rows)] = "it nests too deeply. Flatten it." if is_endless else str(error)
            self._rows.append({})


def _records(frame: pandas.DataFrame, place: str) -> list[Row]:
    """An index with a name counts as a column. Unlike `to_dict`, this keeps each float at its own width."""
    require(frame.columns.is_unique, f"{place} has the same column twice. Rename one.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = {name: frame.index.get_level_values(name).array for name in levels}
    columns |= {name: cells.array for name, cells in frame.items()}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
