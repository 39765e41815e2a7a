"""The values in a row, as JSON, CSV and Parquet each deliver them."""

import json
import re
import reprlib
from typing import Any

import PIL.Image

from omni.datamodules.rewards.literals import read_literal
from omni.datamodules.tables.written import Label
from omni.modules.errors import OmniError, require

Row = dict[str, Any]

_TEXT_OR_SPACE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\xa0')  # JSON allows no no-break space between its values
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def column_name(name: object) -> str:
    return str(name).strip().lower()


def lower_case(row: Row) -> Row:
    return {column_name(name): value for name, value in row.items()}


def nested(row: Row, path: str) -> Any:
    """The value at `column.key.key`, or None."""
    if path in row:
        return row[path]
    if column_name(path) in row:
        return row[column_name(path)]
    column, *keys = path.split(".")
    value = row.get(column_name(column))
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_blank(value: Any) -> bool:
    if value is None:
        return True
    if isinstance(value, (str, Label)):
        return not str(value).strip()
    return isinstance(value, float) and value != value  # NaN, which pandas writes for a missing cell


def text_of(value: Any, column: str) -> str:
    """A text, number or boolean as a stripped text. `column` names it in the error if it is empty or anything else."""
    if is_blank(value):
        raise OmniError(f"`{column}` is empty. Fill it in or remove the row.")
    if isinstance(value, (list, dict, bytes)):
        raise OmniError(f"`{column}` must be a single text or number, not {reprlib.repr(value)}.")
    if isinstance(value, bool):
        return str(value).lower()
    # Parquet stores a column of whole numbers as floats as soon as one cell is missing.
    text = str(int(value) if type(value) is float and value.is_integer() else value).strip()
    return text.replace("\N{NO-BREAK SPACE}", " ")  # pasted from a web page, and unlike a space only to a tokenizer


def optional_text(row: Row, *columns: str) -> str:
    """The text in the first of these columns that is filled, or an empty one."""
    return next((text_of(value, name) for name in columns if not is_blank(value := nested(row, name))), "")


def ground_truth(row: Row, *columns: str) -> str:
    """Like `optional_text`, but a list or an object, such as test cases for a grader of the user's, becomes JSON."""
    value = next((value for name in columns if not is_blank(value := nested(row, name))), None)
    return json.dumps(value, default=str) if isinstance(value, list | dict) else optional_text(row, *columns)


def verbatim(value: Any, column: str) -> str:
    """Like `text_of`, but a text keeps its white space, which a model may be meant to learn."""
    text = text_of(value, column)
    return value if isinstance(value, str) else text


def flag_of(value: Any, column: str) -> bool:
    if is_blank(value):
        return False
    text = text_of(value, column).lower()
    require(text in _FLAGS, f"`{column}` must be true or false, not {text}.")
    return _FLAGS[text]


def items_of(value: Any, column: str, objects: bool = False) -> list[Any]:
    """The items in a list, in a list written as a text (as CSV needs it), or a single one.

    With `objects`, a single one may be written as a text too.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{") if objects else "["):
        value = _parsed(value, column, '[{"key": "value"}]' if objects else '["a.png", "b.png"]')
    if is_blank(value):
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def mapping_of(value: Any, column: str) -> dict[str, Any]:
    """An object, or one written as JSON. Nulls go, since Parquet gives every row the keys of all rows."""
    if is_blank(value):
        return {}
    value = _parsed(value, column, '{"key": true}') if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise OmniError(f"`{column}` must be an object, not {reprlib.repr(value)}.")
    return {key: item for key, item in value.items() if item is not None}


def plain(value: Any) -> Any:
    """A copy for graders: with ordinary floats, and without the bytes of media, which would travel to every worker."""
    if isinstance(value, str):
        is_media = value.startswith("data:") and (end := value.find(";base64,", 0, 200)) >= 0
        return f"{value[:end]};base64," if is_media else value
    if isinstance(value, dict):
        is_sound = "data" in value and {"data", "format"} == value.keys() and isinstance(value["data"], str)
        if is_sound:  # OpenAI's `input_audio`
            return {**value, "data": ""}
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, (bytes, PIL.Image.Image)):
        return None
    if isinstance(value, Label):
        return int(value)
    return float(value) if isinstance(value, float) else value


def _parsed(text: str, column: str, example: str) -> Any:
    """From JSON, or from a list as pandas writes it into a CSV file."""
    try:
        return read_literal(_TEXT_OR_SPACE.sub(lambda match: match[1] or " ", text))
    except ValueError as error:
        raise OmniError(f"`{column}` is not JSON: {reprlib.repr(text)}. Write it as {example}.") from error
