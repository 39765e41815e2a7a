"""What differs between model families. The base class serves text-only causal models."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from omni.modules.errors import require
from omni.modules.settings.policy import PolicySettings
from omni.modules.types import Arguments
from omni.modules.types.prompts import Audio, MediaPart, Message, Video
from omni.modules.types.rollouts import Media


class Family:
    """A checkpoint's config, tokenizer and ways. It holds no weights, so it loads in a moment."""

    model_class: Any = AutoModelForCausalLM
    image_placeholder: str | None = None  # how the rendered prompt marks an image; None: the model takes none
    video_placeholder: str | None = None
    audio_placeholder: str | None = None
    engine_takes_features = True  # False: the engine needs raw images, and its own towers

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        self.path, self.config, self.settings = path, config, settings
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        require(
            limit is None or settings.context_length <= limit,
            f"model.policy.context_length is {settings.context_length}, but {path} knows only {limit} positions. "
            "Lower it.",
        )
        self.tokenizer = self.load_tokenizer()

    def load_tokenizer(self) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(
            self.path, config=self.config, trust_remote_code=self.settings.trust_remote_code
        )
        require(
            tokenizer.chat_template, f"{self.path} has no chat template. Use the model's instruction-tuned release."
        )
        return tokenizer

    def decoder(self, model: Any) -> nn.Module:
        """The language model without its output head."""
        return model.get_decoder()

    def head(self, model: Any) -> nn.Linear:
        return model.get_output_embeddings()

    def trains_tower_weight(self, name: str) -> bool:
        """Whether a parameter outside the language model is trained."""
        is_audio = "audio" in name
        return self.settings.train_audio if is_audio else self.settings.train_vision

    def media_token_ids(self) -> list[int]:
        """Tokens that stand for media or enclose it. They are never sampled."""
        return []

    def is_media(self, ids: Tensor) -> Tensor:
        return torch.zeros_like(ids, dtype=torch.bool)

    def placeholder(self, part: MediaPart) -> str | None:
        if isinstance(part, Video):
            return self.video_placeholder
        return self.audio_placeholder if isinstance(part, Audio) else self.image_placeholder

    def render(self, messages: Sequence[Message], template_kwargs: Mapping[str, Any] | None = None) -> str:
        """The text, with placeholders for the media. Unless the assistant has the last word, it asks for one."""
        turns = [{"role": message.role, "content": self.content(message)} for message in messages]
        for name in template_kwargs or ():  # `chat_template` would let a row run a template of its own
            require(
                name not in inspect.signature(self.tokenizer.apply_chat_template).parameters,
                f"its chat_template_kwargs has `{name}`, which is no variable of the template. Remove it.",
            )
        options = {**self.settings.chat_template_kwargs, **(template_kwargs or {})}
        return self.apply_template(turns, add_generation_prompt=messages[-1].role != "assistant", **options)

    def content(self, message: Message) -> Any:
        return "".join(part for part in message.parts if isinstance(part, str))

    def apply_template(self, turns: list[Arguments], **kwargs: Any) -> str:
        return self.tokenizer.apply_chat_template(turns, tokenize=False, **kwargs)

    def tokenize(self, text: str) -> list[int]:
        # The chat template has already written the special tokens.
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def response_text(self, ids: Sequence[int]) -> str:
        """A response as graders read it: without special tokens, but for tags such as <think> and </think>."""
        return self.tokenizer.decode([token for token in ids if token not in self._control_ids])

    def check_reasoning_tags(self) -> None:
        """Rewards look for these tags. If decoding lost one, right answers would be graded as wrong in silence."""
        if "</think>" not in self.tokenizer.get_added_vocab() and "think>" not in str(self.tokenizer.chat_template):
            return
        for tag in ("<think>", "</think>"):
            text = self.response_text(self.tokenize(tag))
            require(
                tag in text,
                f"The tokenizer of {self.path} turns {tag} into {text!r}, so rewards could not tell the reasoning from "
                "the answer. In its tokenizer files, make the tag an added token that does not also end or pad a text.",
            )

    def image_limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        """For each image, a token limit that brings them all within `budget`, or None to leave it as it is."""
        return [None] * len(sizes)

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        raise NotImplementedError("a text-only model has no image processor")

    def process_video(self, video: Video) -> Media:
        raise NotImplementedError("this family has no video processor")

    def process_audio(self, audio: Audio) -> Media:
        raise NotImplementedError("this family has no audio processor")

    def features(self, model: Any, media: Media) -> Tensor:
        """[media tokens, width], from the tower that `media` is for."""
        return self.image_features(model, media.inputs)

    def image_features(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """[image tokens, width] for one processed image."""
        raise NotImplementedError("a text-only model has no vision tower")

    def positions(self, model: Any, ids: Tensor, media: Sequence[Media]) -> Tensor:
        return torch.arange(len(ids))[None]

    def insert_features(self, embeddings: Tensor, is_media: Tensor, features: Tensor) -> Arguments:
        """The decoder's arguments for token embeddings [B, L, width] with features at the marked positions."""
        return {"inputs_embeds": embeddings.masked_scatter(is_media[..., None], features)}

    def save_processor(self, folder: Path) -> None:
        """Write `processor_kwargs` into a copy of the checkpoint's files."""

    def known_token_ids(self, tokens: Sequence[str | None]) -> list[int]:
        added = self.tokenizer.get_added_vocab()
        return sorted({added[token] for token in tokens if token in added})

    @cached_property
    def _control_ids(self) -> set[int]:
        """The special tokens that are no part of a text. Some tokenizers also mark tags as special, which are."""
        tokenizer = self.tokenizer
        added = tokenizer.added_tokens_decoder
        names = {match[1] for token in added.values() if (match := re.fullmatch(r"</(\w+)>", token.content))}
        tags = self.known_token_ids([tag for name in names for tag in (f"<{name}>", f"</{name}>")])
        special = {index for index, token in added.items() if token.special} | set(tokenizer.all_special_ids)
        # <s> and </s>, or <img> and </img>, only look like tags.
        roles = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, *self.media_token_ids()}
        return special - (set(tags) - roles)
