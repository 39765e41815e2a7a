"""Data files to rows, held in Arrow by `datasets`."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow

from omni.modules.errors import OmniError, require

SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")

Row = dict[str, Any]
_Numbered = Iterator[tuple[str, Any]]  # where in the file, and what stands there


class Table:
    """Rows by index, with column names in lower case. Media columns stay undecoded."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = list(files)
        self._is_parquet = self.files[0].suffix.lower() == ".parquet"
        if self._is_parquet:
            self._data = _load_parquet(self.files)
            self.columns = [_column(name) for name in self._data.column_names]
        else:
            self._data, self.columns = _load_text(self.files)
        require(len(self), f"{self.files[0]} has no rows.")

    def __len__(self) -> int:
        return len(self._data)

    def row(self, index: int) -> Row:
        stored = self._data.data.slice(index, 1).to_pylist()[0]
        if self._is_parquet:
            return {_column(name): value for name, value in stored.items()}
        return json.loads(stored["row"])

    def where(self, index: int) -> str:
        """How a user finds the row."""
        if not self._is_parquet:
            return self._data.data.column("where")[index].as_py()
        return f"{self.files[0] if len(self.files) == 1 else self.files[0].parent} row {index + 1}"


def _load_parquet(files: Sequence[Path]) -> Any:
    try:
        return datasets.Dataset.from_parquet([re.sub(r"([*?\[])", r"[\1]", str(file)) for file in files])
    except (pyarrow.ArrowException, datasets.exceptions.DatasetGenerationError, ValueError) as error:
        raise OmniError(f"Cannot read {files[0]} as Parquet: {error.__cause__ or error}") from error


def _load_text(files: Sequence[Path]) -> tuple[Any, list[str]]:
    """Parsed here, not by Arrow, whose type inference turns the answer "007" into 7 and refuses mixed columns."""
    stored: dict[str, list[str]] = {"where": [], "row": []}
    columns: dict[str, None] = {}
    for file in files:
        read = _csv_rows if file.suffix.lower() in (".csv", ".tsv") else _json_rows
        for place, value in read(file, _decode(file)):
            require(isinstance(value, dict), f'{file} {place} is not an object. Write each row as {{"question": ...}}.')
            row = {_column(name): item for name, item in value.items()}
            require(len(row) == len(value), f"{file} {place} has the same column twice. Rename one.")
            columns |= dict.fromkeys(row)
            stored["where"].append(f"{file} {place}")
            stored["row"].append(json.dumps(row))
    return datasets.Dataset.from_dict(stored), list(columns)


def _decode(file: Path) -> str:
    data = file.read_bytes()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OmniError(f"{file} line {line} is not UTF-8. Save the file as UTF-8.") from error


def _json_rows(file: Path, text: str) -> _Numbered:
    """One array, or one object after another."""
    decoder = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None)  # an answer of 2.50 stays as written
    content = re.compile(r"\S")
    position, line = 0, 1
    while start := content.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise OmniError(f"{file} line {error.lineno} is not valid JSON: {error.msg}.") from error
        if isinstance(value, list):
            yield from ((f"row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start.start(), position)


def _csv_rows(file: Path, text: str) -> _Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    first_line = next((line for line in text.splitlines() if line.strip()), "")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=max(",;\t|", key=first_line.count), strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                names = [_column(name) for name in header if name]
                require(len(set(names)) == len(names), f"{file} has the same column twice. Rename one.")
                continue
            require(
                not any(cell.strip() for cell in cells[len(header) :]),
                f"{file} line {reader.line_num} has {len(cells)} cells, but the first line names {len(header)}. "
                "Put the column names on the first line, and quote cells that hold the separator.",
            )
            yield f"line {reader.line_num}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise OmniError(f"{file} line {reader.line_num} is not valid CSV: {error}. Check its quotes.") from error


def _column(name: str) -> str:
    return name.strip().lower()
