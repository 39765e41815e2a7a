"""Values as a model writes them, in JSON or as Python does. What is none raises a `ValueError` that it can read."""

import ast
import json
import re
import sys
import warnings
from typing import Any

_MAX_DEPTH = 32
_TOO_DEEP = "its values are nested too deeply"
_CONSTANTS = {"true": True, "false": False, "null": None}
_SURROGATE = re.compile("[\ud800-\udfff]")


def json_at(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value that begins at `start`, and where it ends. A string may hold line breaks as they are."""
    try:
        value, end = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats).raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is broken ({error.msg.removesuffix(' at')})") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return checked(value), end


def literal(text: str) -> Any:
    """A whole text as one value. Nothing is evaluated. Inside a list or a mapping, a bare word is a string."""
    text = text.strip()
    try:
        value, end = json_at(text)
        if end == len(text):
            return value
    except ValueError:
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of backslashes that escape nothing
            node = ast.parse(text, mode="eval").body
        if isinstance(node, ast.Name) and node.id not in _CONSTANTS:
            raise ValueError("it is a word")
        if ast.get_source_segment(text, node) != text:
            raise ValueError("a comment follows it")
        return checked(_value(node))
    except (SyntaxError, RecursionError, MemoryError, TypeError):  # the parser gives up on deep nesting in these ways
        raise ValueError("it is no value") from None


def checked(value: Any, depth: int = 0) -> Any:
    """The value itself, if JSON can hold it."""
    if depth > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            checked(item, depth + 1)
    elif isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise ValueError("it has a number that is not finite")
    elif isinstance(value, str) and _SURROGATE.search(value):
        raise ValueError("it has half of a character")
    elif not isinstance(value, str | int | float | None):
        raise ValueError("it has a value that JSON cannot hold")
    return value


def as_json(value: Any) -> str:
    """As chat templates write JSON."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=word):
            return _CONSTANTS.get(word, word)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant(value=int() | float() as number)):
            return -number if isinstance(node.op, ast.USub) else number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=items):
            return _without_repeats([(str(_value(key)), _value(item)) for key, item in zip(keys, items, strict=True)])
    raise ValueError("it is no value")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return dict(pairs)
