"""What a chat template does with tools, and what Omni writes in its place where it does nothing.

A template is a program, so this is found by letting it render short conversations, once each.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any, Literal

from omni.modules.encoding.tools import probes
from omni.modules.encoding.tools.call_format import OPENING, CallFormat
from omni.modules.encoding.tools.json_calls import JsonFormat
from omni.modules.encoding.tools.schemas import Tools, tools_in
from omni.modules.encoding.tools.short_calls import ShortFormat
from omni.modules.encoding.tools.xml_calls import XmlFormat
from omni.modules.errors import OmniError, require
from omni.modules.families.family import Family
from omni.modules.types.prompts import MediaPart, Message, media_parts

# Where results stand: in the template's tool turns, there but with their media in a user turn, or all in a user turn.
Placement = Literal["tool", "media as user", "user"]

FORMAT_REMEDY = "Set model.policy.tool_format to json, xml or short."

_FORMATS = {form.name: form for form in (JsonFormat(), XmlFormat(), ShortFormat())}


class Dialect:
    """Rewrites a conversation with tools into one that the model's template renders whole.

    Prompts, supervised rows and bridges all pass through it, so they agree.
    """

    def __init__(self, family: Family) -> None:
        self._family = family
        self._setting = family.settings.tool_format
        self._placement = cache(self._find_placement)

    @cached_property
    def format(self) -> CallFormat | None:
        """How the model writes calls. None if the template has a way of its own, which none of Omni's reads."""
        if self._setting != "auto":
            return _FORMATS[self._setting]
        return self._template_format or (None if self._listing else _FORMATS["json"])

    @cached_property
    def lists_tools(self) -> bool:
        """Whether it is the template that describes the tools."""
        return bool(self._listing) and self._is_template_format

    @cached_property
    def writes_calls(self) -> bool:
        """Whether it is the template that writes the calls."""
        return bool(self._call_text) and self._is_template_format

    def placement(self, results: Sequence[Message], follow_calls: bool = True) -> Placement:
        """Where the `tool` messages that answer one turn stand."""
        kinds = tuple(sorted({part.kind for part in media_parts(results)}))
        return self._placement(kinds, min(len(results), 2), follow_calls and self.writes_calls)

    def adapted(self, messages: Sequence[Message], template_kwargs: Mapping[str, Any]) -> list[Message]:
        """The conversation with those calls and results that the template would lose written out."""
        adapted: list[Message] = []
        follow_calls = False
        for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
            turns = list(group)
            if are_results:
                adapted += _PLACED[self.placement(turns, follow_calls)](turns)
            else:
                adapted += [self._with_calls(turn, template_kwargs) if turn.calls else turn for turn in turns]
            follow_calls = bool(turns[-1].calls)
        return adapted

    def described(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """The conversation with the tools described: after its system prompt, or before the user's first words."""
        description = self._known_format("ignores the row's tools").describe(tools)
        first, *rest = messages
        if first.role == "system":
            return [replace(first, parts=(*first.parts, f"\n\n{description}")), *rest]
        if first.role != "user":
            return [Message("system", (description,)), *messages]
        # Media that open a turn stay in front: templates and models count on that.
        place = next((index for index, part in enumerate(first.parts) if isinstance(part, str)), len(first.parts))
        words = first.parts[place:] or ("",)
        opening = f"{description}\n\n{words[0]}" if words[0] else description
        return [replace(first, parts=(*first.parts[:place], opening, *words[1:])), *rest]

    def _with_calls(self, turn: Message, template_kwargs: Mapping[str, Any]) -> Message:
        name = self._family.template_name
        require(turn.role == "assistant", f"its {turn.role} turn has calls. Put them into the assistant's turn.")
        parts = tuple(part for part in turn.parts if part != "")
        if self.writes_calls:
            require(
                len(turn.calls) == 1 or self.takes_several_calls,
                f"it has {len(turn.calls)} calls in a turn, but {name} writes only one. {FORMAT_REMEDY}",
            )
            return replace(turn, parts=parts)
        form = self._known_format("has no way of writing calls")
        tools = tools_in(template_kwargs)
        calls = "\n".join(form.write(call, tools) for call in turn.calls)
        is_apart = not parts or (isinstance(parts[-1], str) and parts[-1][-1].isspace())
        return Message("assistant", (*parts, calls if is_apart else f"\n{calls}"))

    def _known_format(self, lack: str) -> CallFormat:
        if self.format is None:
            raise OmniError(f"{self._family.template_name} {lack}. {FORMAT_REMEDY}")
        return self.format

    @cached_property
    def takes_several_calls(self) -> bool:
        calls = (probes.CALL, replace(probes.CALL, arguments={"text": probes.MARKER}))
        text = self._rendered([probes.QUESTION, Message("assistant", (), calls)])
        return not self.writes_calls or (probes.MARKER in text and probes.ARGUMENT in text)

    @cached_property
    def keeps_text_beside_calls(self) -> bool:
        turn = Message("assistant", (probes.MARKER,), (probes.CALL,))
        return not self.writes_calls or probes.MARKER in self._rendered([probes.QUESTION, turn])

    @property
    def _is_template_format(self) -> bool:
        return self.format is self._template_format

    @cached_property
    def _template_format(self) -> CallFormat | None:
        """That one of Omni's formats which reads the template's calls, or else which its list of tools asks for."""
        if self._call_text:
            tools = tools_in(probes.OPTIONS)
            tagged = (_FORMATS["json"], _FORMATS["xml"])
            return next((form for form in tagged if probes.CALL in form.read(self._call_text, tools).calls), None)
        if OPENING in self._listing and "<function=" in self._listing:
            return _FORMATS["xml"]
        return _FORMATS["json"] if OPENING in self._listing and "arguments" in self._listing else None

    @cached_property
    def _listing(self) -> str:
        """A prompt in which the template shows a tool. Empty if it shows none."""
        openings = ([probes.QUESTION], [Message("system", ("Be kind.",)), probes.QUESTION])
        return next((text for text in map(self._rendered, openings) if probes.CALL.name in text), "")

    @cached_property
    def _call_text(self) -> str:
        """What the template writes after a question, for a call. Empty if it drops calls."""
        text = self._rendered([probes.QUESTION, Message("assistant", (), (probes.CALL,))])
        return text.partition(str(probes.QUESTION.parts[0]))[2] if probes.ARGUMENT in text else ""

    def _find_placement(self, kinds: tuple[str, ...], count: int, follow_calls: bool) -> Placement:
        """The first in which each result's text and each of its media come out once, also after an earlier result."""
        results = [probes.result("tool", index, kinds) for index in range(count)]
        calls = (probes.CALL,) * count if follow_calls else ()
        turn = Message("assistant", () if calls else (probes.MARKER,), calls)
        placements: list[Placement] = ["tool", "media as user"] if kinds else ["tool"]
        for placement in placements:
            exchange = [turn, *_PLACED[placement](results)]
            text = self._rendered([probes.QUESTION, *exchange])
            ending = text.rpartition(probes.ARGUMENT if calls else probes.MARKER)[2]
            # Of a template that writes the calls, the tool turn is kept in any case: it may not do without one.
            is_steady = bool(calls) or self._rendered([probes.QUESTION, *exchange, *exchange]).endswith(ending)
            if is_steady and not probes.lost(self._family, results, text):
                return placement
        return "user"

    def _rendered(self, messages: Sequence[Message]) -> str:
        try:
            return self._family.render(messages, probes.OPTIONS)
        except OmniError:
            return ""


def _in_tool_turns(results: Sequence[Message]) -> list[Message]:
    return [replace(result, parts=result.parts or ("",)) for result in results]


def _with_media_as_user(results: Sequence[Message]) -> list[Message]:
    turns = []
    media = []
    for result in results:
        words = [part if isinstance(part, str) else f"[{part.kind}, see below]" for part in result.parts]
        turns.append(Message("tool", tuple(words) or ("",)))
        media += [part for part in result.parts if not isinstance(part, str)]
    return [*turns, Message("user", tuple(media))]


def _as_user(results: Sequence[Message]) -> list[Message]:
    parts: list[str | MediaPart] = []
    for index, result in enumerate(results):
        for part in ("\n" if index else "", "<tool_response>\n", *result.parts, "\n</tool_response>"):
            if parts and isinstance(part, str) and isinstance(parts[-1], str):
                parts[-1] += part  # some templates trim each part
            else:
                parts.append(part)
    return [Message("user", tuple(parts))]


_PLACED: dict[Placement, Callable[[Sequence[Message]], list[Message]]] = {
    "tool": _in_tool_turns,
    "media as user": _with_media_as_user,
    "user": _as_user,
}
