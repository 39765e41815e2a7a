"""One turn of the model's, from its tokens to a message with calls, and back."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from omni.modules.encoding.chat_text import ChatText
from omni.modules.encoding.tools import probes
from omni.modules.encoding.tools.bridges import Bridges
from omni.modules.encoding.tools.call_format import CallFormat
from omni.modules.encoding.tools.dialect import FORMAT_REMEDY
from omni.modules.encoding.tools.own_calls import OwnFormat
from omni.modules.encoding.tools.schemas import tools_in
from omni.modules.errors import OmniError, require
from omni.modules.families import tags
from omni.modules.families.family import Family
from omni.modules.types.prompts import Message, media_parts


class Replies:
    """Reads the turns that the model sampled, and writes those that it is to learn."""

    def __init__(self, family: Family, text: ChatText, bridges: Bridges) -> None:
        self._family = family
        self._text = text
        self._bridges = bridges

    def read(self, ids: Sequence[int], context_text: str, template_kwargs: Mapping[str, Any]) -> Message:
        """Where no tools are listed, nothing is a call."""
        family = self._family
        text = family.response_text([token for token in ids if token not in family.stop_ids], context_text)
        if tag := tags.opened_tag(context_text, text):  # with its line break, so that the turn renders as it was
            text = text.replace(tag, tag + context_text[len(context_text.rstrip()) :], 1)
        tools = tools_in(template_kwargs)
        if not tools:
            return Message("assistant", (text,) if text else ())
        parser = self.parser()
        if isinstance(parser, CallFormat):
            return parser.read(text, tools)
        if not ids or ids[-1] not in family.stop_ids:  # its patterns count on the end token
            ids = [*ids, self._bridges.closing_id(Message("assistant", (), (probes.CALL,)), template_kwargs)]
        return parser.read(ids, context_text, template_kwargs["tools"], text)

    def write(
        self,
        prompt: Sequence[Message],
        turn: Message,
        template_kwargs: Mapping[str, Any],
        results: Sequence[Message] = (),
    ) -> list[int]:
        """The tokens that the model would sample for `turn` after `prompt`, if `results` are to follow it."""
        family = self._family
        require(not any(media_parts([turn])), "an assistant turn holds media. Put media in user and tool turns only.")
        has_text = any(str(part).strip() for part in turn.parts)
        require(
            not (turn.calls and has_text) or self._text.dialect.keeps_text_beside_calls,
            f"it has a turn with text and calls, of which {family.template_name} drops the text. {FORMAT_REMEDY}",
        )
        asked = self._text.render(prompt, template_kwargs)
        answered = self._text.render([*prompt, turn], template_kwargs)
        asked_ids = self._text.tokenize(asked)
        ids = self._text.tokenize(answered)
        start = self._text.reply_start(asked_ids, ids)
        closing = self._bridges.closing_id(turn, template_kwargs, results)
        if start < len(asked_ids) and answered.startswith(asked):  # one token spans the prompt's end
            ids = self._text.tokenize(family.tokenizer.decode([closing]) + answered[len(asked) :])
            start = ids.index(closing) + 1
        stop = next((index for index in range(start, len(ids)) if ids[index] in family.stop_ids), len(ids))
        # A template may end its last turn with another token than one that is answered, or with none.
        goes_on = (turn.calls or results) and closing in family.stop_ids
        return [*ids[start:stop], closing if goes_on or stop == len(ids) else ids[stop]]

    def parser(self) -> CallFormat | OwnFormat:
        """What reads the model's calls. An `OmniError` says why nothing can."""
        parser = self._text.dialect.format or self._own_format
        if isinstance(parser, str):
            raise OmniError(f"{self._family.template_name} {parser}. {FORMAT_REMEDY}")
        return parser

    @cached_property
    def _own_format(self) -> OwnFormat | str:
        """The tokenizer's parser if it reads back what the template writes, or else why there is none."""
        if not self._text.dialect.writes_calls:
            return "lists tools, but does not show how a call is written"
        lack = "writes calls in a format of its own"
        if not getattr(self._family.tokenizer, "response_template", None):
            return f"{lack}, and the tokenizer has no response_template that reads it"
        prompt = [probes.QUESTION]
        call = self.write(prompt, Message("assistant", (), (probes.CALL,)), probes.OPTIONS)
        answer = self.write(prompt, Message("assistant", (probes.MARKER,)), probes.OPTIONS)
        parser = OwnFormat(self._family, call, answer)
        reply = Message("assistant", (), (probes.CALL,))
        bridge = self._bridges.between(reply, [probes.result("tool", 0)], probes.OPTIONS)
        for context in (self._text.render(prompt, probes.OPTIONS), bridge.text):
            calls = [parser.read(ids, context, probes.OPTIONS["tools"], "").calls for ids in (call, answer)]
            if calls != [(probes.CALL,), ()]:
                return f"{lack}, which the tokenizer's response_template does not read back as they were written"
        return parser
