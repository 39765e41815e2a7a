"""A prompt with other media, with fewer, or without tools. Model and tools get it, and graders the original."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import PIL.Image

from omni.modules.errors import OmniError
from omni.modules.rollout.blind.controls import NO_MEDIA, NO_TOOLS, REMOVALS
from omni.modules.rollout.blind.donors import media_of
from omni.modules.rollout.grading import start_scoring
from omni.modules.types.prompts import Audio, MediaPart, Message, Prompt, Score, Video


def removals(prompt: Prompt) -> list[str]:
    """The controls that take something away from this prompt."""
    media = media_of(prompt)
    kinds = {f"no_{part.kind}" for part in media}
    if any(_is_audible(part, prompt) for part in media):
        kinds.add("no_sound")
    found = [control for control in REMOVALS if control in kinds]
    has_tools = prompt.toolbox is not None and bool(prompt.template_kwargs.get("tools"))
    return found + [NO_MEDIA] * (len(found) > 1) + [NO_TOOLS] * has_tools


def with_removal(prompt: Prompt, control: str) -> Prompt:
    """The variant for one of its `removals`."""
    if control == NO_TOOLS:
        # Where none is listed, nothing is a call. An environment still poses its task, and rewards.
        options = {name: value for name, value in prompt.template_kwargs.items() if name != "tools"}
        return replace(prompt, template_kwargs=options, environment=_AsOriginal(prompt))
    return with_media(prompt, [_what_is_left(part, control) for part in media_of(prompt)])


def with_media(prompt: Prompt, substitutes: Sequence[MediaPart | None]) -> Prompt:
    """The variant that has these in the places of its media. None leaves a place empty.

    Its columns name the new files too, since a user's tool or environment may open those itself.
    """
    remaining = iter(substitutes)

    def changed(message: Message) -> Message:
        parts = [part if isinstance(part, str) else next(remaining) for part in message.parts]
        kept = tuple(part for part in parts if part is not None)
        return replace(message, parts=kept or (("",) if parts else ()))

    renamed: dict[str, Sequence[str]] = {}
    for old, new in zip(media_of(prompt), substitutes, strict=True):
        first, *further = _names(old)
        renamed |= dict.fromkeys(further, ()) | {first: () if new is None else _names(new)}
    return replace(
        prompt,
        messages=tuple(map(changed, prompt.messages)),
        row=_with_names(prompt.row, renamed),
        other_columns=_with_names(prompt.other_columns, renamed),
        environment=_AsOriginal(prompt),
    )


@dataclass(frozen=True)
class _AsOriginal:
    """Grades a variant's responses as answers to the original. A judge that is shown media thus sees the true ones."""

    original: Prompt

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[Score]:
        return self.original.environment.score(self.original, responses)

    def start_scoring(self, prompt: Prompt, responses: Sequence[str], cleanup: ExitStack) -> Callable[[], list[Score]]:
        return start_scoring(self.original, responses, cleanup)


class _Muted(Video):
    """A video's frames, without a sound track for the model or for a tool."""

    def __init__(self, video: Video) -> None:
        self.name = video.name
        self.whole = video.whole
        self.written = _names(video)
        self.is_download = video.is_download
        self._video = video

    def digest(self) -> str:
        return self._video.digest()

    def timing(self) -> tuple[int, float]:
        return self._video.timing()

    def times(self) -> Sequence[float]:
        return self._video.times()

    def frames(self, indices: Sequence[int]) -> Iterator[PIL.Image.Image]:
        return self._video.frames(indices)


def _what_is_left(part: MediaPart, control: str) -> MediaPart | None:
    if control == "no_sound" and isinstance(part, Video):
        return _Muted(part)
    if control == "no_video" and isinstance(part, Video):
        return part.sound
    return None if control in (NO_MEDIA, f"no_{part.kind}") else part


def _is_audible(part: MediaPart, prompt: Prompt) -> bool:
    """Whether it is a video whose sound the model hears, or could have played by a tool."""
    track: Audio | None = None
    if isinstance(part, Video):
        with suppress(OmniError):
            track = part.sound or (part.track() if prompt.toolbox else None)
    return track is not None


def _names(part: MediaPart) -> Sequence[str]:
    """How its row names it."""
    return part.written or (part.name,)


def _with_names(cell: Any, renamed: Mapping[str, Sequence[str]]) -> Any:
    """A copy of a row or a cell, in which each old name has given way to the new ones."""
    if isinstance(cell, Mapping):
        return {key: _with_names(value, renamed) for key, value in cell.items()}
    if isinstance(cell, list):
        return [new for item in cell for new in _in_place_of(item, renamed)]
    return next(iter(_in_place_of(cell, renamed)), None) if isinstance(cell, str) else cell


def _in_place_of(item: Any, renamed: Mapping[str, Sequence[str]]) -> Sequence[Any]:
    if not isinstance(item, str):
        return [_with_names(item, renamed)]
    if item.strip() in renamed:
        return renamed[item.strip()]
    before = _spelt_out(item.strip())
    after = _with_names(before, renamed)
    return [item if after == before else json.dumps(after, ensure_ascii=False, default=str)]


def _spelt_out(text: str) -> Any:
    """The list or object that JSON, Python or numpy writes as this text, as a CSV file needs it. Else None."""
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        unreadable = (SyntaxError, TypeError, ValueError, MemoryError, RecursionError)
        with suppress(*unreadable), warnings.catch_warnings(action="ignore"):  # about backslashes
            return ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", text))
    return None
