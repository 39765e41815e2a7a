"""JSON, JSONL, CSV and TSV files to rows.

They are parsed here, not by Arrow, whose type inference turns the answer "007" into 7 and refuses mixed columns.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from omni.datamodules.tables.values import column_name
from omni.modules.errors import OmniError, require

MAX_UNPACKED_BYTES = 4 << 30

Numbered = Iterator[tuple[str, Any]]  # where in the file, and what stands there

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_NUMBER = re.compile(r"(?!-0$)-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)


class Written(float):
    """A real number that prints as its file has it, so that the answer 2.50 does not become 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def json_rows(file: Path) -> Numbered:
    """The rows of a JSON or JSONL file: one array, or one object after another."""
    text = _decode(file)
    decoder = json.JSONDecoder(parse_float=Written, parse_constant=lambda _: None)
    content = re.compile(r"[^\s\ufeff]")  # files joined by `cat` keep their byte order marks
    position = 0
    line = 1
    while start := content.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            is_space = text[error.pos : error.pos + 1] in ("\N{NO-BREAK SPACE}", "\N{NARROW NO-BREAK SPACE}")
            cause = "it has a no-break space between values" if is_space else error.msg
            raise OmniError(f"{file} line {error.lineno} is not valid JSON: {cause}.") from error
        except (RecursionError, ValueError) as error:
            raise OmniError(f"{file} line {line} nests too deeply, or has a number of thousands of digits.") from error
        if isinstance(value, list):
            yield from ((f"row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start.start(), position)


def csv_rows(file: Path, expected: Collection[str]) -> Numbered:
    """The rows of a CSV or TSV file. A column holds numbers if every filled cell is plainly one, which "007" is not."""
    rows = list(_csv_texts(file, _decode(file), expected))
    text_columns = {name for _, row in rows for name, cell in row.items() if cell and not _NUMBER.fullmatch(cell)}
    for place, row in rows:
        numbers = {name: cell for name, cell in row.items() if cell and name not in text_columns}
        yield place, row | {name: json.loads(cell, parse_float=Written) for name, cell in numbers.items()}


def _csv_texts(file: Path, text: str, expected: Collection[str]) -> Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    skipped, delimiter = _find_header(text, expected)
    reader = csv.reader(islice(io.StringIO(text, newline=None), skipped, None), delimiter=delimiter, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                names = [column_name(name) for name in header if name]
                require(len(set(names)) == len(names), f"{file} has the same column twice. Rename one.")
                continue
            place = f"line {skipped + reader.line_num}"
            require(
                not any(cell.strip() for cell in cells[len(header) :]),
                f"{file} {place} has {len(cells)} cells, but the header names {len(header)}. "
                "Put the column names on the first line, and quote cells that hold the separator.",
            )
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        line = skipped + reader.line_num
        raise OmniError(f"{file} line {line} is not valid CSV: {error}. Check its quotes.") from error


def _find_header(text: str, expected: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and its delimiter.

    The header is the first line with an `expected` name, or else the first of all.
    """
    lines = list(islice(io.StringIO(text[: 1 << 16], newline=None), _MAX_TITLE_LINES))
    for number, line in enumerate(lines):
        delimiter = max(_DELIMITERS, key=line.count)
        if any(column_name(cell.strip().strip('"')) in expected for cell in line.split(delimiter)):
            return number, delimiter
    return 0, max(_DELIMITERS, key=next((line for line in lines if line.strip()), "").count)


def _decode(file: Path) -> str:
    try:
        data = _unpack(file) if file.suffix.lower() == ".gz" else file.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise OmniError(f"Cannot read {file} ({error}). Check the file, or fetch it again.") from error
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OmniError(f"{file} line {line} is not UTF-8. Save the file as UTF-8.") from error


def _unpack(file: Path) -> bytes:
    with gzip.open(file) as packed:
        require(
            packed.seek(MAX_UNPACKED_BYTES + 1) <= MAX_UNPACKED_BYTES,  # measures it without keeping anything
            f"{file} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Convert it to Parquet, which is read in place.",
        )
        packed.seek(0)
        return packed.read()
