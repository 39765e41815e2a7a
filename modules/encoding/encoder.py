"""Messages to tokens and features. Each image, video and sound is decoded, processed and encoded once."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache

from omni.modules.errors import require
from omni.modules.families.loading import media_advice
from omni.modules.policy.policy import Policy
from omni.modules.types.prompts import Audio, MediaPart, Message, Video
from omni.modules.types.rollouts import Encoded, Media


class _Key(NamedTuple):
    placeholder: str  # tells a video from its own sound track
    digest: str
    limit: int | None = None  # on an image's tokens


class Encoder:
    def __init__(self, policy: Policy, context_length: int, max_new_tokens: int) -> None:
        self.policy, self.family, self.context_length = policy, policy.family, context_length
        # Images that can shrink do so until this much is left for the response.
        self._answer_room = min(max_new_tokens, context_length // 4)
        capacity = 0 if policy.trains_towers else policy.settings.feature_cache_mib << 20
        self.cache: LRUCache[_Key, Media] = LRUCache(capacity, getsizeof=_bytes_held)

    @torch.no_grad()
    def encode(self, messages: Sequence[Message], template_kwargs: Mapping[str, Any] | None = None) -> Encoded | None:
        """None if the prompt leaves no room for a response. Nothing is ever cut."""
        parts = list(_media_parts(messages))
        placeholders = [self._placeholder(part) for part in parts]
        self._check_text(messages, placeholders)
        text = self.family.render(messages, template_kwargs)
        pieces = _split(text, placeholders)
        keys = [_Key(placeholder, part.digest()) for placeholder, part in zip(placeholders, parts, strict=True)]
        # Videos and sounds have one size. Images share the room that they and the text leave.
        found = self._processed({key: part for key, part in zip(keys, parts, strict=True) if _is_timed(part)})
        keys = self._limited(keys, parts, _join(pieces, [found[key].text if key in found else "" for key in keys]))
        found |= self._processed({key: part for key, part in zip(keys, parts, strict=True) if key not in found})
        ids = torch.tensor(self.family.tokenize(_join(pieces, [found[key].text for key in keys])))
        if len(ids) >= self.context_length:
            return None
        found = {key: self._with_features(key, media) for key, media in found.items()}
        media = tuple(found[key] for key in keys)
        is_media = self.family.is_media(ids)
        features = sum(len(item.features) for item in media if item.features is not None)
        require(
            features == int(is_media.sum()),
            f"the processor wrote {int(is_media.sum())} media tokens but the towers gave {features} features. "
            "Check model.policy.processor_kwargs.",
        )
        return Encoded(ids, self.family.positions(self.policy.model, ids, media), is_media, media, text)

    def _placeholder(self, part: MediaPart) -> str:
        family = self.family
        kind = "a video" if isinstance(part, Video) else "a sound" if isinstance(part, Audio) else "an image"
        require(
            family.image_placeholder,
            f"it has {kind}, but {family.path} is a text-only model. Use a multimodal model or text-only data.",
        )
        placeholder = family.placeholder(part)
        require(
            placeholder,
            f"it has {kind} ({part.name}), which {family.path} cannot be given here. Remove it, or change the model: "
            f"{media_advice()}.",
        )
        return str(placeholder)

    def _check_text(self, messages: Sequence[Message], placeholders: Sequence[str]) -> None:
        texts = [part for message in messages for part in message.parts if isinstance(part, str)]
        for token in (*self.family.tokenizer.convert_ids_to_tokens(self.policy.banned_ids), *placeholders):
            require(
                not any(token in text for text in texts),
                f"its text contains {token}, which the model reserves for media. Remove it from the row.",
            )

    def _limited(self, keys: list[_Key], parts: Sequence[MediaPart], all_but_images: str) -> list[_Key]:
        sizes = {index: part.size() for index, part in enumerate(parts) if not isinstance(part, Video | Audio)}
        if not sizes:
            return keys
        budget = self.context_length - self._answer_room - len(self.family.tokenize(all_but_images))
        limits = dict(zip(sizes, self.family.image_limits(list(sizes.values()), budget), strict=True))
        return [key._replace(limit=limits.get(index)) for index, key in enumerate(keys)]

    def _processed(self, parts: Mapping[_Key, MediaPart]) -> dict[_Key, Media]:
        return {key: self.cache.get(key) or self._process(part, key.limit) for key, part in parts.items()}

    def _process(self, part: MediaPart, limit: int | None) -> Media:
        if isinstance(part, Video):
            return self.family.process_video(part)
        if isinstance(part, Audio):
            return self.family.process_audio(part)
        pixels = part.load()
        media = self.family.process_image(pixels, limit)
        return media if self.family.engine_takes_features else replace(media, image=pixels)

    def _with_features(self, key: _Key, media: Media) -> Media:
        if media.features is not None:
            return media
        media = replace(media, features=self.policy.run_tower(media).cpu())
        if not self.policy.trains_towers:
            media = self.family.without_pixels(media)
        if _bytes_held(media) <= self.cache.maxsize:
            self.cache[key] = media
        return media


def _media_parts(messages: Sequence[Message]) -> Iterator[MediaPart]:
    for part in (part for message in messages for part in message.parts if not isinstance(part, str)):
        yield part
        if isinstance(part, Video) and part.sound is not None:
            yield part.sound


def _is_timed(part: MediaPart) -> bool:
    return isinstance(part, Video | Audio)


def _split(text: str, placeholders: list[str]) -> list[str]:
    """The texts before, between and after the placeholders."""
    if not placeholders:
        return [text]
    pieces = re.split(f"({'|'.join(map(re.escape, set(placeholders)))})", text)
    require(
        pieces[1::2] == placeholders,
        f"the chat template wrote {len(pieces) // 2} placeholders for {len(placeholders)} images, videos and sounds, "
        "or changed their order. Put media in user turns only.",
    )
    return pieces[::2]


def _join(pieces: Sequence[str], between: Sequence[str]) -> str:
    return pieces[0] + "".join(text + after for text, after in zip(between, pieces[1:], strict=True))


def _bytes_held(media: Media) -> int:
    tensors = [*media.inputs.values(), *([] if media.features is None else [media.features])]
    pixels = 0 if media.image is None else 4 * media.image.width * media.image.height
    return len(media.text) + pixels + sum(tensor.nbytes for tensor in tensors)
