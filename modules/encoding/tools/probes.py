"""A made-up conversation with a tool, whose words can be found again in whatever a template makes of it."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy
import PIL.Image

from omni.modules.families.family import Family
from omni.modules.types.prompts import Audio, Image, MediaPart, Message, ToolCall, Video, media_parts

MARKER = "Medlar5081"
ARGUMENT = "Quince2746"
QUESTION = Message("user", ("Which fruit is it?",))
CALL = ToolCall("find_fruit", {"text": ARGUMENT, "count": 7})
_PARAMETERS = {
    "text": {"type": "string", "description": "Its name."},
    "count": {"type": "integer", "description": "How many."},
}
_TOOL = {
    "name": CALL.name,
    "description": "Finds a fruit.",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["text"]},
}
OPTIONS = {"tools": [{"type": "function", "function": _TOOL}]}

_SIDE = 64


class _Picture(Image):
    name = "a grey picture"

    def digest(self) -> str:
        return self.name

    def size(self) -> tuple[int, int]:
        return (_SIDE, _SIDE)

    def load(self) -> PIL.Image.Image:
        return PIL.Image.new("RGB", self.size(), "grey")


class _Sound(Audio):
    name = "a second's hum"

    def digest(self) -> str:
        return self.name

    def samples(self, rate: int) -> numpy.ndarray:
        return numpy.sin(numpy.arange(rate, dtype=numpy.float32) / 8)


class _Clip(Video):
    name = "a grey clip"

    def digest(self) -> str:
        return self.name

    def timing(self) -> tuple[int, float]:
        return (2, 2.0)

    def frames(self, indices: Sequence[int]) -> Iterator[PIL.Image.Image]:
        return (_Picture().load() for _ in indices)


MEDIA: dict[str, MediaPart] = {"image": _Picture(), "video": _Clip(), "audio": _Sound()}


def kinds_in(message: Message) -> tuple[str, ...]:
    return tuple(part.kind for part in media_parts([message]))


def result(role: str, index: int, kinds: Sequence[str] = ()) -> Message:
    """A message with words of its own, and a medium of each of these kinds."""
    return Message(role, (f"Damson{index}x93", *(MEDIA[kind] for kind in kinds)))


def lost(family: Family, results: Sequence[Message], text: str) -> str:
    """What of these made-up `results` does not come out once in `text`. Empty if all does."""
    for message in results:
        words = str(message.parts[0])
        if text.count(words) != 1 or f"'text': '{words}" in text or f'"text": "{words}' in text:  # a printed list
            return "text"
    for kind, count in Counter(part.kind for part in media_parts(results)).items():
        placeholder = family.placeholder(MEDIA[kind])
        if not placeholder or text.count(placeholder) != count:
            return kind
    return ""
