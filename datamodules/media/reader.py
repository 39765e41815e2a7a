"""From what a row says about its media to images, videos and sounds, none of which is read yet."""

import base64
import io
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import PIL.Image

from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.download import download
from omni.datamodules.media.finding import FileFinder, RecordingFinder
from omni.datamodules.media.images import MAX_IMAGE_BYTES, ImageFile
from omni.datamodules.media.sketches import sketch
from omni.datamodules.media.video import VideoFile, VideoFrames
from omni.datamodules.tables.paths import repair_backslashes
from omni.datamodules.tables.values import flag_of, is_blank
from omni.datamodules.tables.written import OwnPath
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Image, MediaPart, Video

USE_SOUND = "use_audio_in_video"

Location = Path | Callable[[], bytes]  # a file, or a function that fetches the bytes

Part = TypeVar("Part", bound=MediaPart)

_STORED = "stored in the row"
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/]{40}")  # JPEG, PNG, GIF, and WebP or WAV


class MediaReader:
    """Finds the media that a data set's rows name.

    Rows may come from strangers, so they reach only the folders and addresses that the user allows.
    """

    def __init__(
        self, base: Path | None, other_roots: Sequence[str] = (), allow_urls: bool = False, takes_relative: bool = True
    ) -> None:
        """`base` is the data file's folder. Rows that have no file take the current folder."""
        base_title = "the data file" if base else "the current folder"
        base = base or Path.cwd()
        self._takes_relative = takes_relative
        self.base = base
        self.other_roots = other_roots
        self.allow_urls = allow_urls
        others = (Path(repair_backslashes(str(root))).expanduser() for root in other_roots)
        roots = [root.resolve() for root in (base, *others)]
        # A hub download is a tree of links into the `blobs` of its repository, or those of the whole cache.
        for parent in roots[0].parents:
            if parent.name == "snapshots" and parent.parent.name.startswith("datasets--"):
                roots += [parent.parent / "blobs", parent.parent.parent / "blobs"]
        self._finder = FileFinder(base, roots, base_title)

    def identity(self) -> object:
        """All that decides what a name stands for, but for the state of the files that a `recording` notes."""
        return self.base.absolute(), self._finder.roots, self.allow_urls, self._takes_relative

    @contextmanager
    def recording(self) -> Iterator[RecordingFinder]:
        """For a pass over many rows, during which the files are taken to stay as they are."""
        plain = self._finder
        self._finder = RecordingFinder(plain)
        try:
            yield self._finder
        finally:
            self._finder = plain

    def open(self, kind: str, item: Any, use_sound: bool = False) -> MediaPart:
        """`item` is a path, a URL or bytes, or an object that holds one, such as a content part."""
        if kind == "video":
            return self._video(item, use_sound)
        if kind == "image":
            return self.image(item)
        name, content = self._content(kind, item)
        return self._sketched(AudioFile(name, content), content)

    def image(self, item: Any) -> Image:
        name, content = self._content("image", item)
        if isinstance(content, Path) and self._finder.size(content) > MAX_IMAGE_BYTES:
            raise OmniError(f"{name} is over {MAX_IMAGE_BYTES >> 20} MiB. Shrink it.")
        return self._sketched(ImageFile(name, content), content)

    def file(self, written: str) -> Location:
        if not (self._takes_relative or Path(written).is_absolute()):
            raise OmniError(
                f"{written} is a relative path, but the data files lie in several folders. Name each as a data set."
            )
        return self._finder.find(written)

    def sketch(self, name: str, content: Location) -> bytes:
        """What tells one item from another, without reading much. A download is known by its address."""
        if isinstance(content, partial) and name.lower().startswith(("http://", "https://")):
            return name.encode(errors="replace")
        try:
            return self._finder.sketch(content) if isinstance(content, Path) else sketch(content())
        except OSError as error:
            raise OmniError(f"its media cannot be read ({name}: {error}). Replace it or remove the row.") from error

    def _sketched(self, part: Part, content: Location) -> Part:
        part.sketch = partial(self.sketch, part.name, content)
        part.is_download = isinstance(content, partial) and content.func is download
        if isinstance(content, partial) and content.func is _decoded:  # so that a blind prompt's row can lose it
            part.written = content.args
        return part

    def _video(self, item: Any, use_sound: bool) -> Video:
        options = item if isinstance(item, dict) else {}
        if options.get(USE_SOUND) is not None:
            use_sound = flag_of(options[USE_SOUND], USE_SOUND)
        frames = source_in("video", item)
        if not isinstance(frames, list):
            name, content = self._content("video", item)
            return self._sketched(VideoFile(name, content, use_sound=use_sound), content)
        require(not use_sound, f"`{USE_SOUND}` is set, but extracted frames have no sound. Give it under `audios`.")
        fps = 1.0 if options.get("fps") is None else options["fps"]
        require(isinstance(fps, int | float), f"a video's `fps` must be a number, not {fps!r}.")
        images = [self.image(frame) for frame in frames]
        video = VideoFrames(f"of frames from {images[0].name}" if images else "of frames", images, fps)
        video.sketch = lambda: b"".join(image.fingerprint() for image in images)
        video.is_download = any(image.is_download for image in images)
        return video

    def _content(self, kind: str, item: Any) -> tuple[str, Location]:
        """The item's name in messages, and where its bytes are."""
        source = source_in(kind, item)
        if isinstance(source, bytes):
            return str((isinstance(item, dict) and item.get("path")) or _STORED), lambda: source
        if isinstance(source, PIL.Image.Image):  # from a processor
            return _STORED, partial(_encoded, source)
        if isinstance(source, OwnPath):
            return str(source), self.file(source)
        if not isinstance(source, (str, Path)):
            raise OmniError(f"each {kind} must be a path, a URL or stored bytes, not {reprlib.repr(item)}.")
        written = str(source).strip()
        if is_bare_base64(written):
            return _STORED, partial(_decoded, written)
        if written[:5].lower() == "data:":
            header, _, payload = written.partition(",")
            require(header.lower().endswith(";base64"), f"its {kind} is a data: URL without `;base64,`. Encode it so.")
            return _STORED, partial(_decoded, payload)
        return written, self._at_url(written) if "://" in written else self.file(written)

    def _at_url(self, url: str) -> Location:
        if url.lower().startswith(("file:///", "file://localhost/")):
            return self.file(unquote(urlsplit(url, allow_fragments=False).path))
        require(
            url.lower().startswith(("http://", "https://")), f"{url} is a URL, but not http, https or a local file."
        )
        require(self.allow_urls, f"{url} is a URL. Download it and give its path, or set data.allow_media_urls true.")
        return partial(download, url)


