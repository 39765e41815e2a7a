"""What differs between model families. The base class serves text-only causal models."""

import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import PIL.Image
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.given_template import also_for_parts, also_for_texts, write_template
from omni.modules.families.layers import Layers
from omni.modules.families.remote_code import explained_imports
from omni.modules.families.special_tokens import SpecialTokens, tag_tokens
from omni.modules.families.turns import Turns
from omni.modules.settings.chat_template import OPTION as TEMPLATE_OPTION
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.saved_files import write_eos_token
from omni.modules.types import Arguments
from omni.modules.types.prompts import Audio, MediaKind, MediaPart, Message, ToolCall, Video
from omni.modules.types.rollouts import Encoded, Media

_ROW_ARGUMENTS = ("tools", "documents")  # the parameters of `apply_chat_template` that only fill the template


class Family:
    """One kind of model: how it is recognised and loaded, what it takes as input, and how vLLM serves it.

    `load_family` makes one for a checkpoint. It holds the config and the tokenizer but no weights, so it loads in a
    moment. docs/families.md says how to add one.
    """

    model_class: Any = AutoModelForCausalLM
    layers_class: ClassVar[type[Layers]] = Layers
    builtin_models: ClassVar[Mapping[str, Callable[[], Path]]] = {}  # by `model.name_or_path`: what makes the folder
    # The tests compare these model types with their own forward pass. A run compares any other as it starts.
    tested_model_types: ClassVar[tuple[str, ...]] = ("llama",)

    image_placeholder: str | None = None  # how the rendered prompt marks an image; None: the model takes none
    video_placeholder: str | None = None
    audio_placeholder: str | None = None
    part_separator = ""  # what stands between a turn's media and texts, where they are made into one text
    media_note = ""  # a clause that recommends this family to a user whose model takes no video or sound
    position_inputs: tuple[str, ...] = ()  # those of `Media.inputs` that `positions` reads

    engine_takes_features = True  # False: the engine needs raw images, and its own towers
    engine_reporter = ""  # the submodule of vLLM's model whose list of loaded weights tells that a refit was complete

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        self.path = path
        self.config = config
        self.settings = settings
        self.adapter: Any = None  # the `PeftFolder` that `load_family` was given in place of this model, if any
        self.added_stop_ids: list[int] = []  # see `use_stop_tokens`
        self.layers = self.layers_class(config.get_text_config())
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        require(
            limit is None or settings.context_length <= limit,
            f"model.policy.context_length is {settings.context_length}, but {path} knows only {limit} positions. "
            "Lower it.",
        )
        self.tokenizer = self.load_tokenizer()
        if settings.chat_template:
            self.use_template(settings.chat_template)

    # Loading

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        """Whether a checkpoint whose `config.json` has these fields belongs to this family."""
        return True

    @classmethod
    def load_config(cls, path: str, fields: Mapping[str, Any], settings: PolicySettings) -> Any:
        try:
            with explained_imports(path):
                return AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
        except ValueError as error:
            remedy = first_line(error)
            if "auto_map" in fields and not settings.trust_remote_code:
                remedy = "It brings its own code: read that, then set model.policy.trust_remote_code to true."
            label = fields.get("model_type")
            raise OmniError(f"transformers cannot load {path} (model type {label}). {remedy}") from error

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

    def decoder(self, model: Any) -> nn.Module:
        """The language model without its output head."""
        return model.get_decoder()

    def head(self, model: Any) -> nn.Linear:
        return model.get_output_embeddings()

    def trains_tower_weight(self, name: str) -> bool:
        """Whether a parameter outside the language model is trained."""
        return self.settings.train_audio if "audio" in name else self.settings.train_vision

    # Text

    def media_token_ids(self) -> list[int]:
        """Tokens that stand for media or enclose it. They are never sampled."""
        return []

    def is_media(self, ids: Tensor) -> Tensor:
        """Where in `ids` features take the place of token embeddings."""
        return torch.zeros_like(ids, dtype=torch.bool)

    def placeholder(self, part: MediaPart) -> str | None:
        return self._placeholders[part.kind]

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

    # Media

    def image_limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        """For each image, a token limit that brings them all within `budget`, or None to leave it as it is."""
        return [None] * len(sizes)

    def image_grid(self, size: tuple[int, int], limit: int | None) -> tuple[int, int] | None:
        """The rows and columns of tokens that an image gets under `limit`. None if its images cannot shrink."""
        return None

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        raise NotImplementedError("a text-only model has no image processor")

    def process_video(self, video: Video) -> Media:
        raise NotImplementedError("this family has no video processor")

    def process_audio(self, audio: Audio) -> Media:
        raise NotImplementedError("this family has no audio processor")

    def features(self, model: Any, media: Media) -> Tensor:
        """Run the tower for `media.kind`. Returns [media tokens, width]."""
        raise NotImplementedError("a text-only model has no tower")

    def without_pixels(self, media: Media) -> Media:
        """`media` with only those inputs that are still needed once a frozen tower has seen it."""
        return replace(media, inputs={name: media.inputs[name] for name in self.position_inputs})

    def positions(self, model: Any, ids: Tensor, media: Sequence[Media]) -> Tensor:
        """The position of each token, [axes, L]."""
        return torch.arange(len(ids))[None]

    def insert_features(self, embeddings: Tensor, is_media: Tensor, features: Tensor) -> Arguments:
        """The decoder's arguments for token embeddings [B, L, width] with features at the marked positions."""
        return {"inputs_embeds": embeddings.masked_scatter(is_media[..., None], features)}

    def own_inputs(self, prompt: Encoded, images: Sequence[PIL.Image.Image]) -> Mapping[str, Tensor]:
        """The arguments with which the model's own forward pass computes `prompt`, for the start-up comparison."""
        return {"input_ids": prompt.ids[None]}

    def processor_differences(self, folder: Path) -> Arguments:
        """The settings of the processor saved in `folder` that this one has otherwise, as `processor_kwargs`."""
        return {}

    def save_processor(self, folder: Path) -> None:
        """Write `processor_kwargs` into a copy of the checkpoint's files."""

    def save_settings(self, folder: Path) -> None:
        """Make a copy of the checkpoint's files see prompts as the run did: with its processor and chat template."""
        if self.settings.processor_kwargs:
            self.save_processor(folder)
        if self._given_template:
            write_template(self._given_template, folder)
        if self.added_stop_ids:
            write_eos_token(self.tokenizer.eos_token, folder)

    # vLLM

    def engine_model(self, scratch: Path, for_server: bool = False) -> tuple[str, Arguments]:
        """The folder from which vLLM builds an empty model, and the arguments that it needs for this family.

        `scratch` is an empty folder that lasts as long as the engine. A server's arguments must fit a command line.
        """
        return self.path, {"trust_remote_code": self.settings.trust_remote_code}

    def engine_media_arguments(self) -> Arguments:
        """vLLM's arguments for a model that takes media. With every limit at 0, it builds no towers."""
        return {"limit_mm_per_prompt": {"video": 0, "audio": 0, "image": 0}, "enable_prompt_embeds": True}

    def engine_input(self, prompt: Encoded) -> Arguments:
        """What vLLM generates from, for a prompt with media: its ids, and the features of the trainer's towers."""
        features = torch.cat([media.features for media in prompt.media if media.features is not None])
        embeddings = features.new_zeros(len(prompt), features.shape[1])
        embeddings[prompt.is_media] = features
        return {
            "prompt_token_ids": prompt.ids.tolist(),
            "prompt_embeds": embeddings,
            "prompt_is_token_ids": (~prompt.is_media).tolist(),
        }

    def engine_patches(self) -> int:
        """The patches of the largest image that a tower of the engine's own may get, for the memory plan."""
        return 0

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
