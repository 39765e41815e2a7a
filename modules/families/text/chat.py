"""The part of a family that turns conversations into text, and responses back."""

import inspect
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.text.given_template import also_for_parts, also_for_texts
from omni.modules.families.text.special_tokens import SpecialTokens, tag_tokens
from omni.modules.families.text.turns import Turns
from omni.modules.settings.chat_template import OPTION as TEMPLATE_OPTION
from omni.modules.settings.policy import PolicySettings
from omni.modules.types import Arguments
from omni.modules.types.prompts import MediaKind, MediaPart, Message, ToolCall, Video, media_parts

_ROW_ARGUMENTS = ("tools", "documents")  # the parameters of `apply_chat_template` that only fill the template


class Chat:
    """A checkpoint's tokenizer and chat template. Every `Family` is one, and overrides what differs."""

    image_placeholder: str | None = None  # how the rendered prompt marks an image; None: the model takes none
    video_placeholder: str | None = None
    audio_placeholder: str | None = None
    part_separator = ""  # what stands between a turn's media and texts, where they are made into one text
    joins_sound = False  # True: a video's placeholder stands for its sound track too, and `process_video` takes both

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        self.path = path
        self.config = config
        self.settings = settings
        self.added_stop_ids: list[int] = []  # see `use_stop_tokens`
        self.tokenizer = self.load_tokenizer()
        if settings.chat_template:
            self.use_template(settings.chat_template)

    def load_tokenizer(self) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(
            self.path, config=self.config, trust_remote_code=self.settings.trust_remote_code
        )
        self.require_template(tokenizer.chat_template)
        return tokenizer

    def use_template(self, text: str) -> None:
        """Make `apply_template` render with `model.policy.chat_template`."""
        self.tokenizer.chat_template = text

    def use_stop_tokens(self, eos_token: str, ids: Sequence[int]) -> None:
        """Take an adapter's end-of-sequence token, and stop at its `ids` too. Call it before anything is rendered."""
        if eos_token != self.tokenizer.eos_token:
            earlier = self.tokenizer.eos_token_id
            self.tokenizer.eos_token = eos_token
            ids = [*ids, *as_ids(earlier), self.tokenizer.eos_token_id]
        self.added_stop_ids = list(ids)

    def media_token_ids(self) -> list[int]:
        """Tokens that stand for media or enclose it. They are never sampled."""
        return []

    def placeholder(self, part: MediaPart) -> str | None:
        return self._placeholders[part.kind]

    def media_of(self, messages: Sequence[Message]) -> list[MediaPart]:
        """The parts of a conversation that have a placeholder each, in order."""
        if self.joins_sound:
            return [part for message in messages for part in message.parts if not isinstance(part, str)]
        return list(media_parts(messages))

    def digest_of(self, part: MediaPart) -> str:
        """A hash of all that the part's placeholder stands for."""
        sound = part.sound if self.joins_sound and isinstance(part, Video) else None
        return part.digest() if sound is None else f"{part.digest()} with {sound.digest()}"

    def render(self, messages: Sequence[Message], template_kwargs: Mapping[str, Any] | None = None) -> str:
        """The text, with placeholders for the media. Unless the assistant has the last word, it asks for one."""
        turns = self._template_turns(messages)
        for name in template_kwargs or ():
            require(
                name not in self._reserved_arguments,
                f"its chat_template_kwargs has `{name}`, which is no variable that a row may set. Remove it.",
            )
        options = {**self.settings.chat_template_kwargs, **(template_kwargs or {})}
        if self._given_template != self.settings.chat_template:
            options["chat_template"] = self._given_template
        try:
            return self.apply_template(turns, add_generation_prompt=messages[-1].role != "assistant", **options)
        except Exception as error:  # a template is a program, and a row's values may be of any type
            message = f"the chat template refuses it ({first_line(error)}). Change its turns or remove the row."
            raise OmniError(message) from error

    def content(self, message: Message) -> Any:
        """A message in the form that the chat template takes."""
        return "".join(part for part in message.parts if isinstance(part, str))

    def media_text(self, kind: MediaKind) -> str:
        """What marks an image, a video or a sound in a turn, for a given template that takes nothing but texts."""
        return self._placeholders[kind] or ""

    def apply_template(self, turns: list[Arguments], **kwargs: Any) -> str:
        return self.tokenizer.apply_chat_template(turns, tokenize=False, **kwargs)

    def tokenize(self, text: str) -> list[int]:
        # The chat template has already written the special tokens.
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def response_text(self, ids: Sequence[int], prompt: str = "") -> str:
        """A response as graders read it: with its tags, one that `prompt` opened too, but without control tokens."""
        return self.special_tokens.response_text(ids, prompt)

    @property
    def template_name(self) -> str:
        """What a message calls the chat template."""
        return TEMPLATE_OPTION if self.settings.chat_template else f"the chat template of {self.path}"

    @property
    def template_place(self) -> str:
        """Where a message tells the user to mend it."""
        return "that template" if self.settings.chat_template else "its chat_template.jinja"

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        frame = set(self.tokenize(self.turns.frame))
        return SpecialTokens(self.tokenizer, frame, reserved=[*self.stop_ids, *self.media_token_ids()])

    @cached_property
    def turns(self) -> Turns:
        return Turns.of_template(self.render)

    @cached_property
    def turn_end_id(self) -> int | None:
        """The token with which the chat template ends the assistant's turn, if it has one."""
        return self.turns.end_id(self.tokenize, tag_tokens(self.tokenizer), self._declared_stop_ids)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a response: the checkpoint's end-of-sequence tokens, and the end of the turn."""
        return sorted({*self._declared_stop_ids, *as_ids(self.turn_end_id)})

    def generation_config(self) -> GenerationConfig:
        """The checkpoint's own settings for generating, which `config.json` holds if they have no file."""
        try:
            return GenerationConfig.from_pretrained(self.path)
        except OSError:
            return GenerationConfig.from_model_config(self.config)

    def check_reasoning_tags(self) -> None:
        """Refuse a tokenizer that loses a tag in decoding: rewards would silently grade right answers as wrong."""
        if "</think>" not in self.tokenizer.get_added_vocab() and "think>" not in str(self.tokenizer.chat_template):
            return
        for tag in ("<think>", "</think>"):
            text = self.response_text(self.tokenize(tag))
            require(
                tag in text,
                f"The tokenizer of {self.path} turns {tag} into {text!r}, so rewards could not tell the reasoning from "
                "the answer. In its tokenizer files, make the tag an added token that does not also end or pad a text.",
            )

    # For subclasses

    def known_token_ids(self, tokens: Sequence[str | None]) -> list[int]:
        """The ids of those of `tokens` that the tokenizer has as added tokens."""
        added = self.tokenizer.get_added_vocab()
        return sorted({added[token] for token in tokens if token in added})

    def require_template(self, own: object) -> None:
        """Refuse a model that has no chat template of its `own`, unless the user has given one."""
        require(
            own or self.settings.chat_template,
            f"{self.path} has no chat template. Use its instruction-tuned release, or set {TEMPLATE_OPTION} to that "
            "release's name, to a file or to a Jinja text.",
        )

    def _template_turns(self, messages: Sequence[Message]) -> list[Arguments]:
        """The messages in OpenAI's form. Each `tool` message answers the earliest call that is still open."""
        turns = []
        waiting: list[Arguments] = []
        for message in messages:
            turn = {"role": message.role, "content": self.content(message)}
            if message.role != "tool":
                waiting = [_template_call(call, index) for index, call in enumerate(message.calls)]
                turn |= {"tool_calls": list(waiting)} if waiting else {}
            elif waiting:
                call = waiting.pop(0)
                turn |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
            turns.append(turn)
        return turns

    @property
    def _placeholders(self) -> dict[MediaKind, str | None]:
        return {"image": self.image_placeholder, "video": self.video_placeholder, "audio": self.audio_placeholder}

    @cached_property
    def _given_template(self) -> str | None:
        """`model.policy.chat_template`, which may have been written for models whose turns have the other form.

        The template itself is then made to convert them, so that an export renders as the run does.
        """
        given = self.settings.chat_template
        if not given:
            return given
        reads_texts = self._template_reads(as_text=True)
        reads_parts = self._template_reads(as_text=False)
        if reads_texts and not reads_parts and self.image_placeholder:
            marks = {str(kind): self.media_text(kind) for kind, mark in self._placeholders.items() if mark}
            return also_for_parts(given, marks, self.part_separator)
        if reads_parts and not reads_texts and isinstance(self.content(Message("user", ("Why?",))), str):
            return also_for_texts(given)
        return given

    def _template_reads(self, as_text: bool) -> bool:
        """Whether it can read a turn that is a text, or one that is a list of parts, with an image if there can be."""
        words = "Which one?"
        parts = [*([{"type": "image"}] if self.image_placeholder else []), {"type": "text", "text": words}]
        turns = [{"role": "user", "content": words if as_text else parts}]
        try:
            text = self.apply_template(turns, **self.settings.chat_template_kwargs)
        except Exception:  # a template is a program, and may fail in any way
            return False
        has_image = as_text or (self.image_placeholder or "") in text
        return words in text and repr(words) not in text and has_image

    @cached_property
    def _declared_stop_ids(self) -> set[int]:
        own = (*as_ids(self.tokenizer.eos_token_id), *as_ids(self.generation_config().eos_token_id))
        return {*own, *self.added_stop_ids}

    @cached_property
    def _reserved_arguments(self) -> set[str]:
        """With these a row could run a template of its own, or change the tokens that frame its turns."""
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        return {*parameters, "messages", *self.tokenizer.special_tokens_map} - set(_ROW_ARGUMENTS)


def _template_call(call: ToolCall, index: int) -> Arguments:
    """Strict templates take an id of nine letters and digits. It depends on no other turn, so a bridge can know it."""
    call_id = f"c{zlib.crc32(f'{index} {call.name!a}'.encode()):08x}"
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": dict(call.arguments)}}


def as_ids(declared: int | Sequence[int] | None) -> list[int]:
    """A config gives a token as one id, as several, or not at all."""
    return [declared] if isinstance(declared, int) else list(declared or ())
