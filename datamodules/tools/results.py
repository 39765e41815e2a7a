"""From whatever a tool or an environment returns to the texts, images, videos and sounds that the model reads."""

import dataclasses
import io
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy
import PIL.Image

from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.download import MAX_BYTES
from omni.datamodules.media.images import ImageFile
from omni.datamodules.media.kinds import kind_of_content, kind_of_name
from omni.datamodules.media.markers import KINDS
from omni.datamodules.media.reader import USE_SOUND, bytes_in
from omni.datamodules.media.snapshots import audio_snapshot, image_snapshot, sides_of
from omni.datamodules.media.video import VideoFile, VideoFrames
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Image, MediaPart

Part = str | MediaPart

_NAME = "from a tool"
_KINDS = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_SOURCE_KEYS = (*_KINDS, "frames", "array", "samples", "bytes", "data", "base64", "url", "path")
_RATE_KEYS = ("sampling_rate", "sample_rate", "rate")
_BLOCK_KEYS = {"type", *_SOURCE_KEYS, *_RATE_KEYS, "fps", USE_SOUND, "mimeType", "mime_type", "format", "detail"}
_LARGEST_BOARD = 19  # Go's. A grid of numbers up to this side is a board or a matrix, and not a picture.
_LONGEST_ARRAY = 1000  # that NumPy prints in full
_PRINTED_IMAGE = re.compile(r"<PIL\.[\w.]+ image mode=|\]\]\],\s+(shape=[^)]*\),\s+)?dtype=(torch\.)?uint8")


def parts_of(value: Any) -> tuple[Part, ...]:
    """What the model reads of a result. Media are copied, so the tool may reuse its buffer or its file.

    A value without media reads as `str` prints it, as in TRL. An `OmniError` says why a value cannot be shown.
    """
    parts = _parts(value)
    return tuple(part for part in ([str(value)] if parts is None else parts) if part != "")


def part_of_bytes(data: bytes, mime_type: str | None = None, name: str = _NAME) -> MediaPart:
    """An encoded image, video or sound. Where the MIME type does not say which, the content does."""
    stated = (mime_type or "").partition("/")[0].strip().lower()
    kind = stated if stated in KINDS else kind_of_content(data)
    require(kind, f"the data {name} ({mime_type or 'of no stated type'}) is no image, video or sound. Return a text.")
    return _of_bytes(str(kind), data, name)


def is_block(value: Mapping[Any, Any]) -> bool:
    """Whether an object is a content block, and not data that happens to have a `type`."""
    return _is_text(value) or _kind_of_block({key: item for key, item in value.items() if item is not None}) is not None


def _parts(value: Any) -> list[Part] | None:
    """None for a value that holds neither media nor content blocks."""
    if value is None or isinstance(value, str | int | float):
        return None
    if (part := _single(value)) is not None:
        return [part]
    fields = _fields(value)
    if fields is not None:
        found = {key: _parts(item) for key, item in fields.items()}
        return _mapping(fields, found) if _has_media(list(found.values())) else None
    if isinstance(value, list | tuple):
        return _sequence(value)
    require(
        not _PRINTED_IMAGE.search(f"{value} {value!r}"),
        f"a tool returned a {type(value).__name__} with an image inside, which would be printed and not shown. "
        "Return the image in a list or a dict.",
    )
    return None


def _sequence(value: Sequence[Any]) -> list[Part] | None:
    """The items one after another. None for a list that is mere data."""
    inner = [_parts(item) for item in value]
    if not _has_media(inner) and not (inner and all(map(_is_text, value)) and any(inner)):
        return None
    parts: list[Part] = []
    for is_bare, items in groupby(zip(value, inner, strict=True), key=lambda pair: pair[1] is None):
        if is_bare:  # on lines of their own, so that 3 and 4 do not read as 34
            parts.append("\n".join(str(item) for item, _ in items))
        else:
            parts += [part for _, its in items for part in its or ()]
    return parts


def _mapping(fields: Mapping[Any, Any], found: Mapping[Any, list[Part] | None]) -> list[Part]:
    """A line for each key, with the media in their places."""
    parts: list[Part] = []
    for key, its in found.items():
        parts += [f"\n{key}: " if parts else f"{key}: ", *([str(fields[key])] if its is None else its)]
    return parts


def _single(value: Any) -> Part | None:
    """The one image, video, sound or text block that a value is, if it is one."""
    if isinstance(value, MediaPart):
        return value
    if isinstance(value, Mapping):
        return _block({key: item for key, item in value.items() if item is not None})
    if isinstance(value, PIL.Image.Image):
        return image_snapshot(_NAME, value)
    if isinstance(value, Path):
        kind = kind_of_name(value.name) or (kind_of_content(value) if value.is_file() else None)
        return _of_bytes(kind, _read(value), value.name) if kind else None
    if isinstance(value, bytes | bytearray | memoryview | io.BytesIO):
        data = _bytes(value)
        return _of_bytes(kind, data, _NAME) if data and (kind := kind_of_content(data)) else None
    if callable(getattr(type(value), "savefig", None)):  # Matplotlib's figure
        value.savefig(drawn := io.BytesIO(), format="png")
        return ImageFile(_NAME, drawn.getvalue())
    return _of_array(_array(value)) if _is_array(value) else None


