"""Calls, results and schemas of tools, from the form of any data set to that of OpenAI's chat API.

The others are its legacy `function_call`, its Responses API, ShareGPT's (LLaMA-Factory) and ms-swift's.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from omni.datamodules.tables.values import Row, is_blank, items_of, mapping_of
from omni.datamodules.tables.written import Real
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import ToolCall

_CALL_ROLES = ("function_call", "tool_call")  # of a message whose content is a call
_RESULT_ROLES = ("tool", "function", "observation", "tool_response", "function_response", "ipython")
ITEMS = ("function_call", "function_call_output", "reasoning")  # the Responses API's, which have a type and no role
TOOL_ROLES = {*_CALL_ROLES, *_RESULT_ROLES, *ITEMS}
# What is read of a message that has to do with tools, or is only the API's bookkeeping.
TOOL_KEYS = {"tool_call_id", "call_id", "id", "name", "arguments", "output", "summary", "status"}

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_BETWEEN_RESULTS = re.compile(r"\n?</tool_response>\s*<tool_response>\n?")


def in_chat_form(messages: list[Row]) -> list[Row]:
    """Messages whose `role` and `content` stand under those keys, with all calls in an assistant's `tool_calls`."""
    if not any(map(_concerns_tools, messages)):
        return messages
    result: list[Row] = []
    for message in map(_as_message, messages):
        last = result[-1] if result else {}
        if last.get("role") == message["role"] == "assistant" and (message.get("_goes_on") or last.get("_is_thought")):
            result[-1] = _joined(last, message)
        else:
            result.append(message)
    return [piece for index in range(len(result)) for piece in _separate_results(result, index)]


def calls_in(message: Row) -> list[tuple[ToolCall, str | None]]:
    """The calls of a message in the chat API's form, each with its id."""
    return [_call(item) for item in message.get("tool_calls") or ()]


def id_of(fields: Row, *keys: str) -> str | None:
    return next((str(fields[key]) for key in keys if not is_blank(fields.get(key))), None)


def nested_schemas(cell: Any, column: str) -> list[Row]:
    """A row's tools, each as {"type": "function", "function": {"name", "description", "parameters"}}."""
    return [_schema(tool, column) for tool in _objects(cell, column)]


def with_names_as_schemas(cell: Any, column: str) -> Any:
    """A row's tools, with a schema in place of each that is given by its name alone."""
    items = items_of(cell, column, objects=True)
    names = [item for item in items if isinstance(item, str) and not item.lstrip().startswith("{")]
    return [{"name": item.strip()} if item in names else item for item in items] if names else cell


def json_text(value: Any) -> str:
    """A result that a row holds as an object."""
    return json.dumps(_json_value(value, drops_nulls=True), ensure_ascii=False)


def _concerns_tools(message: Row) -> bool:
    return message["role"] in TOOL_ROLES or "tool_calls" in message or "function_call" in message


def _as_message(message: Row) -> Row:
    role = message["role"]
    if role == "reasoning":
        pieces = items_of(message.get("content") or message.get("summary"), "summary")
        thought = "\n\n".join(str(piece.get("text") or "" if isinstance(piece, dict) else piece) for piece in pieces)
        return {"role": "assistant", "reasoning_content": thought, "_is_thought": True, "_goes_on": True}
    if role == "function_call_output":
        return message | {"role": "tool", "content": message.get("output")}
    if role in _RESULT_ROLES:
        return message | {"role": "tool", "_is_shared": role == "observation"}
    if role in _CALL_ROLES:
        return {"role": "assistant", "_goes_on": True, **_written_calls(message)}
    column = "tool_calls" if message.get("tool_calls") else "function_call"
    if is_blank(message.get(column)):
        return message | {"tool_calls": []} if "tool_calls" in message else message
    calls = [call for call in _objects(message[column], column) if call]
    require(role == "assistant" or not calls, f"its {role} turn has `{column}`. Only the assistant calls tools.")
    return message | {"tool_calls": calls}


def _written_calls(message: Row) -> Row:
    """The calls that a message consists of. LLaMA-Factory lets thinking precede them, and tags enclose them."""
    content: Any = message.get("content")
    if is_blank(content):
        return {"tool_calls": _objects(message.get("tool_calls") or message, "function_call")}
    thinking = _THINKING.match(content) if isinstance(content, str) else None
    content = content[thinking.end() :] if thinking else content
    tagged = _TAGGED_CALL.findall(content) if isinstance(content, str) and content.lstrip()[:1] not in "[{" else []
    calls = [call for piece in tagged or [content] for call in _objects(piece, message["role"])]
    require(calls, f"its `{message['role']}` turn holds no call. Fill it in or remove the row.")
    text = _TAGGED_CALL.sub("", content).strip() if tagged else None
    calls[0] = {"call_id": id_of(message, "tool_call_id", "call_id") if len(calls) == 1 else None} | calls[0]
    return {"content": text, "reasoning_content": thinking and thinking[1].strip(), "tool_calls": calls}


