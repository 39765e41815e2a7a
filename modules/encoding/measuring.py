"""Prompts as training encodes them, without the weights."""

from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
from cachetools import LRUCache

from omni.modules.encoding.encoder import Encoder
from omni.modules.families.family import Family
from omni.modules.families.loading import empty_model
from omni.modules.policy.policy import Policy
from omni.modules.types.prompts import Audio, MediaPart, Video
from omni.modules.types.rollouts import Media

_ENDLESS = 1 << 40


@runtime_checkable
class _Checksummed(Protocol):
    def is_intact(self) -> bool: ...


class MeasuringEncoder(Encoder):
    """It reads all media and gives training's tokens, but features of width 0. It drops no prompt, however long."""

    def __init__(self, family: Family, context_length: int, max_new_tokens: int) -> None:
        super().__init__(Policy(family, empty_model(family)), context_length, max_new_tokens)
        # Both grow alike, so images shrink as they would in the real context.
        self.context_length += _ENDLESS
        self._answer_room += _ENDLESS
        self._by_size: LRUCache[tuple[tuple[int, int], int | None], Media] = LRUCache(1024)

    def _process(self, part: MediaPart, limit: int | None) -> Media:
        if isinstance(part, Video | Audio):
            return self._hollow(super()._process(part, limit))
        # An image's tokens follow from its size alone, and its pixels take longer than all else.
        if (key := (part.size(), limit)) not in self._by_size:
            self._by_size[key] = self._hollow(self.family.process_image(part.load(), limit))
        elif not (isinstance(part, _Checksummed) and part.is_intact()):
            part.load()
        return self._by_size[key]

    def _hollow(self, media: Media) -> Media:
        count = int(self.family.is_media(torch.tensor(self.family.tokenize(media.text))).sum())
        return replace(self.family.without_pixels(media), features=torch.empty(count, 0))
