"""Videos and sounds whose content tells what became of them."""

import io
from fractions import Fraction

import av
import numpy

from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.video import VideoFile
from omni.modules.types.prompts import Message
from tests.helpers import picture

# With AVX-512, x264 otherwise encodes the same small frames differently from call to call.
REPEATABLE = {"mbtree": "0"}


def painted(number, size=(48, 32)):
    """A frame whose stripes spell its number in bits, which survives lossy coding."""
    bits = numpy.array([number >> bit & 1 for bit in range(12)], numpy.uint8)
    return numpy.tile((255 * bits)[numpy.arange(size[0]) * 12 // size[0], None], (size[1], 1, 3))


def number_of(frame):
    stripes = numpy.asarray(frame, dtype=float).mean(axis=(0, 2)).reshape(12, -1).mean(axis=1)
    return sum(int(stripe > 127) << bit for bit, stripe in enumerate(stripes))


def movie(count, fps=30, form="mp4", codec="h264", options=None, times=None, turn=0, size=(48, 32), sound=None):
    """Frame i shows the number i. `times` are in units of 1 / fps."""
    data = io.BytesIO()
    with av.open(data, "w", format=form) as file:
        stream = file.add_stream(codec, fps, options=REPEATABLE | (options or {}))
        stream.width, stream.height = size
        if turn:
            stream.set_display_rotation(turn)
        if sound is not None:
            write_sound(file, "aac", sound[None], 16000)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(painted(number, size))
            frame.pts, frame.time_base = times[number] if times else number, 1 / Fraction(fps)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return data.getvalue()


def tone(seconds, pitch=440, rate=16000):
    """It swells, and has some noise, so that no two moments and no two bins are alike."""
    time = numpy.arange(round(seconds * rate)) / rate
    noise = numpy.random.default_rng(pitch).normal(0, 0.01, len(time))
    return (0.4 * numpy.sin(2 * numpy.pi * pitch * time) * (1 + numpy.sin(pitch / 40 * time)) / 2 + noise).astype("f4")


def recording(channels, rate=16000, form="wav", codec="pcm_f32le"):
    data = io.BytesIO()
    with av.open(data, "w", format=form) as file:
        write_sound(file, codec, numpy.stack(channels), rate)
    return data.getvalue()


def video(count=4, use_sound=False, **options):
    return VideoFile("clip", movie(count, sound=tone(0.5) if use_sound else None, **options), use_sound=use_sound)


def sound(seconds=0.5, pitch=440):
    return AudioFile("sound", recording([tone(seconds, pitch)]))


def everything():
    """One turn with every kind of media, and a silent video beside one with sound."""
    parts = (video(2), "and", picture(), sound(), video(3, use_sound=True, size=(36, 64)), picture(1), "Which?")
    return (Message("user", parts),)


def as_vllm_takes(clip, indices):
    frames = numpy.stack([numpy.asarray(frame) for frame in clip.frames(indices)])
    return frames, {"fps": clip.timing()[1], "frames_indices": indices}


def write_sound(file, codec, channels, rate):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    stream = file.add_stream(codec, rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
    frame.sample_rate, frame.pts = rate, 0
    file.mux([*stream.encode(frame), *stream.encode(None)])
