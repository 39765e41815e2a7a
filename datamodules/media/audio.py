"""Sounds, decoded in one place: one channel, at the rate that the model asks for."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import numpy

from omni.datamodules.media.containers import Container, Content
from omni.modules.types.prompts import Audio

if TYPE_CHECKING:
    import av


class AudioFile(Audio):
    """WAV, FLAC, MP3, OGG and the like, or the sound track of a video. Its samples are never kept here."""

    def __init__(self, name: str, content: Content | Container) -> None:
        self.name = name
        self._file = content if isinstance(content, Container) else Container("sound", name, content)

    def digest(self) -> str:
        return self._file.digest

    def samples(self, rate: int) -> numpy.ndarray:
        pieces = []
        count = 0
        with self._file.open() as opened:
            self._file.require(opened.streams.audio, "has no sound track", "Use it without sound, or remove the row.")
            self._file.check_stated_duration(opened, opened.streams.audio[0])
            for frame in _resampled(opened.decode(audio=0), rate):
                # The plain mean, as in vLLM. FFmpeg's own mix is louder, and drops some channels.
                pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
                count += frame.samples
                self._file.check_duration(count / rate)
        self._file.require(count, "holds no samples")
        samples = numpy.concatenate(pieces)
        self._file.require(numpy.isfinite(samples).all(), "has samples that are not numbers")
        return samples


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    import av

    # A stream may change its rate or its channels on the way, which one resampler cannot follow.
    for _, stretch in groupby(frames, key=lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler(format="flt", rate=rate)
        for frame in stretch:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