def _block(block: Mapping[Any, Any]) -> Part | None:
    if _is_text(block):
        return str(block["text"])
    return _media(kind, block, {}) if (kind := _kind_of_block(block)) else None


def _kind_of_block(block: Mapping[Any, Any]) -> str | None:
    """The kind of media in a content block. An object with other keys is the tool's data, whatever its `type` says."""
    is_sound = "array" in block and "sampling_rate" in block  # as `datasets` gives it
    kind = _KINDS.get(str(block.get("type", "audio" if is_sound else "")))
    return kind if block.keys() <= _BLOCK_KEYS and not block.keys().isdisjoint(_SOURCE_KEYS) else None


def _media(kind: str, source: Any, options: Mapping[str, Any]) -> MediaPart:
    """What a block of this kind holds. `options` are the keys of the objects around the source."""
    if isinstance(source, Mapping):
        key = next((key for key in _SOURCE_KEYS if source.get(key) is not None), None)
        require(key, f"a tool's {kind} block holds no {kind}. Give it under the key `{kind}`.")
        is_base64 = key in ("data", "base64") and isinstance(source[key], str) and not source[key].startswith("data:")
        return _media(kind, f"data:;base64,{source[key]}" if is_base64 else source[key], {**options, **source})
    if isinstance(source, MediaPart):
        require(source.kind == kind, f"a tool's {kind} block holds the {source.kind} {source.name}. Correct its type.")
        return source
    if isinstance(source, str | Path | bytes | bytearray | memoryview | io.BytesIO):
        name = source.name if isinstance(source, Path) else _NAME
        return _of_bytes(kind, _bytes(source), name, bool(options.get(USE_SOUND)))
    if kind == "image":
        return image_snapshot(_NAME, source if isinstance(source, PIL.Image.Image) else _array(source))
    if kind == "audio":
        return audio_snapshot(_NAME, _array(source), next((options[key] for key in _RATE_KEYS if key in options), None))
    fps = options.get("fps", 1.0)
    require(isinstance(fps, int | float | numpy.number), f"a tool's video needs a number as `fps`, not {fps!r}.")
    require(not options.get(USE_SOUND), f"a tool's video sets `{USE_SOUND}`, but frames have none. Add an audio block.")
    require(
        isinstance(source, list | tuple) or (_is_array(source) and source.ndim > 2),
        f"a tool's video must be a path, bytes or a list of frames, not a {type(source).__name__}.",
    )
    frames = [_media("image", frame, {}) for frame in source]
    return VideoFrames(_NAME, [frame for frame in frames if isinstance(frame, Image)], fps)


def _of_array(values: numpy.ndarray) -> MediaPart | None:
    """Pixels are told from other numbers by their shape and type. None for an array that can be printed."""
    sides = sides_of(values.shape[-3:]) if values.ndim <= 4 and values.dtype.kind in "bfiu" else ()
    is_large = min(sides, default=0) > _LARGEST_BOARD
    has_channels = values.ndim > 2
    if sides and ((is_large or has_channels) if values.dtype == numpy.uint8 else (is_large and has_channels)):
        return _media("video" if values.ndim == 4 else "image", values, {})
    require(
        values.size <= _LONGEST_ARRAY,
        f"a tool returned an array of {values.dtype} with the shape {values.shape}, which is too long to print. Return "
        'a text, {"type": "image", "image": array} or {"type": "audio", "audio": array, "sampling_rate": 16000}.',
    )
    return None


def _of_bytes(kind: str, data: bytes, name: str, use_sound: bool = False) -> MediaPart:
    if kind == "video":
        return VideoFile(name, data, use_sound=use_sound)
    return ImageFile(name, data) if kind == "image" else AudioFile(name, data)


def _bytes(source: str | Path | bytes | bytearray | memoryview | io.BytesIO) -> bytes:
    if not isinstance(source, str | Path):
        return source.getvalue() if isinstance(source, io.BytesIO) else bytes(source)
    if isinstance(source, str) and (written := bytes_in(source)) is not None:
        return written
    require("://" not in str(source), f"a tool returned the address {source}. Fetch it in the tool, and return bytes.")
    return _read(Path(source))


def _read(file: Path) -> bytes:
    try:
        require(file.is_file(), f"a tool returned the path {file}, but there is no such file.")
        require(file.stat().st_size <= MAX_BYTES, f"a tool returned {file}, of over {MAX_BYTES >> 20} MiB. Shrink it.")
        return file.read_bytes()
    except OSError as error:
        raise OmniError(f"a tool returned a path that cannot be read ({error.strerror}): {file!s:.200}") from error


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _is_text(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, str)
    keys = {key for key, item in value.items() if item is not None}
    return keys == {"type", "text"} and str(value["type"]) in ("text", "input_text", "output_text")


def _has_media(found: list[list[Part] | None]) -> bool:
    return any(not isinstance(part, str) for parts in found for part in parts or ())


def _is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")  # which a worker need not load to see that a value is no tensor
    return isinstance(value, numpy.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _array(value: Any) -> numpy.ndarray:
    if _is_array(value) and not isinstance(value, numpy.ndarray):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        return numpy.asarray(value)
    except ValueError as error:
        raise OmniError("a tool returned pixels or samples in lists of unequal lengths. Return an array.") from error
