"""A prompt for each kind of media, and its twin: one of the same shape that shows something else."""

import io

import av
import numpy

from omni.datamodules.media.video import VideoFile
from omni.modules.types.prompts import Message
from tests.helpers import picture
from tests.recordings import REPEATABLE, sound, tone, write_sound

_FPS = 2  # so that a clip spans seconds, and positions that follow time differ from those that count frames


def turn(medium, twin=False):
    """Media stand between texts, and come in two sizes where a model can take several."""
    seed = 10 * twin
    parts = {
        "text": lambda: ("Of two towns, one lies by the sea." if twin else "A train leaves at seven each day..",),
        "image": lambda: ("First:", picture(seed), "Second:", picture(seed + 1, (64, 128))),
        "video": lambda: ("Clip:", clip(seed)),
        "sound": lambda: ("First:", sound(0.5, 440 + 90 * seed), "Second:", sound(1.2, 300 + 70 * seed)),
        "video with sound": lambda: ("Clip:", clip(seed, has_sound=True)),
    }
    return (Message("user", (*parts[medium](), "What is it?")),)


def clip(seed, has_sound=False, frames=6):
    data = io.BytesIO()
    with av.open(data, "w", format="mp4") as file:
        stream = file.add_stream("h264", _FPS, options=REPEATABLE)
        stream.width = 96
        stream.height = 64
        if has_sound:
            write_sound(file, "aac", tone(frames / _FPS, 440 + 90 * seed)[None], 16000)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(numpy.asarray(picture(seed + number).load()))
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return VideoFile(f"clip {seed}", data.getvalue(), use_sound=has_sound)
