"""The text between two of the model's turns, as its own chat template writes it.

The template renders a made-up question, a made-up turn that holds a marker, and then the results. The bridge is what
follows the first end token after the marker. So it does not matter what the template makes of earlier turns.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from omni.modules.encoding.chat_text import ChatText
from omni.modules.encoding.tools import probes
from omni.modules.encoding.tools.dialect import FORMAT_REMEDY
from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.family import Family
from omni.modules.types.prompts import Message, ToolCall

_OTHER_TEMPLATE = "Another template can be given as model.policy.chat_template."


class Bridge(NamedTuple):
    """A bridge's text, from the token that closes the model's turn on."""

    closing_id: int
    text: str


class _Shape(NamedTuple):
    """All about a bridge but its words and pixels."""

    calls: int
    results: tuple[tuple[str, tuple[str, ...]], ...]  # the role of each, and the kinds of its media

    def example(self) -> tuple[list[ToolCall], list[Message]]:
        """Made-up calls and results of this shape."""
        results = [probes.result(role, index, kinds) for index, (role, kinds) in enumerate(self.results)]
        return [probes.CALL] * self.calls, results


@dataclass(frozen=True)
class _Plan:
    """How bridges of one shape are rendered. Made-up results have shown that this works."""

    options: Mapping[str, Any]  # without the tools' schemas, unless they change the bridge
    echoes_arguments: bool  # then the marker cannot take their place
    closing_id: int = -1


class Bridges:
    """Makes the text of bridges, and refuses a template whose bridges would be wrong."""

    def __init__(self, family: Family, text: ChatText) -> None:
        self._family = family
        self._text = text
        self._plans: LRUCache[tuple[str, _Shape], _Plan] = LRUCache(1024)
        self._openings: LRUCache[tuple[tuple[str, _Shape], tuple[Message, ...]], Sequence[Message]] = LRUCache(1024)

    def between(
        self,
        reply: Message,
        results: Sequence[Message],
        template_kwargs: Mapping[str, Any],
        prompt: Sequence[Message] = (),
    ) -> Bridge:
        """What stands between `reply` and the model's next turn, in an episode that began with `prompt`."""
        require(results, "nothing follows the assistant's turn, so it has nothing to answer. Add a turn or a result.")
        calls = reply.calls[: sum(result.role == "tool" for result in results)]
        shape = _Shape(len(calls), tuple((result.role, probes.kinds_in(result)) for result in results))
        key = (json.dumps(template_kwargs, default=repr, skipkeys=True), shape)
        if key not in self._plans:
            self._plans[key] = self._plan(shape, template_kwargs)
        plan = self._plans[key]
        words = tuple(map(without_media, prompt))
        if (key, words) not in self._openings:
            self._openings[key, words] = self._opening(plan, shape, words)
        typed = self._text.typed
        calls = tuple(typed.marked_echo(call, plan.echoes_arguments) for call in calls)
        marked = [typed.marked(result, is_result=True) for result in results]
        return self._bridge(plan, calls, marked, self._openings[key, words])

    def closing_id(self, reply: Message, template_kwargs: Mapping[str, Any], results: Sequence[Message] = ()) -> int:
        """The token with which the template closes such a turn once it is answered, by `results` or as is usual."""
        role = results[0].role if results else "tool" if reply.calls else "user"
        return self.between(reply, [probes.result(role, 0)], template_kwargs).closing_id

    def _opening(self, plan: _Plan, shape: _Shape, prompt: Sequence[Message]) -> Sequence[Message]:
        """What is rendered before the turn: the prompt only if its words change the bridge, as /no_think may."""
        marked = [self._text.typed.marked(message) for message in prompt]
        matters = marked and self._bridge(plan, *shape.example(), marked) != self._bridge(plan, *shape.example())
        return marked if matters else (probes.QUESTION,)

    def _plan(self, shape: _Shape, template_kwargs: Mapping[str, Any]) -> _Plan:
        name = self._family.template_name
        calls, results = shape.example()
        what = "a tool's result" if shape.calls else f"a {results[0].role} turn that follows the model's"
        plan = _Plan(self._text.typed.marked_value(template_kwargs), echoes_arguments=False)
        try:
            after = self._after_marker(plan, calls, results)
            if probes.MARKER in after:
                plan = replace(plan, echoes_arguments=True)
                after = self._after_marker(plan, calls, results)
        except OmniError as error:
            if not isinstance(error.__cause__, Exception):  # it is not the template that has raised it
                raise
            cause = first_line(error.__cause__)
            raise OmniError(f"{name} cannot render {what} ({cause}). {self._remedy(shape)}") from error
        lost = probes.lost(self._family, results, after)
        require(not lost, f"{name} loses or repeats the {lost} of {what}. {self._remedy(shape)}")
        plan = replace(plan, closing_id=self._closing_id(after.partition(str(results[0].parts[0]))[0], shape))
        bridge = self._bridge(plan, calls, results)
        require(
            bridge == self._bridge(plan, calls, results, _history(calls, results)),
            f"{name} writes {what} differently according to the turns before it, say by numbering them, so an episode "
            f"cannot be continued as it would. Remove chat_template_kwargs that ask for it, such as add_vision_id, or "
            f"change {self._family.template_place}.",
        )
        lean = replace(plan, options={**plan.options, "tools": None})
        try:
            return lean if self._bridge(lean, calls, results) == bridge else plan
        except OmniError:
            return plan

    def _closing_id(self, gap: str, shape: _Shape) -> int:
        """The token that closes the model's turn, in the `gap` between the marker and the first result."""
        family = self._family
        ids = self._text.tokenize(gap)
        stop = next((token for token in ids if token in family.stop_ids), None)
        if stop is not None:
            return stop
        # A template may end its last turn with the stop token, and earlier turns with another.
        controls = [token for token in ids if token in family.special_tokens.control]
        if controls and family.turn_end_id is not None and not (shape.calls and self._text.dialect.writes_calls):
            return controls[0]
        raise OmniError(
            f"{family.template_name} writes no stop token between the model's {'call' if shape.calls else 'turn'} and "
            f"what answers it, only {gap[-80:]!r}, so the model would write the answer itself. Add the token that "
            f"ends it to eos_token_id in the model's generation_config.json. {self._remedy(shape)}"
        )

    def _remedy(self, shape: _Shape) -> str:
        return FORMAT_REMEDY if shape.calls and self._text.dialect.writes_calls else _OTHER_TEMPLATE

    def _bridge(
        self,
        plan: _Plan,
        calls: Sequence[ToolCall],
        results: Sequence[Message],
        opening: Sequence[Message] = (probes.QUESTION,),
    ) -> Bridge:
        after = self._after_marker(plan, calls, results, opening)
        closing = self._family.tokenizer.decode([plan.closing_id])
        require(closing in after, f"{self._family.template_name} does not end the model's turn before this result.")
        return Bridge(plan.closing_id, after[after.index(closing) :])

    def _after_marker(
        self,
        plan: _Plan,
        calls: Sequence[ToolCall],
        results: Sequence[Message],
        opening: Sequence[Message] = (probes.QUESTION,),
    ) -> str:
        """Some templates drop the text of a turn that has calls, or move it. So the marker is the last argument."""
        if calls and not plan.echoes_arguments:
            *earlier, last = (ToolCall(call.name, {"text": "first"}) for call in calls)
            turn = Message("assistant", (), (*earlier, replace(last, arguments={"text": probes.MARKER})))
        else:
            turn = Message("assistant", (probes.MARKER,), tuple(calls))
        text = self._text.render_marked([*opening, turn, *results], plan.options)
        require(
            probes.MARKER in text,
            f"{self._family.template_name} leaves out the model's earlier turns, so an episode cannot be continued as "
            f"it would. {_OTHER_TEMPLATE}",
        )
        return text.partition(probes.MARKER)[2]


def without_media(message: Message) -> Message:
    return replace(message, parts=tuple(part for part in message.parts if isinstance(part, str)) or ("",))


def _history(calls: Sequence[ToolCall], results: Sequence[Message]) -> list[Message]:
    """A whole exchange with these calls and results, and then a new question."""
    reply = Message("assistant", () if calls else ("Let me see.",), tuple(calls))
    return [probes.QUESTION, reply, *results, Message("assistant", ("A pear.",)), probes.QUESTION]
