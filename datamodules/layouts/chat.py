"""Lists of messages, in the forms of transformers, OpenAI's chat and OpenAI's Responses."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from omni.datamodules.media.markers import KINDS
from omni.datamodules.tables.values import is_blank, items_of, verbatim
from omni.modules.errors import require

Turn = tuple[str, str]  # role and text
Inline = tuple[str, dict[str, Any]]  # a kind of media, and the content part that holds it

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TEXTS = ("text", "input_text", "output_text")
_MEDIA = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}


def read_chat(messages: Any, column: str) -> tuple[list[Turn], list[Inline]]:
    """The turns, with a marker for each media part, and those parts. A bare text is one user turn."""
    require(messages, f"`{column}` is empty. Fill it in or remove the row.")
    if isinstance(messages, str) and not messages.removeprefix("[").lstrip().startswith('{"'):
        return [("user", verbatim(messages, column))], []
    inline: list[Inline] = []
    return [_turn(message, column, inline) for message in items_of(messages, column)], inline


def _turn(message: Any, column: str, inline: list[Inline]) -> Turn:
    require(
        isinstance(message, dict) and str(message.get("role")) in _ROLES and not message.get("tool_calls"),
        f"each of `{column}` needs a `role` (system, user, assistant) and a `content`. Tools are not supported.",
    )
    role = _ROLES[message["role"]]
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_part_text(kind, part, role, inline) for kind, part in _parts(content))
    return role, "" if role == "system" and is_blank(content) else verbatim(content, "content")


def _part_text(kind: str, part: dict[str, Any], role: str, inline: list[Inline]) -> str:
    """A text part's text. A media part joins `inline`, and leaves a marker."""
    if kind == "text":
        return "" if part.get("text") is None else str(part["text"])
    require(role == "user", f"its {role} turn has a part of {kind}. Put it in a user turn.")
    inline.append((kind, part))
    return f"<{kind}>"


def _parts(parts: list[Any]) -> Iterator[Inline]:
    """Each part with its kind. Neighbouring images that NeMo RL flags as frames of one source become one video."""
    for part in parts:
        name = str(part.get("type")) if isinstance(part, dict) else None
        require(name in _TEXTS or name in _MEDIA, f"a content part's `type` is {name}, not text, {', '.join(KINDS)}.")
    for source, group in groupby(parts, lambda part: part.get("_is_video_frame") and [part.get("_video_source")]):
        if source:
            yield "video", {"video": list(group)}
        else:
            yield from ((_MEDIA.get(part["type"], "text"), part) for part in group)
