"""Putting a row's images, videos and sounds where its text marks them."""

import re
from collections.abc import Collection, Iterator, Sequence

from omni.modules.errors import require
from omni.modules.types.prompts import MediaPart, Message

KINDS = ("image", "video", "audio")

# In `<image><image_2>`, the second tag only labels the first. After a backslash, a marker is text.
_MARKER = re.compile(r"(?<!\\)<(image|video|audio)(?:>(?:<\1_(\d{1,9})>)?|[_ ]?(\d{1,9})>)")
_IMAGE = re.compile(r"(?<!\\)<image>")
_ESCAPE = re.compile(r"\\(?=<(?:image|video|audio)[_ ]?\d*>)")

_Placed = dict[str, Iterator[MediaPart | None]]  # for each kind, what its markers stand for, in order


def interleave(
    turns: Sequence[tuple[str, str]], media: Sequence[MediaPart], marked: Collection[str] = ("image",)
) -> tuple[Message, ...]:
    """Messages for (role, text) turns. Media of a kind without any marker open the first user turn.

    A marker of a kind that is neither in `media` nor `marked` stays text, as `<video>` in a question on HTML must.
    """
    if {item.kind for item in media} == {"video"} and not any("<video" in text for _, text in turns):
        turns = [(role, _IMAGE.sub("<video>", text)) for role, text in turns]  # as LLaVA-Video marks its clips
    kinds = {*marked, *(item.kind for item in media)}
    markers_by_turn = [[match for match in _MARKER.finditer(text) if match[1] in kinds] for _, text in turns]
    placed: _Placed = {}
    opening = set(KINDS)
    for kind in KINDS:
        if markers := [match for matches in markers_by_turn for match in matches if match[1] == kind]:
            items = [item for item in media if item.kind == kind]
            slots = _assign(markers, len(items), kind)
            placed[kind] = iter([None if slot is None else items[slot] for slot in slots])
            if any(slot is not None for slot in slots):
                opening.remove(kind)
    unplaced = [item for item in media if item.kind in opening]
    messages = []
    for (role, text), markers in zip(turns, markers_by_turn, strict=True):
        parts = [_ESCAPE.sub("", part) if isinstance(part, str) else part for part in _split(text, markers, placed)]
        if role == "user":
            parts = [*unplaced, *parts]
            unplaced = []
        messages.append(Message(role, tuple(part for part in parts if part != "")))
    return tuple(messages)


def check_markers(turns: Sequence[tuple[str, str]], media: Sequence[MediaPart], marked: Collection[str]) -> None:
    """Raises what `interleave` would. That is nothing if no marker is there, or a plain one for each item."""
    found = _MARKER.findall("\n".join([text for _, text in turns]))
    if found and found != [(item.kind, "", "") for item in media]:
        interleave(turns, media, marked)


def marker_count(text: str) -> int:
    return len(_MARKER.findall(text))


def without_markers(text: str) -> str:
    return _MARKER.sub("", text) if "<" in text else text


def _split(text: str, markers: Sequence[re.Match[str]], placed: _Placed) -> list[str | MediaPart]:
    """One turn's texts, and between them the media that its markers stand for."""
    parts: list[str | MediaPart] = []
    position = 0
    pending = ""  # the text since the last item
    for marker in markers:
        pending += text[position : marker.start()]
        position = marker.end()
        if (item := next(placed[marker[1]])) is None:
            pending += marker[0] if " " in marker[0] else f"{marker[1]} {marker[2] or marker[3]}"
        else:
            parts += [pending, item]
            pending = ""
    return [*parts, pending + text[position:]]


def _assign(markers: Sequence[re.Match[str]], count: int, kind: str) -> list[int | None]:
    """For each marker, the index of its item, or None where the text only mentions one placed elsewhere."""
    places = [match[3] is None for match in markers]
    if count and sum(places) == count:
        order = iter(range(count))
        return [next(order) if is_place else None for is_place in places]
    numbers = [int(match[2] or match[3] or -1) for match in markers]
    for first in (1, 0):
        if set(numbers) == set(range(first, first + count)):
            return [None if number in numbers[:index] else number - first for index, number in enumerate(numbers)]
    if len(markers) < count and all(0 <= number <= count for number in numbers):  # it speaks of some of them only
        return [None] * len(markers)
    require(
        len(markers) == count,
        f"its text has {len(markers)} {kind} markers but the row has {count} {kind}s. "
        f"Write one <{kind}> per {kind}, or none to put them all first. As mere text, write \\<{kind}>.",
    )
    return list(range(count))
