"""The rows of large text files in the form that the cache keeps: one JSON text each, in an Arrow column."""

import json
from json.encoder import encode_basestring_ascii
from typing import Any

import pyarrow

from omni.datamodules.tables.formats.json_files import DECODER
from omni.datamodules.tables.formats.text_files import ParsedFile
from omni.datamodules.tables.values import Row
from omni.datamodules.tables.written import Written


class PackedRows:
    """Gives by index the rows that `packed` was given."""

    def __init__(self, columns: pyarrow.Table) -> None:
        self._rows = columns["row"]
        self._places = columns["place"]

    def __getitem__(self, index: int) -> Row:
        row = from_json(self._rows[index].as_py())
        return row if isinstance(row, dict) else dict(row)

    def place(self, index: int) -> str:
        return self._places[index].as_py()


def packed(parsed: ParsedFile, columns: list[Any]) -> pyarrow.Table:
    """JSON has only texts as keys. So where pandas has numbered the columns, a row becomes a list of pairs."""
    are_named = all(isinstance(name, str) for name in columns)
    texts = parsed.texts
    if len(texts) != len(parsed.rows):
        texts = [to_json(row if are_named else list(row.items())) for row in parsed.rows]
    kind = pyarrow.large_string()
    return pyarrow.table({"row": pyarrow.array(texts, kind), "place": pyarrow.array(parsed.places, kind)})


def to_json(value: Any) -> str:
    """Unlike `json.dumps`, it keeps numbers as they were written."""
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    if isinstance(value, dict):
        return "{" + ",".join([f"{encode_basestring_ascii(key)}:{to_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(to_json, value)) + "]"
    return value.text if isinstance(value, Written) else json.dumps(value)


def from_json(text: str) -> Any:
    return DECODER.raw_decode(text)[0]
