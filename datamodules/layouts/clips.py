"""Generated clips and sounds, for trying video and audio without a download."""

import io
import random
from collections.abc import Sequence

import av
import numpy
import PIL.Image
from PIL import ImageDraw

from omni.datamodules.audio import AudioFile
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.layouts.base import Example
from omni.datamodules.layouts.scenes import COLORS, _Scenes
from omni.datamodules.video import VideoFile

RATE = 16000
_FPS, _FRAMES, _SIDE = 1, 4, 128


class Blinks(_Scenes):
    """A ball that shows in one to four of four frames. From any one frame, the best guess is right 7 times in 16."""

    name = "builtin:blinks"
    question = "In how many frames is there a ball? Answer with a number."
    rewards = (RewardSettings("first_match"),)

    def example(self, index: int) -> Example:
        frames, answer = blinks(self._random(index))
        return Example([("user", self.question)], [VideoFile(self.where(index), lambda: mp4(frames))], answer)


class Beeps(_Scenes):
    """One to three beeps of any pitch. Every sound lasts one second, so its length gives nothing away."""

    name = "builtin:beeps"
    question = "How many beeps?"
    rewards = (RewardSettings("first_match"),)

    def example(self, index: int) -> Example:
        samples, answer = beeps(self._random(index))
        return Example([("user", self.question)], [AudioFile(self.where(index), lambda: wav(samples))], answer)


BUILTIN = {clips.name: clips for clips in (Blinks, Beeps)}


def blinks(rng: random.Random) -> tuple[list[PIL.Image.Image], str]:
    """The frames, and in how many of them the ball shows."""
    frames = [PIL.Image.new("RGB", (_SIDE, _SIDE), (145, 145, 145)) for _ in range(_FRAMES)]
    count, color, radius = rng.randint(1, _FRAMES), rng.choice(list(COLORS.values())), rng.randint(38, 48)
    for frame in rng.sample(frames, count):
        ImageDraw.Draw(frame).circle((rng.randint(50, 78), rng.randint(50, 78)), radius, fill=color)
    return frames, str(count)


def beeps(rng: random.Random) -> tuple[numpy.ndarray, str]:
    """The samples, and the number of beeps."""
    count, pitch = rng.randint(1, 3), rng.uniform(300, 900)
    time = numpy.arange(RATE) / RATE
    tone = sum(numpy.sin(2 * numpy.pi * pitch * overtone * time) for overtone in range(1, 9)) / 10
    is_on = (time * 3 < count) & (time * 3 % 1 < 0.6)
    return tone * is_on + numpy.random.default_rng(rng.getrandbits(32)).normal(0, 0.003, RATE), str(count)


def mp4(frames: Sequence[PIL.Image.Image], sound: numpy.ndarray | None = None) -> bytes:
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
    data = io.BytesIO()
    with av.open(data, "w", format="wav") as file:
        _add_sound(file, file.add_stream("pcm_s16le", RATE, layout="mono"), samples)
    return data.getvalue()


def _add_sound(file: av.container.OutputContainer, track: av.AudioStream, samples: numpy.ndarray) -> None:
    frame = av.AudioFrame.from_ndarray(samples[None].astype(numpy.float32), format="flt", layout="mono")
    frame.sample_rate, frame.pts = RATE, 0
    file.mux([*track.encode(frame), *track.encode(None)])
