"""Image files, decoded in one place: upright, in RGB, and on white."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
import PIL.Image
from PIL import ExifTags, ImageOps

from omni.datamodules.media.containers import Content
from omni.modules.errors import OmniError
from omni.modules.types.prompts import Image

MAX_IMAGE_BYTES = 256 << 20
MAX_IMAGE_PIXELS = 160_000_000  # a little below where Pillow refuses

_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_WHITES = (1, 255, 1023, 4095, 16383, 65535)  # of floats, and of 8, 10, 12, 14 and 16 bits


class ImageFile(Image):
    """An encoded image. It is read on first use, and its pixels are never kept here."""

    def __init__(self, name: str, read: Content) -> None:
        self.name = name
        self._read = read

    def __getstate__(self) -> dict[str, Any]:
        """A file travels as its path, and anything else as its bytes."""
        state = {name: value for name, value in super().__getstate__().items() if name != "_data"}
        with self._errors():
            return state if isinstance(self._read, Path) else state | {"_read": self._data}

    def digest(self) -> str:
        return self._digest

    def size(self) -> tuple[int, int]:
        with self._opened() as image:
            # The base class reads the header alone; PNG's own method would decode the whole image.
            is_turned = PIL.Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            return (image.height, image.width) if is_turned else image.size

    def load(self) -> PIL.Image.Image:
        with self._opened() as image:
            return upright_rgb(image)

    def is_intact(self) -> bool:
        """True if checksums show that the file is as it was written. Of the usual formats, only PNG has them."""
        with self._opened() as image, suppress(OSError, SyntaxError, IndexError):
            image.verify()
            return image.format == "PNG"
        return False

    @cached_property
    def _data(self) -> bytes:
        if isinstance(self._read, Path):
            return self._read.read_bytes()
        return self._read() if callable(self._read) else self._read

    @cached_property
    def _digest(self) -> str:
        with self._errors():
            return hashlib.blake2b(self._data, digest_size=16).hexdigest()

    @contextmanager
    def _opened(self) -> Iterator[PIL.Image.Image]:
        with self._errors(), PIL.Image.open(io.BytesIO(self._data)) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield image

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except PIL.Image.DecompressionBombError as error:
            raise OmniError(f"the image {self.name} has over {MAX_IMAGE_PIXELS:,} pixels. Scale it down.") from error
        except (OSError, SyntaxError, ValueError) as error:
            cause = "not an image" if isinstance(error, PIL.UnidentifiedImageError) else error
            raise OmniError(f"cannot read the image {self.name} ({cause}). Replace it or remove the row.") from error


def upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """A copy as the model is to see it."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # more than 8 bits, which `convert` would clip instead of scaling
        image = PIL.Image.fromarray(_to_eight_bits(numpy.asarray(image)))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _to_eight_bits(values: numpy.ndarray) -> numpy.ndarray:
    """A file does not say which value is white: a 12-bit scan is stored in 16 bits, and floats have no range at all.

    So white is the end of the usual range that the values fit, and reach a quarter of. Other values are stretched.
    """
    finite = values[numpy.isfinite(values)]
    low = float(finite.min()) if finite.size else 0.0
    high = float(finite.max()) if finite.size else 0.0
    white = next((white for white in _WHITES if white / 4 <= high <= white), None)
    if white is not None and low >= 0:
        scaled = values * numpy.float32(255 if white == 1 else 256 / (white + 1))
    elif low < high:
        scaled = numpy.rint((values - numpy.float64(low)) * (255 / (high - low)))
    else:
        scaled = (values > 0) * 255
    return numpy.nan_to_num(scaled, nan=0).clip(0, 255).astype(numpy.uint8)
