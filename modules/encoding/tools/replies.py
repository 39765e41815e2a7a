"""One turn of the model's, from its tokens to a message with calls, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from omni.modules.encoding.chat_text import ChatText
from omni.modules.encoding.tools import probes
from omni.modules.encoding.tools.bridges import Bridges
from omni.modules.encoding.tools.call_format import CallFormat, refused_as_draft
from omni.modules.encoding.tools.dialect import FORMAT_REMEDY
from omni.modules.encoding.tools.own_calls import OwnFormat
from omni.modules.encoding.tools.schemas import tools_in
from omni.modules.errors import OmniError, require
from omni.modules.families.family import Family
from omni.modules.families.text import tags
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
        has_stop_token = bool(ids) and ids[-1] in family.stop_ids
        if isinstance(parser, CallFormat):
            return parser.read(text, tools, has_stop_token)
        if not has_stop_token:  # its patterns count on the end token
            ids = [*ids, self._bridges.closing_id(Message("assistant", (), (probes.CALL,)), template_kwargs)]
        reply = parser.read(ids, context_text, template_kwargs["tools"], text)
        if not has_stop_token and tags.ends_in_thinking(text):
            return replace(reply, calls=tuple(map(refused_as_draft, reply.calls)))
        return reply

    def write(
        self,
        prompt: Sequence[Message],
        turn: Message,
        template_kwargs: Mapping[str, Any],
        results: Sequence[Message] = (),
    ) -> list[int]:
        """The tokens that the model would sample for `turn` after `prompt`, if `results` are to follow it.

        Where the prompt opens the thinking, they close it once. Where it closes it, they hold none.
        """
        family = self._family
        require(not any(media_parts([turn])), "an assistant turn holds media. Put media in user and tool turns only.")
        has_text = any(str(part).strip() for part in turn.parts)
        require(
            not (turn.calls and has_text) or self._text.dialect.keeps_text_beside_calls,
            f"it has a turn with text and calls, of which {family.template_name} drops the text. {FORMAT_REMEDY}",
        )
        asked = self._text.render(prompt, template_kwargs)
        rendered = partial(self._rendered, prompt, asked, template_kwargs, results)
        pair = tags.thinking_pair_at_end(asked)
        said = "".join(map(str, turn.parts))
        if pair is None:
            ids = rendered(turn)
            if not self.lacks_reasoning(ids, turn):
                return ids
            require(not asked.rstrip().endswith(tags.THOUGHT_CHANNEL_TOKENS[1]), self._closed_thinking)
            return self._led_by(tags.thinking_at_start(said), ids)
        opening, closing = pair
        answer = said.split(closing, 1)[-1].lstrip() if closing in said else said
        thinking = said[: len(said) - len(answer)].lstrip().removeprefix(opening).lstrip()  # with its closing tag
        thought = thinking.partition(closing)[0].strip()
        plain = replace(turn, parts=(answer,))
        is_unclosed = answer.lstrip().startswith(opening)
        if asked.rstrip().endswith(closing):
            require(not thought and not is_unclosed, self._closed_thinking)
            return rendered(plain)
        ids = rendered(turn if thought else plain)
        before, found, _ = family.special_tokens.written_text(ids).partition(closing)
        if is_unclosed or (found and before.strip() == thought):
            return ids
        # The template drops the reasoning, writes it after empty thinking of its own, or closes no thinking at all.
        ids = rendered(plain)
        is_closed = family.special_tokens.written_text(ids).lstrip().startswith(closing)
        return self._led_by(thought if is_closed else thinking or closing, ids)

    def lacks_reasoning(self, ids: Sequence[int], turn: Message) -> bool:
        """Whether `ids`, which the template has made of `turn`, leave out the reasoning that it holds."""
        said = "".join(part for part in turn.parts if isinstance(part, str))
        return tags.drops_thinking(self._family.special_tokens.written_text(ids), said)

    def _led_by(self, thinking: str, ids: list[int]) -> list[int]:
        """The tokens of a turn, after those of the thinking that the template has left out."""
        (lead,) = self._text.typed.marked(Message("assistant", (thinking,))).parts
        return [*self._tokens_after(ids[-1], str(lead)), *ids]

    @property
    def _closed_thinking(self) -> str:
        return (
            f"an assistant turn holds reasoning, but {self._family.template_name} closes the thinking in the prompt, "
            "so the model could not write it. Set enable_thinking: true (or the template's own switch) in "
            "chat_template_kwargs, or remove the reasoning."
        )

    def _rendered(
        self,
        prompt: Sequence[Message],
        asked: str,
        template_kwargs: Mapping[str, Any],
        results: Sequence[Message],
        turn: Message,
    ) -> list[int]:
        """The tokens of `turn` as the template writes it, from where they differ from `asked`, the prompt's text."""
        family = self._family
        answered = self._text.render([*prompt, turn], template_kwargs)
        asked_ids = self._text.tokenize(asked)
        ids = self._text.tokenize(answered)
        start = self._text.reply_start(asked_ids, ids)
        closing = self._bridges.closing_id(turn, template_kwargs, results)
        if start < len(asked_ids) and answered.startswith(asked):  # one token spans the prompt's end
            ids = self._tokens_after(closing, answered[len(asked) :])
            start = 0
        stop = next((index for index in range(start, len(ids)) if ids[index] in family.stop_ids), len(ids))
        # A template may end its last turn with another token than one that is answered, or with none.
        goes_on = (turn.calls or results) and closing in family.stop_ids
        return [*ids[start:stop], closing if goes_on or stop == len(ids) else ids[stop]]

    def _tokens_after(self, token: int, text: str) -> list[int]:
        """Those of a text that follows a special token. On its own, it might gain a space at its start."""
        ids = self._text.tokenize(self._family.tokenizer.decode([token]) + text)
        return ids[ids.index(token) + 1 :]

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