def source_in(kind: str, item: Any) -> Any:
    """The path, URL or bytes inside an object of `datasets`, verl, transformers or OpenAI. None if it holds none."""
    while isinstance(item, dict):
        if isinstance(item.get("data"), str) and item["data"]:
            return item["data"] if item["data"].startswith("data:") else f"data:;base64,{item['data']}"
        keys = ("bytes", kind, f"{kind}_url", f"input_{kind}", "url", "path", "value")
        item = next((item[key] for key in keys if not is_blank(item.get(key))), None)
    return None if is_blank(item) else item


def is_bare_base64(text: str) -> bool:
    """Whether a text is a file in base64, as in the TSV files of VLMEvalKit."""
    return bool(_BARE_BASE64.match(text))


def bytes_in(text: str) -> bytes | None:
    """The file that a text spells out, as a data: URL or in bare base64. None for any other text."""
    is_url = text[:5].lower() == "data:"
    try:
        return _decoded(text.partition(",")[2] if is_url else text) if is_url or is_bare_base64(text) else None
    except OSError as error:
        raise OmniError(f"{reprlib.repr(text)} is {error}.") from error


def _decoded(payload: str) -> bytes:
    try:
        return base64.b64decode("".join(payload.split()), validate=True)
    except ValueError as error:
        raise OSError(f"not valid base64: {error}") from error


def _encoded(image: PIL.Image.Image) -> bytes:
    data = io.BytesIO()
    image.save(data, "TIFF")  # lossless in every mode
    return data.getvalue()
