"""JSON and JSONL files to rows."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from omni.datamodules.tables.formats.text_files import ParsedFile, read_text
from omni.datamodules.tables.progress import progress
from omni.datamodules.tables.values import Row, column_name
from omni.datamodules.tables.written import Written
from omni.modules.errors import OmniError, require

DECODER = json.JSONDecoder(parse_float=Written, parse_constant=lambda _: None)

_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined by `cat` keep their byte order marks
_SPEAKERS = {"role", "from"}


def read_json(file: Path, expected: Collection[str]) -> ParsedFile:
    """Reads one array, one object after another, or a .json file's one object that holds all the rows.

    `expected` are names that a row's columns may have.
    """
    parsed = ParsedFile()
    content = read_text(file)
    values = []
    with progress(f"Parsing {file.name}", len(content), "characters", of_a_file=True) as advance:
        for found in _values(file, content):
            values.append(found)
            advance(len(found[2]))
    may_hold_all = len(values) == 1 and file.name.lower().removesuffix(".gz").endswith(".json")
    for line, value, text in values:
        if may_hold_all and isinstance(value, dict):
            value = _rows_within(file, value, expected) or value
        if isinstance(value, list):
            parsed.rows += value
            parsed.places += [f"row {number}" for number in range(1, len(value) + 1)]
        else:
            parsed.add(f"line {line}", value)
            parsed.texts.append(text)
    return parsed


def _values(file: Path, text: str) -> Iterator[tuple[int, Any, str]]:
    """Each outermost value, between the line on which it starts and its text."""
    start = 0
    end = 0
    line = 1
    while content := _CONTENT.search(text, end):
        line += text.count("\n", start, content.start())
        start = content.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_space = text[error.pos : error.pos + 1] in ("\N{NO-BREAK SPACE}", "\N{NARROW NO-BREAK SPACE}")
            cause = "it has a no-break space between values" if is_space else error.msg
            raise OmniError(
                f"{file} line {error.lineno} is not valid JSON: {cause}. Mend it near character {error.colno}. "
                "JSON has no comments, single quotes, or comma after the last item."
            ) from error
        except (RecursionError, ValueError) as error:
            raise OmniError(f"{file} line {line} nests too deeply, or has a number of thousands of digits.") from error
        yield line, value, text[start:end]


def _rows_within(file: Path, whole: Row, expected: Collection[str]) -> list[Any]:
    """The rows that a file's only object holds. There are none if it is a row itself."""
    values = list(whole.values())
    if values and all(isinstance(value, dict) for value in values):
        return _from_objects(whole, expected)
    if {"columns", "data"} <= whole.keys() <= {"columns", "index", "data"}:  # pandas' orientation `split`
        return _from_cells(file, whole["columns"], whole["data"])
    if _named(whole, expected) and all(isinstance(value, list) and not _has_objects(value) for value in values):
        require(len(set(map(len, values))) == 1, f"{file} has columns of different lengths. Fill each row in all.")
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return _from_wrapper(file, whole, expected)


def _from_objects(whole: dict[str, Row], expected: Collection[str]) -> list[Row]:
    """Rows keyed by their ids, or columns whose cells are keyed by row, as pandas writes them by default."""
    first, *others = whole.values()
    if all(key.isdigit() for key in first) or _named(whole, expected) > _named(first, expected):
        is_table = all(other.keys() == first.keys() for other in others)
        return [{name: column[key] for name, column in whole.items()} for key in first] if is_table else []
    are_alike = first.keys() & others[0].keys() if others else _named(first, expected) > 1
    if not are_alike:
        return []
    return [row if "id" in map(column_name, row) else {"id": key} | row for key, row in whole.items()]


def _from_cells(file: Path, names: Any, lines: Any) -> list[Any]:
    if _has_objects(lines):
        return lines
    try:
        return [dict(zip(names, cells, strict=True)) for cells in lines]
    except (TypeError, ValueError) as error:
        raise OmniError(f"{file}: each list in `data` needs one value for each of `columns`. Mend it.") from error


def _from_wrapper(file: Path, whole: Row, expected: Collection[str]) -> list[Any]:
    """The list in an object such as {"version": 1, "data": [...]}. A conversation's turns are not rows."""
    lists = {key: value for key, value in whole.items() if _has_objects(value) and not _SPEAKERS & value[0].keys()}
    outer = _named(whole.keys() - lists.keys(), expected)
    found = [key for key, rows in lists.items() if _named(rows[0], expected) > outer]
    if not found and not outer:
        found = [key for key in lists if key == "data" or len(whole) == 1]
    require(
        len(found) < 2,
        f"{file} holds several lists of rows ({', '.join(found)}). Save the one that you mean as a file of its own.",
    )
    return lists[found[0]] if found else []


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _named(keys: Iterable[str], expected: Collection[str]) -> int:
    """How many of the keys are names of columns."""
    return sum(column_name(key) in expected for key in keys)
