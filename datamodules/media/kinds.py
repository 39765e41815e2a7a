"""Whether a value in a row is an image, a video or a sound, for columns whose name does not say."""

import base64
import io
import mimetypes
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import PIL.Image

from omni.datamodules.media.containers import Container
from omni.datamodules.media.markers import KINDS
from omni.datamodules.media.reader import MediaReader, is_bare_base64, source_in
from omni.datamodules.tables.written import OwnPath
from omni.modules.errors import OmniError

# Python's own table, and not the machine's, so that every node of a cluster agrees.
_TYPES = mimetypes.MimeTypes().types_map[True]
_KINDS_BY_SUFFIX = {suffix: kind for suffix, name in _TYPES.items() if (kind := name.partition("/")[0]) in KINDS}
_KINDS_BY_SUFFIX |= {".webp": "image", ".jfif": "image", ".mkv": "video", ".flv": "video", ".m4v": "video"}
_KINDS_BY_SUFFIX |= {".wmv": "video", ".flac": "audio", ".ogg": "audio", ".m4a": "audio"}
_LONGEST_NAME = 2048


def kind_of(item: Any, reader: MediaReader) -> str | None:
    """Its kind by its file name or address, or else by its content. None if it is no media."""
    if isinstance(item, PIL.Image.Image):
        return "image"
    if isinstance(item, list):  # the frames of a video
        return "video" if item and kind_of(item[0], reader) == "image" else None
    if isinstance(item, dict):
        if "sampling_rate" in item:
            return "audio"
        named = kind_of(item["path"], reader) if item.get("bytes") and isinstance(item.get("path"), str) else None
        sources = (source for kind in KINDS if (source := source_in(kind, item)) is not None)
        return named or kind_of(next(sources, None), reader)
    if isinstance(item, bytes):
        return kind_of_content(item)
    if isinstance(item, OwnPath):
        return _kind_of_text(item, reader)
    return _kind_of_text(str(item).strip(), reader) if isinstance(item, str | Path) else None


def is_at_hand(kind: str, item: Any, reader: MediaReader) -> bool:
    """Whether the row stores it, or names a file that is there."""
    source = source_in(kind, item)
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        return False
    try:
        reader.open("image", source[0] if isinstance(source, list) and source else source)  # which decodes nothing
    except OmniError:
        return False
    return True


def _kind_of_text(text: str, reader: MediaReader) -> str | None:
    if match := re.match(r"data:(\w+)/", text):
        return match[1] if match[1] in KINDS else None
    if is_bare_base64(text):
        with suppress(ValueError):
            return kind_of_content(base64.b64decode(text))
    if len(text) > _LONGEST_NAME or "\n" in text:
        return None
    with suppress(ValueError):
        text = urlsplit(text).path if text.lower().startswith(("http://", "https://")) else text
    kind = kind_of_name(text)
    if kind and (" " not in text or "/" in text or "\\" in text):  # which a sentence about a file would not be
        return kind
    with suppress(OmniError):
        location = reader.file(text)
        return kind or (kind_of_content(location) if isinstance(location, Path) else None)
    return None


def kind_of_name(name: str) -> str | None:
    """The kind of media that a file's suffix stands for."""
    return _KINDS_BY_SUFFIX.get(name[name.rfind(".") :].lower())


def kind_of_content(content: Path | bytes) -> str | None:
    """The kind of media that a file's first bytes show it to be."""
    with suppress(OSError, ValueError, PIL.Image.DecompressionBombError):
        PIL.Image.open(content if isinstance(content, Path) else io.BytesIO(content)).close()
        return "image"
    with suppress(OmniError), Container("file", "", content).open() as opened:
        from av.stream import Disposition

        has_frames = any(not stream.disposition & Disposition.attached_pic for stream in opened.streams.video)
        return "video" if has_frames else "audio" if opened.streams.audio else None
    return None
