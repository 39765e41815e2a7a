"""Calls as tags with values of no type, which vLLM's `qwen3_coder` parser reads too."""

import re
from collections.abc import Mapping
from typing import Any

from omni.modules.encoding.tools.call_format import CLOSING, OPENING, TaggedFormat, after_spaces
from omni.modules.encoding.tools.schemas import Tools, cast, parameters
from omni.modules.encoding.tools.values import as_json
from omni.modules.types.prompts import ToolCall

_FUNCTION = re.compile(r"<function=([^<>\s]+)>")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
# A value may hold its own closing tag, as long as the call does not seem to go on after it.
_VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>|</tool_call>|\Z))")
_NEXT_PARAMETER = re.compile(r"\n<parameter=[^<>\n]+>")
_FUNCTION_END = "</function>"


class XmlFormat(TaggedFormat):
    """A `function` tag around a `parameter` tag for each argument. The tool's schema gives the values their types."""

    name = "xml"
    example = "<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>"

    def write(self, call: ToolCall, tools: Tools) -> str:
        lines = [f"<parameter={key}>\n{_written(value)}\n</parameter>" for key, value in call.arguments.items()]
        return "\n".join([OPENING, f"<function={call.name}>", *lines, _FUNCTION_END, CLOSING])

    def read_inside(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        function = _FUNCTION.match(text, start)
        if function is None:
            raise ValueError("<function=NAME> does not open it")
        schemas = parameters(tools.get(function[1]))
        arguments = {}
        place = after_spaces(text, function.end())
        while parameter := _PARAMETER.match(text, place):
            key = parameter[1].strip()
            end = _VALUE_END.search(text, parameter.end())
            if end is None or _NEXT_PARAMETER.search(text, parameter.end(), end.start()):
                raise ValueError("a value does not end with </parameter>")
            if key in arguments:
                raise ValueError("it has a parameter twice")
            value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
            arguments[key] = cast(value, schemas.get(key, []))
            place = after_spaces(text, end.end())
        if not text.startswith(_FUNCTION_END, place):
            raise ValueError(f"<parameter=KEY> or {_FUNCTION_END} is missing")
        return ToolCall(function[1], arguments), place + len(_FUNCTION_END)


def _written(value: Any) -> str:
    return as_json(value) if isinstance(value, Mapping | list | tuple) else str(value)
