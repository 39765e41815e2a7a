"""Messages to tokens and image features. Each image is decoded, processed and encoded once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from cachetools import LRUCache

from omni.modules.errors import require
from omni.modules.policy.policy import Policy
from omni.modules.types import Encoded, Image, Media, Message

_Key = tuple[str, int | None]  # content hash, token limit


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
        images = [part for message in messages for part in message.parts if not isinstance(part, str)]
        self._check_text(messages, images)
        text = self.family.render(messages, template_kwargs)
        keys = self._keys(text, images)
        distinct = dict(zip(keys, images, strict=True))
        found = {key: self.cache.get(key) or self._process(image, key[1]) for key, image in distinct.items()}
        ids = torch.tensor(self.family.tokenize(self._expand(text, [found[key] for key in keys])))
        if len(ids) >= self.context_length:
            return None
        found = {key: self._with_features(key, media) for key, media in found.items()}
        media = tuple(found[key] for key in keys)
        is_media = self.family.is_media(ids)
        features = sum(len(item.features) for item in media if item.features is not None)
        require(
            features == int(is_media.sum()),
            f"the processor wrote {int(is_media.sum())} image tokens but the tower gave {features} features. "
            "Check model.policy.processor_kwargs.",
        )
        return Encoded(ids, self.family.positions(self.policy.model, ids, media), is_media, media, text)

    def _check_text(self, messages: Sequence[Message], images: Sequence[Image]) -> None:
        require(
            self.family.image_placeholder or not images,
            f"it has an image, but {self.family.path} is a text-only model. Use a vision model or text-only data.",
        )
        texts = [part for message in messages for part in message.parts if isinstance(part, str)]
        for token in self.family.tokenizer.convert_ids_to_tokens(self.policy.banned_ids):
            require(
                not any(token in text for text in texts),
                f"its text contains {token}, which the model reserves for media. Remove it from the row.",
            )

    def _keys(self, text: str, images: Sequence[Image]) -> list[_Key]:
        if not images:
            return []
        text_tokens = len(self.family.tokenize(text)) - len(images)
        budget = self.context_length - self._answer_room - text_tokens
        limits = self.family.image_limits([image.size() for image in images], budget)
        return [(image.digest(), limit) for image, limit in zip(images, limits, strict=True)]

    def _process(self, image: Image, limit: int | None) -> Media:
        pixels = image.load()
        media = self.family.process_image(pixels, limit)
        return media if self.family.engine_takes_features else replace(media, image=pixels)

    def _expand(self, text: str, media: Sequence[Media]) -> str:
        if not media:
            return text
        first, *rest = text.split(self.family.image_placeholder)
        require(
            len(rest) == len(media),
            f"the chat template wrote {len(rest)} image placeholders for {len(media)} images. "
            "Put images in user turns only.",
        )
        return first + "".join(item.text + after for item, after in zip(media, rest, strict=True))

    def _with_features(self, key: _Key, media: Media) -> Media:
        if media.features is not None:
            return media
        media = replace(media, features=self.policy.run_tower(media).cpu())
        if not self.policy.trains_towers:
            media = replace(media, inputs={name: value for name, value in media.inputs.items() if "pixel" not in name})
        if _bytes_held(media) <= self.cache.maxsize:
            self.cache[key] = media
        return media


def _bytes_held(media: Media) -> int:
    tensors = [*media.inputs.values(), *([] if media.features is None else [media.features])]
    pixels = 0 if media.image is None else 4 * media.image.width * media.image.height
    return len(media.text) + pixels + sum(tensor.nbytes for tensor in tensors)
