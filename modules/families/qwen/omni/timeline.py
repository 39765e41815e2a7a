"""Where Qwen-Omni's tokens lie in time: which frames are shown, and the positions of frames, sounds and text.

transformers' `get_rope_index` gives the same positions. But it takes either all clips of a prompt with sound, or none.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omni.modules.families.frames import frame_indices
from omni.modules.types.prompts import Video

_ROUNDING = 1e-9  # more than float64 loses in the arithmetic of a frame rate


class Frames(NamedTuple):
    """The frames that the model is shown."""

    indices: list[int]
    rate: float  # how many of them pass in a second


def even_frames(video: Video, wanted: int, patch: int) -> Frames:
    """Frames at even distances from the first to the last, which fill whole temporal patches."""
    total, fps = video.timing()
    indices = frame_indices(total, wanted, patch)
    return Frames(indices, fps * (len(indices) - 1) / (total - 1) if indices[-1] else fps)


def frames_at_whole_positions(video: Video, wanted: int, patch: int, per_second: float) -> Frames:
    """Like `even_frames`, but at the next lower rate at which a temporal patch lasts a whole number of positions.

    At any other rate, transformers gives Qwen3-Omni positions between the whole numbers, and vLLM cannot.
    """
    total, fps = video.timing()
    even = even_frames(video, wanted, patch)
    positions_per_patch = math.ceil(patch * per_second / even.rate - _ROUNDING)
    rate = patch * per_second / positions_per_patch
    to_the_last_frame = math.ceil((total - 1) * rate / fps - _ROUNDING) + 1
    count = min(len(even.indices), math.ceil(to_the_last_frame / patch) * patch)
    indices = [min(round(step * fps / rate), total - 1) for step in range(count)]
    # The processor puts frames before the sound of the same moment. Rounding must not make them later.
    return Frames(indices, rate * (1 + _ROUNDING))


def grid_positions(times: Tensor, rows: int, columns: int) -> Tensor:
    """[3, tokens]: the time, row and column of each token of an image or a clip, whose patches lie at `times`."""
    return torch.cartesian_prod(times, torch.arange(rows), torch.arange(columns)).T


def sound_positions(count: int) -> Tensor:
    """[3, tokens]: a sound has its time on every axis."""
    return torch.arange(count).expand(3, -1)


def interleaved(seen: Tensor, heard: Tensor, is_sound: Tensor) -> Tensor:
    """The rows of a clip's frames and those of its sound, in the order of their tokens."""
    places = is_sound.argsort(stable=True)
    return torch.cat([seen, heard])[places.argsort()]


def prompt_positions(is_media: Tensor, advances: Tensor, of_media: Sequence[Tensor]) -> Tensor:
    """[3, L]: the positions of a prompt. Text goes on from the last token before it, even if an earlier one lies later.

    Args:
        is_media: [L], which tokens are those of media.
        advances: [L], which tokens of text take a new position. The others share that of the token before.
        of_media: The positions within each image, clip and sound.
    """
    starts = [int(places[0]) for places in is_media.nonzero()[:, 0].split([own.shape[1] for own in of_media])]
    pieces = [torch.full((3, 1), -1)]
    done = 0

    def add(offsets: Tensor) -> None:
        if offsets.shape[-1]:
            pieces.append(pieces[-1][:, -1].max() + offsets.expand(3, -1))

    for start, own in zip(starts, of_media, strict=True):
        add(advances[done:start].cumsum(0))
        add(own + 1)
        done = start + own.shape[1]
    add(advances[done:].cumsum(0))
    return torch.cat(pieces, dim=1)[:, 1:]
