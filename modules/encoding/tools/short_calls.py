"""Calls such as `zoom(red)`, which cost a small model few tokens to read about and to write."""

import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from omni.modules.encoding.tools.call_format import OPENING, CallFormat, end_of_tagged
from omni.modules.encoding.tools.schemas import Schema, Tools, cast, choices, parameters, types
from omni.modules.encoding.tools.values import as_json, literal
from omni.modules.families.text import tags
from omni.modules.types.prompts import Message, ToolCall

# A quote opens a string only where a value can begin, so that an apostrophe does not.
_SIGN = re.compile(r"""(?<=[(\[{,=:])\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|[()\[\]{},]""", re.DOTALL)
_KEYWORD = re.compile(r"([^\W\d][\w-]*)\s*=(?!=)\s*(.*)", re.DOTALL)
# A name of one letter is more likely to be an answer, such as f(x) or O(n).
_ANY_CALL = re.compile(r"\s*([^\W\d]\w{1,63})\(")


class ShortFormat(CallFormat):
    """The name of a listed tool, and its arguments in brackets: in order, or as `key=value`."""

    name = "short"

    def describe(self, tools: Tools) -> str:
        lines = [": ".join(filter(None, (_signature(tool), _summary(tool)))) for tool in tools.values()]
        return "\n".join(["Tools:", *lines])

    def write(self, call: ToolCall, tools: Tools) -> str:
        arguments = dict(call.arguments)
        if call.name not in tools and len(arguments) == 1:
            tools = {call.name: {"parameters": {"properties": dict.fromkeys(arguments)}}}
        pieces = []
        for key in parameters(tools.get(call.name)):
            if key not in arguments:
                break
            pieces.append(arguments.pop(key))
        if len(pieces) == 1 and not arguments and isinstance(pieces[0], str):
            bare = f"{call.name}({pieces[0]})"
            if self.read_at(bare, 0, tools) == (call, len(bare)):
                return bare
        written = [*map(as_json, pieces), *(f"{key}={as_json(value)}" for key, value in arguments.items())]
        return f"{call.name}({', '.join(written)})"

    def beginning(self, tools: Tools) -> re.Pattern[str]:
        return re.compile(rf"{OPENING}|(?<![\w\\])(?:{'|'.join(map(re.escape, tools))})\(")

    def read_at(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        if text.startswith(OPENING, start):
            fault = f"The call cannot be read: it has tags. {_choice(tools)}"
            return ToolCall("", fault=fault), end_of_tagged(text, start + len(OPENING))
        bracket = text.index("(", start)
        name = text[start:bracket]
        bounds = _bounds(text, bracket)
        try:
            if bounds is None:
                raise ValueError("its bracket is not closed")
            pieces = [text[before + 1 : after] for before, after in pairwise(bounds)]
            call = ToolCall(name, _arguments(pieces, parameters(tools.get(name))))
        except ValueError as error:
            form = _signature({**tools.get(name, {}), "name": name})
            call = ToolCall(name, fault=f"The call cannot be read: {error}. Write {form}.")
        return call, len(text) if bounds is None else bounds[-1] + 1

    def read(self, text: str, tools: Tools, has_stop_token: bool = True) -> Message:
        """A name that is not listed is ordinary text, unless its call is all that the turn says after thinking."""
        message = super().read(text, tools, has_stop_token)
        start = max((tag.end() for tag in tags.thinking_tags(text, 0, len(text))), default=0)
        call = _ANY_CALL.match(text, start)
        if message.calls or call is None or call[1] in tools:
            return message
        bounds = _bounds(text, call.end() - 1)
        if bounds is None or text[bounds[-1] + 1 :].strip():
            return message
        fault = f"There is no tool {call[1]}. {_choice(tools)}"
        return Message("assistant", (text[:start],) if start else (), (ToolCall(call[1], fault=fault),))


def _bounds(text: str, bracket: int) -> list[int] | None:
    """The places of a call's opening bracket, its own commas and its closing bracket. None if it has none."""
    bounds = [bracket]
    depth = 0
    for sign in _SIGN.finditer(text, bracket + 1):
        if sign[0] in ("(", "[", "{"):
            depth += 1
        elif sign[0] in (")", "]", "}") and depth:
            depth -= 1
        elif sign[0] in (",", ")") and not depth:
            bounds.append(sign.start())
            if sign[0] == ")":
                return bounds
    return None


def _arguments(pieces: list[str], schemas: dict[str, list[Schema]]) -> dict[str, Any]:
    """`pieces` are what stands between the commas."""
    if len(schemas) == 1 and types(*schemas.values()) <= {"string", "null"}:  # commas and signs are part of its text
        (key,) = schemas
        whole = ",".join(pieces).strip()
        keyword = _KEYWORD.fullmatch(whole)
        if keyword and (keyword[1] == key or keyword[2].startswith(('"', "'"))):
            return {keyword[1]: _value(keyword[2], schemas[key])}
        return {key: _value(whole, schemas[key])} if whole else {}
    pieces = [piece.strip() for piece in pieces]
    in_order = iter(schemas)
    arguments = {}
    for piece in pieces if pieces[-1] else pieces[:-1]:
        keyword = _KEYWORD.fullmatch(piece)
        name = keyword[1] if keyword else next(in_order, None)
        if name is None:
            raise ValueError("it has too many arguments")
        if name in arguments or not piece:
            raise ValueError("it has an argument twice" if piece else "an argument is missing")
        arguments[name] = _value(keyword[2] if keyword else piece, schemas.get(name, []))
    return arguments


def _value(text: str, schemas: list[Schema]) -> Any:
    if text.startswith(('"', "'")):
        with suppress(ValueError):
            if isinstance(value := literal(text), str):
                return value
    return cast(text, schemas)


def _choice(tools: Tools) -> str:
    return f"Write {' or '.join(map(_signature, tools.values()))}."


def _signature(tool: Schema) -> str:
    """Such as `zoom(image, side: left|right)`."""
    words = []
    for name, schemas in parameters(tool).items():
        listed = "|".join(map(str, choices(schemas)))
        kind = listed or ("list" if "array" in types(schemas) else "")
        words.append(f"{name}: {kind}" if kind else name)
    return f"{tool['name']}({', '.join(words)})"


def _summary(tool: Schema) -> str:
    """The first paragraph of its description, on one line."""
    return " ".join(str(tool.get("description") or "").strip().partition("\n\n")[0].split())
