"""Copies of pixels and samples that a program holds. They are packed without loss, so equal ones have equal digests."""

import io
import struct
from typing import Any

import numpy
import PIL.Image

from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.images import ImageFile, upright_rgb
from omni.modules.errors import require

_CHANNELS = (1, 3, 4)
_IEEE_FLOAT = 3  # WAV's number for the format


def image_snapshot(name: str, pixels: PIL.Image.Image | numpy.ndarray) -> ImageFile:
    """An array is [height, width], or has 1, 3 or 4 channels last or first."""
    image = pixels if isinstance(pixels, PIL.Image.Image) else _image_of(name, pixels)
    require(image.width and image.height, f"the image {name} is empty: it has {image.width} x {image.height} pixels.")
    copy = upright_rgb(image)
    copy.info = {}
    data = io.BytesIO()
    copy.save(data, "PNG", compress_level=1)
    return ImageFile(name, data.getvalue())


def audio_snapshot(name: str, samples: numpy.ndarray, rate: Any) -> AudioFile:
    """The samples are floats from -1 to 1, or integers as in a WAV file. The shorter of two axes holds the channels."""
    require(
        isinstance(rate, int | float | numpy.number) and 1 <= float(rate) < 1e6 and float(rate).is_integer(),
        f"the sound {name} needs a `sampling_rate` in whole samples a second, not {rate!r}.",
    )
    require(
        samples.size and samples.ndim in (1, 2) and samples.dtype.kind in "fiu" and numpy.isfinite(samples).all(),
        f"the sound {name} must be finite numbers on one or two axes, not {_described(samples)}.",
    )
    if samples.dtype.kind != "f":
        limits = numpy.iinfo(numpy.int16 if samples.dtype == numpy.int64 else samples.dtype)  # as a list of ints is
        half = (limits.max - limits.min + 1) / 2
        require(
            limits.min <= samples.min() and samples.max() <= limits.max,
            f"the sound {name} has integers of over 16 bits. Give them as int32, or as floats from -1 to 1.",
        )
        samples = (samples - (limits.min + half)) / half
    if samples.ndim == 2:
        samples = samples.mean(axis=int(numpy.argmin(samples.shape)))
    data = samples.astype("<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, _IEEE_FLOAT, 1, int(rate), 4 * int(rate), 4, 32)
    body = b"WAVE" + form + b"data" + struct.pack("<I", len(data)) + data
    return AudioFile(name, b"RIFF" + struct.pack("<I", len(body)) + body)


def sides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The height and width of an image of this shape. Empty if no image has it."""
    if len(shape) == 3:
        return shape[:2] if shape[2] in _CHANNELS else shape[1:] if shape[0] in _CHANNELS else ()
    return shape if len(shape) == 2 else ()


def _image_of(name: str, values: numpy.ndarray) -> PIL.Image.Image:
    require(
        sides_of(values.shape) and values.size and values.dtype.kind in "bfiu",
        f"the image {name} must be numbers in [height, width] or [height, width, 3], not {_described(values)}.",
    )
    if values.ndim == 3 and values.shape[2] not in _CHANNELS:
        values = values.transpose(1, 2, 0)
    if values.dtype != numpy.uint8:
        require(
            values.min() >= 0 and values.max() <= 255,
            f"the image {name} has values from {values.min()} to {values.max()}. Scale them to 0-255, or to 0-1.",
        )
        is_fraction = values.dtype.kind in "bf" and values.max() < 2  # resizing may overshoot 1 a little
        values = numpy.rint(values.clip(0, 1) * 255.0 if is_fraction else values).astype(numpy.uint8)
    return PIL.Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)


def _described(values: numpy.ndarray) -> str:
    return f"an array of {values.dtype} with the shape {values.shape}"