def _joined(first: Row, second: Row) -> Row:
    """One assistant's turn of two messages: thinking or a text, and what follows it."""
    joined = first | {"_is_thought": second.get("_is_thought")}
    for key, value in second.items():
        if not value or key in ("role", "_is_thought"):
            continue
        if key == "tool_calls":
            value = [*(first.get(key) or ()), *value]
        elif key in ("content", "reasoning_content") and first.get(key):
            value = [*first[key], value] if isinstance(first[key], list) else f"{first[key]}\n\n{value}"
        joined[key] = value
    return joined


def _separate_results(messages: list[Row], index: int) -> Iterator[Row]:
    """ShareGPT has one `observation` for all calls of a turn: a list, or texts with the template's tags between."""
    message = messages[index]
    is_alone = index > 0 and [later["role"] for later in messages[index + 1 : index + 2]] != ["tool"]
    count = len(messages[index - 1].get("tool_calls") or ()) if message.get("_is_shared") and is_alone else 0
    pieces = content = message.get("content")
    if count > 1 and isinstance(content, str):
        try:
            pieces = json.loads(content)
            if isinstance(pieces, list):
                pieces = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in pieces]
        except (ValueError, RecursionError):
            pieces = _BETWEEN_RESULTS.split(content)
    if count > 1 and isinstance(pieces, list) and len(pieces) == count:
        yield from (message | {"content": piece} for piece in pieces)
    else:
        yield message


def _call(item: Row) -> tuple[ToolCall, str | None]:
    function = item["function"] if isinstance(item.get("function"), dict) else item
    name = function.get("name")
    require(isinstance(name, str) and name.strip(), f"a tool call needs a `name`, which {reprlib.repr(item)} lacks.")
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if not is_blank(function.get(key))), {})
    return ToolCall(str(name).strip(), _inner(arguments, f"{name}.arguments")), id_of(item, "call_id", "id")


def _schema(tool: Row, column: str) -> Row:
    if tool.get("function") is not None:
        function = _inner(tool["function"], column)
    else:
        function = {key: value for key, value in tool.items() if key != "type"}
    require(
        isinstance(function.get("name"), str),
        f"each of `{column}` must be a function with a `name`, unlike {reprlib.repr(tool)}. Mend or remove it.",
    )
    for key in _SCHEMA_KEYS:
        if isinstance(function.get(key), str):
            function[key] = _object(function[key], f"{column}.{key}") if function[key].strip() else {}
    function = {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items()}
    return {"type": "function", "function": function}


def _objects(cell: Any, column: str) -> list[Row]:
    """The objects in a list, or a single one. Each, or the whole, may be written as JSON."""
    items = items_of(cell, column, objects=True)
    if isinstance(cell, str) and all(isinstance(item, dict) for item in items):
        return [_json_value(item, drops_nulls=False) for item in items]
    return [_object(item, column) for item in items]


def _inner(value: Any, column: str) -> Row:
    """An object within one that has been read, and whose nulls have thus been seen to."""
    return value if isinstance(value, dict) else _object(value, column)


def _object(value: Any, column: str) -> Row:
    """Parquet gives every object the keys of all others, as nulls. So only a null that is written as JSON counts."""
    if isinstance(value, str) and value.strip():
        mapping_of(value, column)  # which refuses anything but an object
        return _json_value(items_of(value, column, objects=True)[0], drops_nulls=False)
    if not isinstance(value, dict):
        raise OmniError(f"`{column}` must be an object, not {reprlib.repr(value)}.")
    return _json_value(value, drops_nulls=True)


def _json_value(value: Any, drops_nulls: bool) -> Any:
    """A copy in JSON's own types. A typed column makes a float of a whole number, and a timestamp of a date."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not drops_nulls}
        return {str(key): _json_value(item, drops_nulls) for key, item in kept.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item, drops_nulls) for item in value]
    if isinstance(value, float | Decimal):
        return int(value) if isinstance(value, Real) and value.is_integer() else float(value)
    return value if value is None or type(value) in (str, int, bool) else str(value)
