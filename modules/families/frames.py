"""Which frames of a video the model sees."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
import PIL.Image
import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from omni.modules.types import Arguments
from omni.modules.types.prompts import Video


class VideoPlan(NamedTuple):
    """How the model will see a long video. A family makes it before the frames are decoded; the encoder follows it."""

    text: str  # what replaces the placeholder in the prompt
    indices: Sequence[int]  # of the frames, ascending
    size: tuple[int, int]  # width and height of the first of them


def frame_indices(total: int, wanted: int, patch: int = 1) -> list[int]:
    """Choose frames evenly from the first to the last, so many that they fill whole temporal patches."""
    count = max(patch, min(wanted, total) // patch * patch)
    return [round(step * (total - 1) / max(count - 1, 1)) for step in range(count)]


def frame_metadata(video: Video, indices: Sequence[int]) -> VideoMetadata:
    """What tells a processor when the chosen frames appear, and how many of them fall in a second."""
    total, fps = video.timing()
    if video.whole is None:
        return VideoMetadata(total, fps=fps, duration=total / fps, frames_indices=list(indices))
    # A stretch keeps the times of its whole video. Processors divide an index by `fps`, so at 1 an index is a time.
    times = video.times()
    in_seconds: Arguments = {"total_num_frames": total / fps, "frames_indices": [times[index] for index in indices]}
    return VideoMetadata(fps=1, duration=total / fps, **in_seconds)


def pixels_of(image: PIL.Image.Image) -> Tensor:
    """The image as bytes, [1, 3, height, width]."""
    return torch.from_numpy(numpy.array(image)).permute(2, 0, 1)[None]


def frame_pixels(video: Video, indices: Sequence[int], size: tuple[int, int] | None = None) -> Iterator[Tensor]:
    """Yield the frames at `size` or the first one's, one at a time so that each is shrunk before the next is read."""
    for frame in video.frames(indices):
        size = size or frame.size
        yield pixels_of(frame if frame.size == size else frame.resize(size, PIL.Image.Resampling.BICUBIC))
