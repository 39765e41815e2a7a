"""Prompts as training encodes them, without the weights."""

from dataclasses import replace

import torch
from cachetools import LRUCache

from omni.modules.encoding.clips import Clip
from omni.modules.encoding.encoder import Encoder
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.loading import empty_model
from omni.modules.policy.policy import Policy
from omni.modules.types.prompts import Image, MediaPart
from omni.modules.types.rollouts import Media

_ENDLESS = 1 << 40


class MeasuringEncoder(Encoder):
    """For `omni check`: it reads all media and counts tokens as training does, but runs no tower and drops nothing."""

    def __init__(self, family: Family, context_length: int, max_new_tokens: int) -> None:
        super().__init__(Policy(family, empty_model(family)), context_length, max_new_tokens)
        # Both grow alike, so images shrink as they would in the real context.
        self.context_length += _ENDLESS
        self._answer_room += _ENDLESS
        self._by_size: LRUCache[tuple[tuple[int, int], int | None], Media] = LRUCache(1024)

    def is_far_too_long(self, text: str) -> bool:
        context_length = self.context_length - _ENDLESS
        require(
            not self.text.far_exceeds(text, context_length),
            f"it has {len(text):,} characters, far more than the context of {context_length} tokens holds, and would "
            "be dropped. Shorten it, or raise model.policy.context_length.",
        )
        return False

    def _process(self, part: MediaPart, limit: int | None) -> Media:
        if not isinstance(part, Image):
            return self._without_features(super()._process(part, limit))
        # An image's tokens follow from its size alone, and its pixels take longer than all else.
        if (key := (part.size(), limit)) not in self._by_size:
            self._by_size[key] = self._without_features(super()._process(part, limit))
        elif not part.is_intact():
            part.load()
        return self._by_size[key]

    def _without_features(self, media: Media | Clip) -> Media:
        if isinstance(media, Clip):
            for run in media.runs:  # any of them may be damaged
                self.clips.process_run(media.video, run)
            media = Media(media.text, {}, kind="video")
        count = int(self.family.is_media(torch.tensor(self.family.tokenize(media.text))).sum())
        return replace(self.family.without_pixels(media), features=torch.empty(count, 0), image=None)
