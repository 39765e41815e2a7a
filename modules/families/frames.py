"""Which frames of a video the model sees."""

from collections.abc import Iterator, Sequence

import numpy
import PIL.Image
import torch
from torch import Tensor

from omni.modules.types.prompts import Video


def frame_indices(total: int, wanted: int, patch: int = 1) -> list[int]:
    """Spread evenly from the first frame to the last, and filling whole temporal patches of `patch` frames."""
    count = max(patch, min(wanted, total) // patch * patch)
    return [round(step * (total - 1) / max(count - 1, 1)) for step in range(count)]


def pixels_of(image: PIL.Image.Image) -> Tensor:
    """[1, 3, height, width], in bytes."""
    return torch.from_numpy(numpy.array(image)).permute(2, 0, 1)[None]


def frame_pixels(video: Video, indices: Sequence[int]) -> Iterator[Tensor]:
    """All of the first one's size, and one at a time, to be shrunk before the next."""
    size = None
    for frame in video.frames(indices):
        size = size or frame.size
        yield pixels_of(frame if frame.size == size else frame.resize(size, PIL.Image.Resampling.BICUBIC))
