"""Cells that hold a conversation, as transformers, OpenAI, ShareGPT, LLaVA, LLaMA-Factory and ms-swift write it."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from omni.datamodules.columns.calls import Turn, calling, result
from omni.datamodules.columns.tool_forms import (
    ITEMS,
    TOOL_KEYS,
    TOOL_ROLES,
    calls_in,
    id_of,
    in_chat_form,
    json_text,
)
from omni.datamodules.media.markers import KINDS
from omni.datamodules.tables.values import is_blank, items_of, verbatim
from omni.modules.errors import OmniError, require

Inline = tuple[str, dict[str, Any]]  # a kind of media, and the content part that holds it

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
_SPEAKER_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_KEYS = {name: kind for kind in KINDS for name in (kind, f"{kind}s")}
_TEXTS = ("text", "input_text", "output_text")
_MEDIA = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_READ_KEYS = {*_SPEAKER_KEYS, *_CONTENT_KEYS, *_THINKING_KEYS, *_MEDIA_KEYS, *_ROLES, "type"}
_READ_KEYS |= {"tool_calls", "function_call"}
# A list of objects, or one message, written in a cell as JSON or as Python prints it.
_WRITTEN_OUT = re.compile(r"""\s*(\[\s*\{\s*["']|\{\s*["'](role|from|content|value)["'])""")
_TAGGED_PATH = re.compile(r"<(img|video|audio)>\s*([^<>\n]{1,999}\.\w{3,4})\s*</\1>")  # Qwen-VL's and ms-swift's


def read_chat(messages: Any, column: str) -> tuple[list[Turn], list[Inline]]:
    """The turns, with a marker for each media part, and those parts. A bare text is one user turn."""
    require(not is_blank(messages) and messages != [], f"`{column}` is empty. Fill it in or remove the row.")
    if not isinstance(messages, list | dict) and not _WRITTEN_OUT.match(str(messages)):
        messages = [{"role": "user", "content": messages}]
    inline: list[Inline] = []
    plain = [_with_plain_keys(message, column) for message in _messages(messages, column)]
    return [_turn(message, inline) for message in in_chat_form(plain)], inline


def read_history(history: Any, column: str) -> list[Turn]:
    """Earlier turns: a conversation, or pairs of a question and its reply."""
    items = items_of(history, column)
    if all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        items = [{"user": asked, "assistant": replied} for asked, replied in items]
    turns, inline = read_chat(items, column) if items else ([], [])
    require(not inline, f"`{column}` holds media. Put the whole conversation in `messages`.")
    return turns


def tagged_media(text: str) -> tuple[str, list[Inline]]:
    """A question with a marker in the place of each `<img>path</img>`, and those media."""
    if "</" not in text:
        return text, []
    inline: list[Inline] = []
    return "".join(_part_text(kind, part, "user", inline) for kind, part in _tagged_parts(text)), inline


def is_conversation(cell: Any) -> bool:
    """Whether a cell is meant as a list of messages, even if it cannot be read as one."""
    if isinstance(cell, str):
        return bool(_WRITTEN_OUT.match(cell) and re.search(r"""["'](role|from)["']\s*:""", cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    if not isinstance(first, dict):
        return False
    return any(key in first for key in (*_SPEAKER_KEYS, "human", "assistant")) or _speaker(first) in ITEMS


def read_chat_or_nothing(cell: Any) -> list[Turn]:
    """The turns of a cell that is only being looked at. Its faults are named when its row is read."""
    try:
        return read_chat(cell, "")[0]
    except OmniError:
        return []


def unread_keys(cell: Any) -> list[str]:
    """The filled keys of a conversation's messages that Omni does not read, such as `weight`."""
    messages = [message for message in cell if isinstance(message, dict)] if isinstance(cell, list) else []
    return [
        key
        for message in messages
        for key in message
        if key not in _READ_KEYS
        and not is_blank(message[key])
        and not (key in TOOL_KEYS and _speaker(message) in TOOL_ROLES)
    ]


def _messages(cell: Any, column: str) -> Iterator[Any]:
    """One object for each turn, also where a cell has a list for each key, or an object for each exchange."""
    for item in items_of(cell, column, objects=True):
        if not isinstance(item, dict):
            yield item
        elif isinstance(_first(item, _SPEAKER_KEYS), list):  # as `datasets` stores a sequence of objects
            lists = {key: values for key, values in item.items() if isinstance(values, list)}
            require(len(set(map(len, lists.values()))) == 1, f"the lists in `{column}` differ in length. Mend them.")
            yield from (dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
        elif _first(item, _SPEAKER_KEYS) is None and (spoken := [key for key in _ROLES if item.get(key) is not None]):
            yield from ({"role": key, "content": item[key]} for key in spoken)
        else:
            yield item


def _speaker(message: dict[str, Any]) -> str:
    """Who speaks, as the row spells it. The Responses API's items have a type instead."""
    kind = message.get("type")
    return str(kind if kind in ITEMS else _first(message, _SPEAKER_KEYS)).strip().lower()


def _with_plain_keys(message: Any, column: str) -> dict[str, Any]:
    """The message with its speaker under `role`, and what it says under `content`."""
    speaker = _speaker(message) if isinstance(message, dict) else ""
    require(
        speaker in _ROLES or speaker in TOOL_ROLES,
        f"each of `{column}` needs a `role` (system, user, assistant, tool) and a `content`.",
    )
    return message | {"role": _ROLES.get(speaker, speaker), "content": _first(message, _CONTENT_KEYS)}


def _turn(message: dict[str, Any], inline: list[Inline]) -> Turn:
    role = message["role"]
    content = message.get("content")
    keys = [key for key in _MEDIA_KEYS if key in message]
    attached = [(_MEDIA_KEYS[key], {_MEDIA_KEYS[key]: item}) for key in keys for item in items_of(message[key], key)]
    if role == "tool" and not _holds_parts(content):  # a tool's own text is never searched for tagged paths
        parts = [("text", {"text": content if isinstance(content, str | None) else json_text(content)})]
    elif isinstance(content, list | dict):
        parts = list(_parts(items_of(content, "content")))
    elif is_blank(content):
        parts = []
    else:
        parts = list(_tagged_parts(verbatim(content, "content")))
    text = "".join(_part_text(kind, part, role, inline) for kind, part in parts)
    for kind, part in attached:  # the text may mark their places itself
        marker = _part_text(kind, part, role, inline)
        text = text if text.count(marker) >= sum(its == kind for its, _ in attached) else marker + text
    if (thought := _first(message, _THINKING_KEYS)) and role == "assistant":
        text = f"<think>\n{verbatim(thought, 'reasoning_content').strip()}\n</think>\n\n{text}"
    if role == "tool":
        return result(text, id_of(message, "tool_call_id", "call_id"), id_of(message, "name"))
    if calls := calls_in(message):
        return calling("" if is_blank(text) else text, [call for call, _ in calls], [its for _, its in calls])
    return role, "" if role == "system" and is_blank(text) else verbatim(text, "content")


def _holds_parts(content: Any) -> bool:
    """Whether a tool's result is content parts, and not data of its own."""
    items = content if isinstance(content, list) else [content]
    objects = [item for item in items if not isinstance(item, str)]
    return bool(objects) and all(isinstance(item, dict) and item.get("type") in (*_TEXTS, *_MEDIA) for item in objects)


def _part_text(kind: str, part: dict[str, Any], role: str, inline: list[Inline]) -> str:
    """A text part's text. A media part joins `inline`, and leaves a marker."""
    if kind == "text":
        text = _first(part, _CONTENT_KEYS)
        others = [key for key, value in part.items() if key != "type" and not is_blank(value)]
        require(text is not None or not others, f"a text part has `{', '.join(others)}` but no `text`. Rename it.")
        return "" if text is None else text if isinstance(text, str) else verbatim(text, "text")
    require(role in ("user", "tool"), f"its {role} turn has a part of {kind}. Put it in a user turn.")
    inline.append((kind, part))
    return f"<{kind}>"


def _tagged_parts(text: str) -> Iterator[Inline]:
    position = 0
    for match in _TAGGED_PATH.finditer(text):
        kind = match[1].replace("img", "image")
        yield "text", {"text": text[position : match.start()]}
        yield kind, {kind: match[2]}
        position = match.end()
    yield "text", {"text": text[position:]}


def _parts(content: list[Any]) -> Iterator[Inline]:
    """Each part with its kind. Neighbouring images that NeMo RL flags as frames of one source become one video."""
    parts = [_typed(part) for part in content]
    for source, group in groupby(parts, lambda part: part.get("_is_video_frame") and [part.get("_video_source")]):
        if source:
            yield "video", {"video": list(group)}
        else:
            yield from ((_MEDIA.get(part["type"], "text"), part) for part in group)


def _typed(part: Any) -> dict[str, Any]:
    """A content part with a known `type`. One that states none is known by its key, and a bare text is a text."""
    part = part if isinstance(part, dict) else {"text": part}
    name = str(part.get("type") or next((key for key in (*_MEDIA, *_TEXTS) if part.get(key) is not None), None))
    require(name in _TEXTS or name in _MEDIA, f"a content part's `type` is {name}, not text, {', '.join(KINDS)}.")
    return part | {"type": name}


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None
