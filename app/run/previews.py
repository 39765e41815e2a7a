"""Small copies of the media of logged groups, for `omni report` to show."""

import io
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import PIL.Image
from PIL import ImageDraw

from omni.app.run.records import Record
from omni.modules.common.files import write_whole
from omni.modules.errors import first_line
from omni.modules.types.prompts import Audio, Image, MediaPart, Prompt, Video, media_parts

log = logging.getLogger(__name__)

_SIDE = 512  # of an image, and of a video's sheet of two by two frames
_FRAMES = 4  # on a video's sheet
_GAP = 4  # pixels between them
_SECONDS = 15  # of a sound
_RATE = 16000


class Previews:
    """Stores one preview for each distinct image, video or sound, until the folder is full. No failure ends the run."""

    def __init__(self, folder: Path, max_mib: float) -> None:
        self.folder = folder
        self._limit = max_mib * 2**20
        self._used: int | None = None  # bytes; counted before the first write
        self._warned: set[str] = set()

    def describe(self, prompt: Prompt) -> list[Record]:
        """Store previews of the prompt's media. Returns a record for each, with the name of its preview or None."""
        return [self.describe_part(part) for part in media_parts(prompt.messages)]

    def describe_part(self, part: MediaPart) -> Record:
        """A stretch of a video also has the `seconds` at which it begins and ends in the whole one."""
        record: Record = {"kind": part.kind, "name": part.name, "preview": self._store(part)}
        if isinstance(part, Video) and part.whole is not None:
            record["seconds"] = [round(part.times()[0], 3), round(part.seconds(), 3)]
        return record

    def _store(self, part: MediaPart) -> str | None:
        if not self._limit:
            return None
        suffix, render = _RENDERERS[part.kind]
        try:
            path = self.folder / f"{part.kind}-{part.digest()}.{suffix}"
            return path.name if path.exists() or self._write(path, lambda: render(part)) else None
        except Exception as error:  # whatever a decoder or a full disk raises
            self._warn_once("failure", f"No preview of {part.name} ({first_line(error)}). The run goes on.")
            return None

    def _write(self, path: Path, render: Callable[[], bytes]) -> bool:
        if self._used is None:
            self._used = sum(file.stat().st_size for file in self.folder.glob("*"))
        data = render() if self._used < self._limit else b""
        self._used += len(data)
        if not data or self._used > self._limit:
            self._warn_once("full", f"{self.folder} has reached log.preview_mib, so new media get no preview.")
            return False
        write_whole(path, data)
        return True

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)


NO_PREVIEWS = Previews(Path(), max_mib=0)  # describes media, and stores nothing


def _thumbnail(image: Image) -> bytes:
    return _jpeg(_shrunk(image.load(), _SIDE))


def _sheet(video: Video) -> bytes:
    """Draw evenly spaced frames in two columns, each above its time."""
    times = video.times()
    indices = sorted({round(place * (len(times) - 1) / (_FRAMES - 1)) for place in range(_FRAMES)})
    frames = [_shrunk(frame, _SIDE // 2 - 2 * _GAP) for frame in video.frames(indices)]
    width = max(48, *(frame.width for frame in frames)) + _GAP
    height = max(frame.height for frame in frames) + 4 * _GAP
    sheet = PIL.Image.new("RGB", (min(len(frames), 2) * width + _GAP, (len(frames) + 1) // 2 * height + _GAP))
    for place, (index, frame) in enumerate(zip(indices, frames, strict=True)):
        left = _GAP + place % 2 * width
        top = _GAP + place // 2 * height
        sheet.paste(frame, (left, top))
        ImageDraw.Draw(sheet).text((left, top + frame.height + 1), f"{times[index]:.2f} s", fill="white")
    return _jpeg(sheet)


def _excerpt(sound: Audio) -> bytes:
    import av  # only here, so that runs on images do without it

    samples = numpy.ascontiguousarray(sound.samples(_RATE)[None, : _SECONDS * _RATE].clip(-1, 1))
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
    frame.sample_rate = _RATE
    data = io.BytesIO()
    with av.open(data, "w", format="mp3") as file:
        stream = file.add_stream("mp3", rate=_RATE, layout="mono", bit_rate=32000)
        assert isinstance(stream, av.AudioStream)
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()


def _shrunk(image: PIL.Image.Image, side: int) -> PIL.Image.Image:
    scale = min(side / max(image.size), 1)
    return image.resize((max(round(scale * image.width), 1), max(round(scale * image.height), 1)), reducing_gap=2)


def _jpeg(image: PIL.Image.Image) -> bytes:
    data = io.BytesIO()
    image.save(data, "JPEG", quality=80, subsampling=0)
    return data.getvalue()


# For each kind of media, the suffix of its preview and the function that makes it.
_RENDERERS: dict[str, tuple[str, Callable[[Any], bytes]]] = {
    "image": ("jpg", _thumbnail),
    "video": ("jpg", _sheet),
    "audio": ("mp3", _excerpt),
}
