"""Parts of a row's media: a region of an image, and a stretch of a video or a sound.

A view only names its part, so it is cheap to make, to hash and to pickle. The original is decoded when it is needed.
"""

import hashlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import PIL.Image
from cachetools import LRUCache, cached

from omni.modules.types.prompts import Audio, Image, Video

Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels

_KEPT_BYTES = 256 << 20  # of decoded originals. A larger one is kept alone.
_USUAL_RATE = 16000  # of audio towers, so that measuring a sound also decodes it for them
_THINNEST = 32  # pixels. Some processors refuse less than one merged patch,
_MAX_ASPECT = 20  # and others shrink a long strip to nothing.
_PADDING = (128, 128, 128)


class Crop(Image):
    """A region of the upright pixels. Its longer side is enlarged to `min_side`, and a thin strip is padded."""

    def __init__(self, whole: Image, box: Box, min_side: int) -> None:
        self.name = f"{whole.name}, pixels {list(box)}"
        self._whole = whole
        self._box = box
        sides = (box[2] - box[0], box[3] - box[1])
        scale = max(1, min_side / max(sides))
        self._scaled = (round(sides[0] * scale), round(sides[1] * scale))

    def digest(self) -> str:
        return _digest(self._whole.digest(), self._box, self._scaled)

    def size(self) -> tuple[int, int]:
        thinnest = max(_THINNEST, math.ceil(max(self._scaled) / _MAX_ASPECT))
        return max(self._scaled[0], thinnest), max(self._scaled[1], thinnest)

    def load(self) -> PIL.Image.Image:
        region = _decoded(self._whole).crop(self._box).resize(self._scaled, PIL.Image.Resampling.BICUBIC)
        if region.size == self.size():
            return region
        canvas = PIL.Image.new("RGB", self.size(), _PADDING)
        canvas.paste(region, ((canvas.width - region.width) // 2, (canvas.height - region.height) // 2))
        return canvas


class AudioStretch(Audio):
    """The samples between two times, in seconds. Past the sound's end, as a video may outlast its track, is silence."""

    def __init__(self, whole: Audio, start: float, end: float) -> None:
        self.name = f"{whole.name}, {start:g} to {end:g} s"
        self._whole = whole
        self._start = float(start)
        self._end = float(end)

    def digest(self) -> str:
        return _digest(self._whole.digest(), self._start, self._end)

    def samples(self, rate: int) -> numpy.ndarray:
        first = round(self._start * rate)
        count = max(round(self._end * rate) - first, 1)
        found = _decoded(self._whole, rate)[first : first + count]
        return numpy.pad(found, (0, count - len(found)))


class VideoStretch(Video):
    """Some consecutive frames, which keep the times that they have in the whole video."""

    whole: Video

    def __init__(self, whole: Video, frames: range, sound: Audio | None = None) -> None:
        self.name = f"{whole.name}, frames {frames.start + 1} to {frames.stop}"
        self.whole = whole
        self.sound = sound
        self._frames = frames

    def digest(self) -> str:
        return _digest(self.whole.digest(), self._frames)

    def timing(self) -> tuple[int, float]:
        return len(self._frames), self.whole.timing()[1]

    def times(self) -> Sequence[float]:
        return self.whole.times()[self._frames.start : self._frames.stop]

    def frames(self, indices: Sequence[int]) -> Iterator[PIL.Image.Image]:
        return self.whole.frames([self._frames[index] for index in indices])


@cached(LRUCache(1024), key=lambda sound: sound.digest(), condition=threading.Condition())
def seconds_of(sound: Audio) -> float:
    """How long it lasts, by its samples: a header may be wrong."""
    return len(_decoded(sound, _USUAL_RATE)) / _USUAL_RATE


def _bytes_held(content: Any) -> int:
    size = 4 * content.width * content.height if isinstance(content, PIL.Image.Image) else content.nbytes
    return min(size, _KEPT_BYTES)


@cached(
    LRUCache(_KEPT_BYTES, getsizeof=_bytes_held),
    key=lambda whole, rate=0: (whole.digest(), rate),
    condition=threading.Condition(),  # threads that want the same original wait for the first
)
def _decoded(whole: Image | Audio, rate: int = 0) -> Any:
    """An image's pixels or a sound's samples, kept since all rollouts of a group look into the same one."""
    return whole.load() if isinstance(whole, Image) else whole.samples(rate)


def _digest(*facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()
