"""Data files to rows, held in Arrow by `datasets`."""

import pickle
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath
from typing import Any

import datasets
import pyarrow

from omni.datamodules.tables.text_files import csv_rows, json_rows
from omni.datamodules.tables.values import Row, column_name, lower_case
from omni.modules.errors import OmniError, require

SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
HEADER_NAMES = ("question", "messages", "answer")
MAX_ROW_BYTES = 256 << 20  # room for a clip as a data: URL


class Table:
    """Rows by index, with column names in lower case. Media columns stay undecoded."""

    def __init__(self, files: Sequence[Path], header_names: Collection[str] = HEADER_NAMES) -> None:
        """`header_names` tell a CSV file's header from a title above it."""
        self.files = list(files)
        self._is_parquet = suffix(self.files[0]) == ".parquet"
        if self._is_parquet:
            self._data = _load_parquet(self.files)
            self.columns = [column_name(name) for name in self._data.column_names]
        else:
            self._data, self.columns = _load_text(self.files, header_names)
        require(len(self._data), f"{self.files[0]} has no rows.")

    def __len__(self) -> int:
        return len(self._data)

    def row(self, index: int) -> Row:
        return lower_case(self.stored(index))

    def stored(self, index: int) -> Row:
        """With the names as the file has them."""
        stored = self._data.data.slice(index, 1).to_pylist()[0]
        return stored if self._is_parquet else pickle.loads(stored["row"])  # from `_load_text`, never from a file

    def where(self, index: int) -> str:
        """How a user finds the row."""
        if not self._is_parquet:
            return self._data.data.column("where")[index].as_py()
        return f"{self.files[0] if len(self.files) == 1 else self.files[0].parent} row {index + 1}"


def suffix(file: PurePath) -> str:
    """Of a gzipped text file, the one before `.gz`."""
    return PurePath(re.sub(r"(?<!\.parquet)\.gz$", "", file.name.lower())).suffix


def _load_parquet(files: Sequence[Path]) -> Any:
    try:
        return datasets.Dataset.from_parquet([re.sub(r"([*?\[])", r"[\1]", str(file)) for file in files])
    except (pyarrow.ArrowException, datasets.exceptions.DatasetGenerationError, ValueError) as error:
        raise OmniError(f"Cannot read {files[0]} as Parquet: {error.__cause__ or error}") from error


def _load_text(files: Sequence[Path], header_names: Collection[str]) -> tuple[Any, list[str]]:
    places, rows = [], []
    columns: dict[str, None] = {}
    for file in files:
        for place, row in csv_rows(file, header_names) if suffix(file) in (".csv", ".tsv") else json_rows(file):
            where = f"{file} {place}"
            require(isinstance(row, dict), f'{where} is not an object. Write each row as {{"question": ...}}.')
            names = dict.fromkeys(lower_case(row))
            require(len(names) == len(row), f"{where} has the same column twice. Rename one.")
            columns |= names
            places.append(where)
            rows.append(_packed(row, where))
    return datasets.Dataset(pyarrow.table({"where": places, "row": rows}), fingerprint="text"), list(columns)


def _packed(row: Row, where: str) -> bytes:
    try:
        packed = pickle.dumps(row)
    except RecursionError as error:
        raise OmniError(f"{where} nests too deeply. Flatten it.") from error
    require(len(packed) <= MAX_ROW_BYTES, f"{where} is over {MAX_ROW_BYTES >> 20} MiB. Keep its media in files.")
    return packed
