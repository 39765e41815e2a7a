"""Calls in a format of the template's own, which the tokenizer's `response_template` reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni.modules.encoding.tools.values import checked
from omni.modules.errors import first_line
from omni.modules.families.family import Family
from omni.modules.families.text import tags
from omni.modules.types.prompts import Message, ToolCall


class OwnFormat:
    """Guards transformers' parser, which takes a call that was cut off for a whole one, and a broken one for text."""

    name = "the tokenizer's own"

    def __init__(self, family: Family, call: Sequence[int], answer: Sequence[int]) -> None:
        """`call` and `answer` are turns as the template writes them. The tags that only the first has frame a call."""
        self._family = family
        written = family.special_tokens.written_text
        self._example = written(call[:-1])
        self._frame = [tag for tag in tags.all_tags(self._example) if tag not in written(answer)]

    def read(self, ids: Sequence[int], context_text: str, tools: Sequence[Any], text: str) -> Message:
        """A whole turn, with its stop token. `text` is the same as graders read it."""
        written = self._family.special_tokens.written_text(ids)
        try:
            parsed = self._family.tokenizer.parse_response(written, prefix=context_text, tools=list(tools))
            calls = tuple(map(_call, parsed.get("tool_calls") or ()))
        except Exception as error:  # it runs the model's own patterns and parsers on any text
            return self._malformed(text, first_line(error)[:80])
        content = str(parsed.get("content") or "")
        if calls and not self._are_closed(written):
            return self._malformed(text, "it is not closed")
        if any(tag in content for tag in self._frame[:1]):
            return self._malformed(text, "it has another form")
        if not calls:
            return Message("assistant", (text,) if text else ())
        thinking = parsed.get("reasoning_content") or parsed.get("thinking")
        said = (f"<think>{thinking}</think>" if thinking else "") + content.strip()
        return Message("assistant", (said,) if said else (), calls)

    def _are_closed(self, written: str) -> bool:
        last = written[written.rfind(self._frame[0]) :] if self._frame and self._frame[0] in written else written
        return not self._frame or self._frame[-1] in last

    def _malformed(self, text: str, cause: str) -> Message:
        fault = f"The call cannot be read: {cause}. A call looks like this:\n{self._example.strip()}"
        return Message("assistant", (text,) if text else (), (ToolCall("", fault=fault),))


def _call(entry: Mapping[str, Any]) -> ToolCall:
    function = entry.get("function", entry)
    is_whole = isinstance(function, Mapping) and isinstance(function.get("name"), str)
    if not is_whole or not isinstance(function.get("arguments") or {}, dict):
        raise ValueError("it has no name and arguments")
    return ToolCall(function["name"], checked(function.get("arguments") or {}))
