"""Calls as JSON objects, which vLLM's `hermes` parser reads too."""

from omni.modules.encoding.tools.call_format import CLOSING, OPENING, TaggedFormat
from omni.modules.encoding.tools.schemas import Tools
from omni.modules.encoding.tools.values import as_json, json_at
from omni.modules.types.prompts import ToolCall

_ARGUMENT_KEYS = ("arguments", "parameters")


class JsonFormat(TaggedFormat):
    """An object with the tool's `name` and its `arguments`."""

    name = "json"
    example = '{"name": "NAME", "arguments": {"KEY": VALUE}}'

    def write(self, call: ToolCall, tools: Tools) -> str:
        return f"{OPENING}\n{as_json({'name': call.name, 'arguments': dict(call.arguments)})}\n{CLOSING}"

    def read_inside(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        fields, end = json_at(text, start)
        if not isinstance(fields, dict) or not isinstance(fields.get("name"), str) or not fields["name"]:
            raise ValueError('it is no object with a "name"')
        keys = [key for key in fields if key not in ("name", "id", "type")]
        if len(keys) > 1 or (keys and keys[0] not in _ARGUMENT_KEYS):
            raise ValueError('its arguments are not all under "arguments"')
        arguments = fields[keys[0]] if keys else None
        if isinstance(arguments, str):  # as OpenAI's API sends them
            written = arguments.strip() or "{}"
            value, length = json_at(written)
            arguments = value if length == len(written) else written
        if not isinstance(arguments, dict | None):
            raise ValueError('its "arguments" are no object')
        return ToolCall(fields["name"], arguments or {}), end
