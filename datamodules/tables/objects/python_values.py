"""Turns a program's values into those that a data file would give, and back for the program's own functions."""

import io
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from enum import Enum
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy
import pandas
import PIL.Image
from datasets.features.image import image_to_bytes
from PIL import ExifTags, ImageOps

from omni.datamodules.tables.formats.typed_values import MAX_LIST_ITEMS, as_day, as_real
from omni.datamodules.tables.written import Fixed, Label, OwnPath, Real, Written
from omni.modules.errors import OmniError

MEDIA_KEYS = {"bytes", "path"}  # of an image, a video or a sound, as `datasets` stores it


class StoredImage(dict[str, Any]):
    """The `bytes` or the `path` of what the user's program knows as a PIL image."""

    mode: str | None = None  # in which the program expects it


class _ImageBytes(io.BytesIO):
    """What `as_given` opens an image from, so that one which comes back unread need not be encoded again."""

    stored: StoredImage


def as_stored(value: Any, encodes: bool = True) -> Any:
    """A copy of a value in the types of a file's rows. Objects of other classes are kept.

    Without `encodes`, an image that has no file stays a PIL image, for a row that is made anew at each use.
    """
    if isinstance(value, Enum):
        return as_stored(value.value, encodes)
    if value is None or isinstance(value, int | bytes | StoredImage):
        return value
    if isinstance(value, str):
        return str(value) if isinstance(value, numpy.str_) else value
    if isinstance(value, Mapping):
        return with_own_path({key: as_stored(item, encodes) for key, item in value.items()})
    if isinstance(value, list | tuple | Set):
        items = sorted(value, key=repr) if isinstance(value, Set) else value  # in one order on every rank
        return [as_stored(item, encodes) for item in items]
    if isinstance(value, PIL.Image.Image):
        return _stored_image(value, encodes)
    if isinstance(value, PathLike):
        return OwnPath(fspath(value))
    if isinstance(value, float | numpy.floating):
        return None if value != value else as_real(type(value) if isinstance(value, numpy.floating) else float, value)
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, datetime):
        return value if value.tzinfo else as_day(value)
    if isinstance(value, Decimal):
        return Fixed(value)
    if isinstance(value, bytearray):
        return bytes(value)
    return _stored_array(value, encodes) if hasattr(value, "__array__") and hasattr(value, "tolist") else value


def as_given(value: Any) -> Any:
    """A copy of a stored value for a function of the user's. Its PIL images are decoded only on use."""
    if isinstance(value, StoredImage):
        return _opened(value)
    if isinstance(value, dict):
        return {key: as_given(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_given, value))
    if isinstance(value, Label):
        return int(value)
    return float(value) if isinstance(value, Real | Written) else value


def with_own_path(value: dict[str, Any]) -> dict[str, Any]:
    """Lets media in the form of `datasets` lie in any folder, as they may for `datasets` itself."""
    if value.keys() == MEDIA_KEYS and value["bytes"] is None and isinstance(path := value["path"], str):
        value["path"] = path if "://" in path else OwnPath(path)
    return value


def _stored_array(array: Any, encodes: bool) -> Any:
    """An array or a single value of numpy or torch."""
    if isinstance(array, numpy.ndarray):
        if array.dtype == numpy.uint8 and array.ndim == 3 and array.shape[2] in (3, 4):
            return _stored_image(PIL.Image.fromarray(array), encodes)
        if array.dtype == object or (array.ndim and len(array) <= MAX_LIST_ITEMS):
            return [as_stored(item, encodes) for item in array]
        if array.ndim:
            return array.tolist()
    return as_stored(array.tolist(), encodes)


def _stored_image(image: PIL.Image.Image, encodes: bool) -> Any:
    """Its file or else a PNG, as in a `Dataset`, so that its row is held out or not however it is given."""
    is_unread = bool(getattr(image, "tile", None)) and not image.tell()  # so nothing can have changed it
    source = getattr(image, "fp", None)
    if is_unread and isinstance(source, _ImageBytes):
        return source.stored
    if is_unread and isinstance(source, io.BytesIO) and not source.closed:
        return StoredImage(bytes=source.getvalue(), path=None)
    name = getattr(image, "filename", "")
    if name and isinstance(name, str) and Path(name).is_file() and (is_unread or _equals_file(image, name)):
        return StoredImage(bytes=None, path=OwnPath(name))
    if not encodes:
        return image
    try:
        # A copy has no format. With one, a JPEG would be compressed a second time.
        return StoredImage(bytes=image_to_bytes(ImageOps.exif_transpose(image).copy()), path=None)
    except (OSError, ValueError, AssertionError, AttributeError) as error:  # the last two, if its file was closed
        raise OmniError(f"cannot read one of its PIL images ({error!r}). Replace it or remove the row.") from error


def _equals_file(image: PIL.Image.Image, name: str) -> bool:
    """False once it was drawn on or scaled in place, which keeps its `filename`."""
    with suppress(OSError, ValueError), PIL.Image.open(name) as original:
        return (original.mode, original.size, original.tobytes()) == (image.mode, image.size, image.tobytes())
    return False


def _opened(stored: StoredImage) -> Any:
    if stored["bytes"] is None and not isinstance(stored["path"], OwnPath):  # an address
        return stored
    source = _ImageBytes(stored["bytes"] or Path(stored["path"]).read_bytes())
    source.stored = stored
    image: PIL.Image.Image = PIL.Image.open(source)
    # The base class reads the header alone; PNG's own method would decode the whole image.
    if PIL.Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    return image.convert(stored.mode) if stored.mode not in (None, image.mode) else image
