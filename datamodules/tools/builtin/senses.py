"""Tools for a closer look at the row's own media. Their docstrings are what the model reads about them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeVar

from omni.datamodules.media.views import AudioStretch, Crop, VideoStretch, seconds_of
from omni.datamodules.tools.provider import ToolError
from omni.modules.errors import require
from omni.modules.types.prompts import Audio, Image, Prompt, Video, media_parts

Part = TypeVar("Part")

_SCALE = 1000
_SHORTEST_SOUND = 0.1  # seconds. An audio tower needs a few windows of its spectrum.
_DIGITS = 6  # to which times and pixel positions are rounded, so that 0.1 + 0.2 is 0.3


def zoom(prompt: Prompt, bbox_2d: list[float], image_index: int = 0, *, min_side: int = 64) -> Image:
    """Show a region of an image at full resolution.

    Args:
        bbox_2d: The region as [left, top, right, bottom], on a scale of 0 to 1000 from the top left corner.
        image_index: Which image, counted from 0.
    """
    require(min_side in range(1, 4097), f"data.tools: `min_side` of zoom must be 1 to 4096 pixels, not {min_side!r}.")
    image = _chosen(prompt.images, image_index, "image")
    if len(bbox_2d) != 4 or not all(map(_is_finite, bbox_2d)):
        raise ToolError("bbox_2d must be four numbers: [left, top, right, bottom].")
    if bbox_2d[0] >= bbox_2d[2] or bbox_2d[1] >= bbox_2d[3]:
        raise ToolError("The region is empty. In [left, top, right, bottom], right must exceed left, and bottom top.")
    clamped = [min(max(value, 0), _SCALE) for value in bbox_2d]
    if clamped[0] == clamped[2] or clamped[1] == clamped[3]:
        raise ToolError(f"The region lies outside the image, whose coordinates run from 0 to {_SCALE}.")
    width, height = image.size()
    left, right = _pixels(clamped[0], clamped[2], width)
    top, bottom = _pixels(clamped[1], clamped[3], height)
    return Crop(image, (left, top, right, bottom), min_side)


def watch(prompt: Prompt, start: float, end: float, video_index: int = 0) -> Video:
    """Show a stretch of a video in more detail.

    Args:
        start: Where the stretch begins, in seconds from the beginning of the video.
        end: Where it ends, in seconds.
        video_index: Which video, counted from 0.
    """
    videos = [part for part in media_parts(prompt.messages) if isinstance(part, Video)]
    video = _chosen(videos, video_index, "video")
    times = video.times()
    start, end = _stretch(start, end, video.seconds(), "video")
    first, stop = (bisect_left(times, time, key=lambda shown: round(shown, _DIGITS)) for time in (start, end))
    # If no frame begins within the stretch, the one before is still on the screen.
    frames = range(first, stop) if first < stop else range(max(first - 1, 0), max(first, 1))
    return VideoStretch(video, frames, video.sound and AudioStretch(video.sound, start, end))


def listen(prompt: Prompt, start: float, end: float, sound_index: int = 0) -> list[str | Audio]:
    """Play a stretch of a sound, or of a video's sound track.

    Args:
        start: Where the stretch begins, in seconds from the beginning of the sound.
        end: Where it ends, in seconds.
        sound_index: Which sound, counted from 0.
    """
    parts = list(media_parts(prompt.messages))
    heard = [part for part in parts if isinstance(part, Audio)]
    unheard = [track for part in parts if isinstance(part, Video) and not part.sound and (track := part.track())]
    sound = _chosen([*heard, *unheard], sound_index, "sound")
    seconds = seconds_of(sound)
    start, end = _stretch(start, end, seconds, "sound")
    if round(end - start, _DIGITS) < _SHORTEST_SOUND and end - start < round(seconds, _DIGITS):
        raise ToolError(f"Choose at least {_SHORTEST_SOUND} seconds of the sound, which lasts {_time(seconds)}.")
    return [f"The sound from {_time(start)} to {_time(end)} seconds:", AudioStretch(sound, start, end)]


def _chosen(parts: Sequence[Part], index: int, noun: str) -> Part:
    if not parts:
        raise ToolError(f"There is no {noun} in this conversation.")
    if index not in range(len(parts)):
        allowed = "0" if len(parts) == 1 else f"from 0 to {len(parts) - 1}"
        raise ToolError(f"There is no such {noun}. {noun}_index must be {allowed}.")
    return parts[int(index)]


def _pixels(low: float, high: float, side: int) -> tuple[int, int]:
    """The first pixel that a range touches, and the one after the last."""
    first = min(math.floor(round(low * side / _SCALE, _DIGITS)), side - 1)
    return first, max(math.ceil(round(high * side / _SCALE, _DIGITS)), first + 1)


def _stretch(start: float, end: float, seconds: float, noun: str) -> tuple[float, float]:
    """The part of a request that lies within the media."""
    if not (_is_finite(start) and _is_finite(end)):
        raise ToolError("start and end must be numbers of seconds.")
    if start >= end:
        raise ToolError("The stretch is empty: end must be later than start.")
    if start >= round(seconds, _DIGITS) or end <= 0:
        raise ToolError(f"The stretch lies outside the {noun}, which runs from 0 to {_time(seconds)} seconds.")
    return round(float(max(0, start)), _DIGITS), round(float(min(end, seconds)), _DIGITS)


def _is_finite(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _time(seconds: float) -> str:
    return f"{seconds:.3f}".rstrip("0").removesuffix(".")
