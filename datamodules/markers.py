"""Putting a row's images where its text marks them."""

import re
from collections.abc import Sequence

from omni.modules.errors import require
from omni.modules.types import Image, Message

IMAGE = "<image>"
# In `<image><image_2>`, the second tag only labels the first.
_MARKER = re.compile(r"<image>(?:<image_(\d+)>)?|<image_(\d+)>")


def interleave(turns: Sequence[tuple[str, str]], images: Sequence[Image]) -> tuple[Message, ...]:
    """Messages for (role, text) turns. Without any marker, all images open the first user turn."""
    markers = [match for _, text in turns for match in _MARKER.finditer(text)]
    unplaced = [] if markers else list(images)
    slots = iter(_assign(markers, len(images)))
    messages = []
    for role, text in turns:
        parts: list[str | Image] = []
        if role == "user":
            parts, unplaced = [*unplaced], []
        position, pending = 0, ""
        for match in _MARKER.finditer(text):
            pending += text[position : match.start()]
            position, slot = match.end(), next(slots)
            if slot is None:
                pending += f"image {match[1] or match[2]}"
            else:
                parts += [pending, images[slot]]
                pending = ""
        parts.append(pending + text[position:])
        messages.append(Message(role, tuple(part for part in parts if part != "")))
    return tuple(messages)


def _assign(markers: Sequence[re.Match[str]], count: int) -> list[int | None]:
    """For each marker, the index of its image, or None where the text only mentions an image placed elsewhere."""
    if not markers:
        return []
    places = [match[0].startswith(IMAGE) for match in markers]
    if count and sum(places) == count:
        order = iter(range(count))
        return [next(order) if is_place else None for is_place in places]
    numbers = [int(match[1] or match[2] or -1) for match in markers]
    for first in (1, 0):
        if set(numbers) == set(range(first, first + count)):
            return [None if number in numbers[:index] else number - first for index, number in enumerate(numbers)]
    require(
        len(markers) == count,
        f"its text has {len(markers)} image markers but the row has {count} images. "
        f"Write one {IMAGE} per image, or none to put them all first.",
    )
    return list(range(count))
