"""From data files to rows."""

import glob
import pickle
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath

import datasets
import pyarrow

from omni.datamodules.tables.text_files import csv_rows, json_rows
from omni.datamodules.tables.values import Row, column_name, lower_case
from omni.modules.errors import OmniError, require

SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
HEADER_NAMES = ("question", "messages", "answer")
MAX_ROW_BYTES = 256 << 20  # room for a clip as a data: URL


class Table:
    """The rows of some data files by index, with column names in lower case. Media columns stay undecoded.

    Text files are held in memory. Parquet files are mapped from the cache of `datasets`.
    """

    def __init__(self, files: Sequence[Path], header_names: Collection[str] = HEADER_NAMES) -> None:
        """`header_names` tell a CSV file's header from a title above it."""
        self.files = list(files)
        self.doubts: list[tuple[str, str]] = []  # the place of each row that parses but looks unintended, and why
        self._arrow = _load_parquet(files) if suffix(files[0]) == ".parquet" else None
        self._text_rows = list(_load_text(files, header_names)) if self._arrow is None else []
        names = self._arrow.column_names if self._arrow else (name for _, row in self._text_rows for name in row)
        self.columns = list(dict.fromkeys(map(column_name, names)))
        self._length = len(self._text_rows or self._arrow or ())
        require(self._length, f"{files[0]} has no rows.")

    def __len__(self) -> int:
        return self._length

    def row(self, index: int) -> Row:
        return lower_case(self.stored(index))

    def stored(self, index: int) -> Row:
        """The row with the names that its file has. It is the table's own, so copy it before changing it."""
        return self._text_rows[index][1] if self._arrow is None else self._arrow.slice(index, 1).to_pylist()[0]

    def where(self, index: int) -> str:
        """How a user finds the row."""
        if self._arrow is None:
            return self._text_rows[index][0]
        return f"{self.files[0] if len(self.files) == 1 else self.files[0].parent} row {index + 1}"


def suffix(file: PurePath) -> str:
    """The file's suffix in lower case. For a gzipped text file, it is the one before `.gz`."""
    return PurePath(re.sub(r"(?<!\.parquet)\.gz$", "", file.name.lower())).suffix


def _load_parquet(files: Sequence[Path]) -> datasets.table.Table:
    try:
        return datasets.Dataset.from_parquet([glob.escape(str(file)) for file in files]).data
    except (pyarrow.ArrowException, datasets.exceptions.DatasetGenerationError, ValueError) as error:
        raise OmniError(f"Cannot read {files[0]} as Parquet: {error.__cause__ or error}") from error


def _load_text(files: Sequence[Path], header_names: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Each row, after the words that name its place."""
    for file in files:
        for place, row in csv_rows(file, header_names) if suffix(file) in (".csv", ".tsv") else json_rows(file):
            where = f"{file} {place}"
            require(isinstance(row, dict), f'{where} is not an object. Write each row as {{"question": ...}}.')
            require(len(lower_case(row)) == len(row), f"{where} has the same column twice. Rename one.")
            try:
                size = len(pickle.dumps(row))  # as it would travel to a grading worker
            except RecursionError as error:
                raise OmniError(f"{where} nests too deeply. Flatten it.") from error
            require(size <= MAX_ROW_BYTES, f"{where} is over {MAX_ROW_BYTES >> 20} MiB. Keep its media in files.")
            yield where, row
