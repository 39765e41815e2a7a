"""Generated clips and sounds, for trying video and audio without a download."""

from __future__ import annotations

import io
import random
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy
import PIL.Image
from PIL import ImageDraw

from omni.datamodules.generated.scenes import COLORS, Scenes
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example
from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.video import VideoFile
from omni.datamodules.rewards.answers import split_reasoning

if TYPE_CHECKING:
    import av

RATE = 16000
_FPS = 4
_FRAMES = 8
_SIDE = 128
_BANDS = {"1": (50, 900), "2": (3000, 7500)}  # in Hz


class Blinks(Scenes):
    """A ball that blinks from one colour to another. Any one frame leaves three answers open."""

    name = "builtin:blinks"
    question = "Which two colors appear? Answer with two words."
    rewards = (RewardSettings(f"{__name__}.both_colors", workers=0),)
    repeats = 1  # of each drawn frame

    def example(self, index: int) -> Example:
        drawn, answer = blinks(self._random(index))
        frames = [frame for frame in drawn for _ in range(self.repeats)]
        return Example([("user", self.question)], [VideoFile(self.where(index), lambda: mp4(frames))], answer)


class LongBlinks(Blinks):
    """The same in slow motion, for trying long videos: 256 frames in 64 seconds."""

    name = "builtin:long-blinks"
    repeats = 32


class Beeps(Scenes):
    """Rough beeps, low or high. Every sound lasts a second, so its length gives nothing away."""

    name = "builtin:beeps"
    question = "Low (1) or high (2)?"
    rewards = (RewardSettings("first_match", options={"with_thinking": True}),)  # as for `builtin:colors`

    def example(self, index: int) -> Example:
        samples, answer = beeps(self._random(index))
        return Example([("user", self.question)], [AudioFile(self.where(index), lambda: wav(samples))], answer)


def both_colors(response: str, answer: str) -> dict[str, float]:
    """The overlap of the colours named after any thinking with the answer's. Correct if they are the same."""
    named, shown = (set(re.findall("|".join(COLORS), split_reasoning(text)[1].lower())) for text in (response, answer))
    return {"reward": len(named & shown) / len(named | shown), "correct": named == shown}


def blinks(rng: random.Random) -> tuple[list[PIL.Image.Image], str]:
    """The frames of a ball that changes colour, and the two colours in words."""
    colors = rng.sample(list(COLORS), 2)
    change = rng.randint(2, _FRAMES - 2)  # the first frame with the second colour
    radius = rng.randint(46, 54)
    start, end = ([rng.randint(54, 74), rng.randint(54, 74)] for _ in range(2))
    frames = [PIL.Image.new("RGB", (_SIDE, _SIDE), (145, 145, 145)) for _ in range(_FRAMES)]
    for number, centre in enumerate(numpy.linspace(start, end, _FRAMES)):
        ImageDraw.Draw(frames[number]).circle(tuple(centre), radius, fill=COLORS[colors[number >= change]])
    return frames, " and ".join(colors)


def beeps(rng: random.Random) -> tuple[numpy.ndarray, str]:
    """A second of noise bursts in one band, and the band's number. The model's spectra would lose a steady tone."""
    answer = rng.choice(list(_BANDS))
    bursts = rng.randint(2, 4)
    phase = rng.random()
    loud, faint = numpy.random.default_rng(rng.getrandbits(32)).normal(size=(2, RATE))
    spectrum = numpy.fft.rfft(loud)  # of one second, so a bin is a hertz
    low, high = _BANDS[answer]
    spectrum[:low] = spectrum[high:] = 0
    band = numpy.fft.irfft(spectrum)
    swell = numpy.sin(2 * numpy.pi * (bursts * numpy.arange(RATE) / RATE + phase)).clip(0)
    return 0.15 * band / band.std() * swell + 0.002 * faint, answer


def mp4(frames: Sequence[PIL.Image.Image], sound: numpy.ndarray | None = None) -> bytes:
    import av

    data = io.BytesIO()
    with av.open(data, "w", format="mp4") as file:
        pictures = file.add_stream("h264", _FPS, options={"threads": "1"})  # the same bytes on any number of cores
        pictures.width, pictures.height = frames[0].size
        if sound is not None:
            _add_sound(file, file.add_stream("aac", RATE, layout="mono"), sound)
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            file.mux(pictures.encode(frame))
    return data.getvalue()


def wav(samples: numpy.ndarray) -> bytes:
    import av

    data = io.BytesIO()
    with av.open(data, "w", format="wav") as file:
        _add_sound(file, file.add_stream("pcm_s16le", RATE, layout="mono"), samples)
    return data.getvalue()


def _add_sound(file: av.container.OutputContainer, track: av.AudioStream, samples: numpy.ndarray) -> None:
    import av

    frame = av.AudioFrame.from_ndarray(samples[None].astype(numpy.float32), format="flt", layout="mono")
    frame.sample_rate = RATE
    frame.pts = 0
    file.mux([*track.encode(frame), *track.encode(None)])
