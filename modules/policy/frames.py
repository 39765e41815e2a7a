"""Which frames of a video the model sees."""

from collections.abc import Iterator, Sequence

import PIL.Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from omni.modules.types import Video


def frame_indices(total: int, wanted: int, patch: int = 1) -> list[int]:
    """Spread evenly from the first frame to the last, and filling whole temporal patches of `patch` frames."""
    count = max(patch, min(wanted, total) // patch * patch)
    return [round(step * (total - 1) / max(count - 1, 1)) for step in range(count)]


def frame_pixels(video: Video, indices: Sequence[int]) -> Iterator[Tensor]:
    """[1, 3, height, width] each, all of the first one's size. One at a time, to be shrunk before the next."""
    size = None
    for frame in video.frames(indices):
        size = size or frame.size
        yield pil_to_tensor(frame if frame.size == size else frame.resize(size, PIL.Image.Resampling.BICUBIC))[None]
