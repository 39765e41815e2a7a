"""Long videos, which are decoded, processed and encoded one run of frames at a time."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from omni.modules.encoding.refusals import processing
from omni.modules.families.family import Family
from omni.modules.families.frames import frame_pixels
from omni.modules.policy.policy import Policy
from omni.modules.types.prompts import Video
from omni.modules.types.rollouts import Media


class Run(NamedTuple):
    """Some consecutive ones of the frames that the model sees. The tower takes them in one call."""

    indices: tuple[int, ...]
    size: tuple[int, int]  # of the clip's first frame, to which all others are scaled


@dataclass(frozen=True)
class Clip:
    """A long video whose tokens are known, though only its first frame has been decoded."""

    video: Video
    text: str  # what replaces its placeholder
    runs: tuple[Run, ...]


@dataclass
class Help:
    """What a home holds for its prompts with long clips, from their first try until they are encoded."""

    # By a clip's digest, those of its runs that have been encoded. A clip is here once it has had its help.
    runs: dict[str, dict[int, Media]] = field(default_factory=dict)
    media: dict[Hashable, Media] = field(default_factory=dict)  # all that is finished, by its key in the feature cache


class HelpWanted(Exception):
    """A prompt fits the context, and waits for other ranks to encode runs of these clips."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        super().__init__()
        self.clips = clips


class Clips:
    """An encoder's way with long videos. By itself it encodes all their runs; `sharing` brings it other ranks' help."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._family = policy.family
        self._help: Help | None = None
        self._shared: Sequence[Video] = ()

    def plan(self, video: Video) -> Clip | None:
        """None for a video that goes through the tower whole: a short one, or any of a family that has no runs."""
        length = self._family.frames_per_run
        if length is None or self._family.settings.video_frames <= length or _overrides_whole_videos(self._family):
            return None
        with processing():
            if video.timing()[0] <= length:
                return None
            text, indices, size = self._family.plan_video(video)
        starts = range(0, len(indices), length)
        return Clip(video, text, tuple(Run(tuple(indices[start : start + length]), size) for start in starts))

    def process_run(self, video: Video, run: Run) -> Media:
        with processing():
            return self._family.process_frames(frame_pixels(video, run.indices, run.size))

    @torch.no_grad()
    def encode_run(self, video: Video, run: Run) -> Media:
        """A run with its features. It keeps its pixels only if later passes run the tower again."""
        media = self.process_run(video, run)
        features = self._policy.run_tower(media).cpu()
        return replace(media, text="", inputs=media.inputs if self._policy.trains_towers else {}, features=features)

    def encode(self, clip: Clip) -> tuple[Media, ...]:
        """The clip as one `Media`. If towers are trained it is one for each run, which every pass then takes by itself.

        Runs that have not arrived are encoded now. So one on which another rank has failed raises its error here, as it
        would in a single process.
        """
        encoded = {} if self._help is None else self._help.runs.setdefault(clip.video.digest(), {})
        for number, run in enumerate(clip.runs):
            if number not in encoded:
                encoded[number] = self.encode_run(clip.video, run)
        first, *later = (encoded[number] for number in range(len(clip.runs)))
        if self._policy.trains_towers:
            return (replace(first, text=clip.text), *later)
        encoded.clear()
        features = torch.cat([run.features for run in (first, *later) if run.features is not None])
        return (replace(first, text=clip.text, features=features),)

    @contextmanager
    def helped(self, held: Help, shared: Sequence[Video]) -> Iterator[None]:
        """Within this block, encoding raises `HelpWanted` before it begins on a long one of the `shared` videos."""
        self._help = held
        self._shared = shared
        try:
            yield
        finally:
            self._help = None
            self._shared = ()

    def ask_for_help(self, clips: Iterable[Clip]) -> None:
        """Raise `HelpWanted` for those that other ranks can help with, unless they have done so."""
        if self._help is None:
            return
        shared = (clip for clip in clips if len(clip.runs) > 1 and clip.video in self._shared)
        if wanted := [clip for clip in shared if clip.video.digest() not in self._help.runs]:
            raise HelpWanted(wanted)

    def keep(self, key: Hashable, media: Media) -> None:
        """Hold a prompt's media for its next try. The feature cache may be too small for them, or off."""
        if self._help is not None:
            self._help.media[key] = media

    def kept(self, key: Hashable) -> Media | None:
        return None if self._help is None else self._help.media.get(key)


def _overrides_whole_videos(family: Family) -> bool:
    """Whether a subclass has its own `process_video` or `features`, which its inherited plan would pass by."""
    for names in map(vars, type(family).__mro__):
        if "plan_video" in names:
            return False
        if "process_video" in names or "features" in names:
            return True
    return False
