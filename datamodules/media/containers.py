"""Opening the files that hold video and sound.

PyAV is imported only where it is used, here and in the decoders, so that images and text need no FFmpeg.
"""

from __future__ import annotations

import hashlib
import importlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni.modules.errors import OmniError, first_line, require

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream

Content = Path | bytes | Callable[[], bytes]  # a file, its bytes, or a function that fetches them

MAX_SECONDS = 3600
# Self-contained formats only: a playlist would make FFmpeg open the files and addresses that it names.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,flac,mp3,aac,aiff"


class MissingDecoder(OmniError):
    """A fault of the installation, for which a row must not be skipped as bad."""


def require_decoder(subject: str) -> None:
    try:
        importlib.import_module("av")
    except ImportError as error:
        raise MissingDecoder(
            f"{subject} needs PyAV, which cannot be imported ({first_line(error)}). Run `pip install av`."
        ) from error


def has_decoder() -> bool:
    try:
        require_decoder("")
    except MissingDecoder:
        return False
    return True


class Container:
    """A video or sound file, opened with FFmpeg. Nothing is read before its first use, and it is never read whole."""

    def __init__(self, kind: str, name: str, content: Content) -> None:
        self._subject = f"the {kind} {name}"
        self._content = content
        require_decoder(f"The {kind} {name}")

    def __getstate__(self) -> dict[str, Any]:
        """A file travels as its path, and anything else as its bytes."""
        if callable(self._content):
            with self._file():
                pass
        return vars(self)

    @cached_property
    def digest(self) -> str:
        with self._file() as file:
            return hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=16)).hexdigest()

    @contextmanager
    def open(self) -> Iterator[InputContainer]:
        import av

        options = {"format_whitelist": _FORMATS}
        with self._file() as file, av.open(file, "r", container_options=options, metadata_errors="ignore") as opened:
            yield opened

    def require(self, condition: object, fault: str, remedy: str = "Replace it or remove the row.") -> None:
        require(condition, f"{self._subject} {fault}. {remedy}")

    def check_duration(self, seconds: float) -> None:
        self.require(seconds <= MAX_SECONDS, f"lasts longer than the limit of {MAX_SECONDS} seconds", "Cut it.")

    def check_stated_duration(self, opened: InputContainer, stream: Stream) -> None:
        """Refuses a file that is too long before it is read.

        A header may overstate, as in a file that was written to a pipe. So a packet past the limit must bear it out.
        """
        import av

        if (opened.duration or 0) <= MAX_SECONDS * av.time_base or not stream.time_base:
            return
        start = stream.start_time or 0
        limit = start + int(MAX_SECONDS / stream.time_base)
        time = start
        with self.open() as again, suppress(av.FFmpegError):  # not every file can seek
            again.seek(limit, stream=again.streams[stream.index])
            times = (packet.pts for packet in again.demux(stream.index) if packet.size and packet.pts is not None)
            time = next((time for time in times if time > limit), start)
        self.check_duration(float((time - start) * stream.time_base))

    @contextmanager
    def _file(self) -> Iterator[io.BufferedIOBase]:
        import av

        try:
            if callable(self._content):
                self._content = self._content()
            with self._content.open("rb") if isinstance(self._content, Path) else io.BytesIO(self._content) as file:
                yield file
        except (OSError, av.FFmpegError) as error:
            is_unreadable = isinstance(error, av.InvalidDataError | av.ArgumentError | av.EOFError)
            cause = "it is damaged, or in no supported format" if is_unreadable else error.strerror or error
            raise OmniError(f"cannot read {self._subject} ({cause}). Replace it or remove the row.") from error
