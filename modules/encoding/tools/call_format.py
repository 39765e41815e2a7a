"""A way of writing calls as text, and how the calls of a turn are told from its thinking."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from omni.modules.encoding.tools.schemas import Tools
from omni.modules.encoding.tools.values import as_json
from omni.modules.families.text import tags
from omni.modules.types.prompts import Message, ToolCall

OPENING = "<tool_call>"
CLOSING = "</tool_call>"

_BEGINNING = re.compile(f"{OPENING}|{CLOSING}|<function=")  # the last two, of a call whose opening tag is missing
_BOUND = re.compile(f"{CLOSING}|(?={OPENING})")
_NAME = re.compile(r"""(?:<function=|["']name["']\s*:\s*["'])([\w.-]{1,64})""")
_SPACES = re.compile(r"\s*")


class _Found(NamedTuple):
    start: int
    end: int
    call: ToolCall


class CallFormat(ABC):
    """Describes tools to a model, writes calls as the model should, and reads those that it wrote."""

    name: ClassVar[str]

    @abstractmethod
    def describe(self, tools: Tools) -> str:
        """What tells the model which tools there are, and how to call them."""

    @abstractmethod
    def write(self, call: ToolCall, tools: Tools) -> str:
        """One call."""

    @abstractmethod
    def beginning(self, tools: Tools) -> re.Pattern[str]:
        """Finds where a call begins."""

    @abstractmethod
    def read_at(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        """The call that begins at `start`, and where it ends. A malformed one has a `fault`."""

    def read(self, text: str, tools: Tools, has_stop_token: bool = True) -> Message:
        """A turn as its calls and the text around them. A call inside thinking is a draft, and stays text.

        Where thinking is never closed, only the calls that end the turn count: they close it. Unless it was the
        model that ended the turn, with its stop token, they may be drafts too, and get a `fault`.
        """
        beginning = self.beginning(tools)
        found: list[_Found] = []
        is_thinking = False
        place = 0
        while True:
            call = beginning.search(text, place)
            tag = next(tags.thinking_tags(text, place, call.start() if call else len(text)), None)
            if tag is not None and tags.is_closing(tag[0]):  # then all before it was thinking
                found = []
                place = tag.end()
            elif tag is not None:
                end = None if is_thinking else _end_of_thinking(text, tag)
                is_thinking = end is None
                place = end or tag.end()
            elif call is not None:
                read, place = self.read_at(text, call.start(), tools)
                found.append(_Found(call.start(), place, read))
            else:
                break
        if is_thinking:
            found = _trailing(text, found)
        if is_thinking and not has_stop_token:
            found = [item._replace(call=refused_as_draft(item.call)) for item in found]
        return _message(text, found)


class TaggedFormat(CallFormat):
    """A call stands between `<tool_call>` and `</tool_call>`."""

    example: ClassVar[str]  # of what stands between them

    @abstractmethod
    def read_inside(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        """What stands between the tags, and where it ends. A `ValueError` says what is wrong with it."""

    def describe(self, tools: Tools) -> str:
        schemas = "\n".join(map(as_json, tools.values()))
        return f"You can use these tools:\n{schemas}\nTo use one, end your turn with:\n{self._whole_example}"

    def beginning(self, tools: Tools) -> re.Pattern[str]:
        return _BEGINNING

    def read_at(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        inside = start + len(OPENING) if text.startswith(OPENING, start) else start
        try:
            if inside == start:
                raise ValueError(f"it does not begin with {OPENING}")
            call, end = self.read_inside(text, after_spaces(text, inside), tools)
            end = after_spaces(text, end)
            if not text.startswith(CLOSING, end):
                raise ValueError(f"{CLOSING} does not follow it")
            return call, end + len(CLOSING)
        except ValueError as error:
            end = end_of_tagged(text, inside)
            name = _NAME.search(text, inside, end)
            fault = f"The call cannot be read: {error}. Write it as:\n{self._whole_example}"
            return ToolCall(name[1] if name else "", fault=fault), end

    @property
    def _whole_example(self) -> str:
        return f"{OPENING}\n{self.example}\n{CLOSING}"


def refused_as_draft(call: ToolCall) -> ToolCall:
    """For a call in open thinking, at which a stop string has ended the turn."""
    fault = "The call was not run: it stands inside your thinking. End your thinking first, and then write the call."
    return ToolCall(call.name, fault=fault)


def after_spaces(text: str, start: int) -> int:
    match = _SPACES.match(text, start)
    return match.end() if match else start


def end_of_tagged(text: str, inside: int) -> int:
    """Where a call ends that cannot be read: after its closing tag, or else where the next one begins."""
    bound = _BOUND.search(text, inside)
    return bound.end() if bound else len(text)


def _end_of_thinking(text: str, opening: re.Match[str]) -> int | None:
    closings = (tag for tag in tags.thinking_tags(text, opening.end(), len(text)) if tags.is_closing(tag[0]))
    return next((tag.end() for tag in closings if tags.subject(tag[0]) == tags.subject(opening[0])), None)


def _trailing(text: str, found: Sequence[_Found]) -> list[_Found]:
    """Those calls after which nothing but calls is written."""
    kept: list[_Found] = []
    end = len(text)
    for item in reversed(found):
        if text[item.end : end].strip():
            break
        kept.insert(0, item)
        end = item.start
    return kept


def _message(text: str, found: Sequence[_Found]) -> Message:
    if found:
        starts = [0, *(item.end for item in found)]
        ends = [*(item.start for item in found), len(text)]
        pieces = (text[start:end].strip() for start, end in zip(starts, ends, strict=True))
        text = "\n".join(filter(None, pieces))
    return Message("assistant", (text,) if text else (), tuple(item.call for item in found))
