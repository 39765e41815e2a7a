"""Shares the runs of long clips out over the ranks, and brings their features to the homes that need them.

Every rank has the prompts, so it reads a clip from its own copy of the row. Only a list of frames is sent to it.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.clips import Clip, Clips, Help, Run
from omni.modules.errors import OmniError
from omni.modules.types.prompts import Prompt, Video, media_parts
from omni.modules.types.rollouts import Media

_MOST_PARCELS = 8  # runs that a rank sends, and that it receives, in one exchange


class WantedClip(NamedTuple):
    """A `Clip` as the other ranks learn of it."""

    digest: str
    place: int  # among its prompt's `shared_videos`
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Waiting:
    """What a home gives out in place of a prompt's outline, while the prompt waits for runs of its clips."""

    home: int
    clips: tuple[WantedClip, ...]

    @classmethod
    def of(cls, prompt: Prompt, home: int, clips: Sequence[Clip]) -> "Waiting":
        videos = shared_videos(prompt)
        return cls(home, tuple(WantedClip(clip.video.digest(), videos.index(clip.video), clip.runs) for clip in clips))


class Job(NamedTuple):
    """One run to encode, and who needs it."""

    video: Video
    digest: str
    number: int  # of the run within its clip
    run: Run
    homes: tuple[int, ...]


def shared_videos(prompt: Prompt) -> list[Video]:
    """Those that any rank can decode. A download is left to its home, so that it is fetched once."""
    return [part for part in media_parts(prompt.messages) if isinstance(part, Video) and not part.is_download]


def choose_ranks(homes: Sequence[int], count: int) -> list[int]:
    """Which of `count` ranks encodes each run, given the run's home.

    A home keeps an even share of all runs, since those need not travel. The rest go to the least busy ranks.
    """
    share = math.ceil(len(homes) / count)
    loads = [0] * count
    chosen = list(homes)
    spare = []
    for index, home in enumerate(homes):
        if loads[home] < share:
            loads[home] += 1
        else:
            spare.append(index)
    for index in spare:
        chosen[index] = loads.index(min(loads))
        loads[chosen[index]] += 1
    return chosen


def encode_shared(waiting: Sequence[tuple[Prompt, Waiting]], clips: Clips, held: Help, ranks: Ranks) -> None:
    """Encode the runs that these prompts wait for, and put them into what their homes hold. All ranks call it alike."""
    jobs = _jobs(waiting)
    for job in jobs:
        if ranks.index in job.homes:
            held.runs.setdefault(job.digest, {})
    damaged: set[str] = set()
    for turn in _turns(jobs, choose_ranks([job.homes[0] for job in jobs], ranks.count)):
        encoded: dict[int, Media] = {}
        if (index := turn.get(ranks.index)) is not None and jobs[index].digest not in damaged:
            try:
                encoded[index] = clips.encode_run(jobs[index].video, jobs[index].run)
            except OmniError:  # the home misses the run, tries it itself, and reports the row
                damaged.add(jobs[index].digest)
        if any(jobs[index].homes != (rank,) for rank, index in turn.items()):
            encoded = ranks.send(encoded, lambda index: jobs[index].homes)
        for index, media in encoded.items():
            held.runs[jobs[index].digest][jobs[index].number] = media


def _jobs(waiting: Sequence[tuple[Prompt, Waiting]]) -> list[Job]:
    """A clip that several prompts have is encoded once for all their homes, as far as one exchange can serve them."""
    found: dict[str, tuple[Video, tuple[Run, ...]]] = {}
    homes: dict[str, list[int]] = {}
    for prompt, request in waiting:
        for clip in request.clips:
            found.setdefault(clip.digest, (shared_videos(prompt)[clip.place], clip.runs))
            if request.home not in homes.setdefault(clip.digest, []):
                homes[clip.digest].append(request.home)
    return [
        Job(video, digest, number, run, tuple(homes[digest][start : start + _MOST_PARCELS]))
        for digest, (video, runs) in found.items()
        for start in range(0, len(homes[digest]), _MOST_PARCELS)
        for number, run in enumerate(runs)
    ]


def _turns(jobs: Sequence[Job], chosen: Sequence[int]) -> list[Mapping[int, int]]:
    """The job of each rank in each turn. An exchange ends a turn, so its size does not grow with the number of jobs."""
    turns: list[dict[int, int]] = []
    arrivals: list[Counter[int]] = []  # at each home, in each turn
    for index, (job, rank) in enumerate(zip(jobs, chosen, strict=True)):
        others = [home for home in job.homes if home != rank]
        free = (number for number, turn in enumerate(turns) if rank not in turn)
        fitting = (number for number in free if all(arrivals[number][home] < _MOST_PARCELS for home in others))
        number = next(fitting, len(turns))
        if number == len(turns):
            turns.append({})
            arrivals.append(Counter())
        turns[number][rank] = index
        arrivals[number].update(others)
    return list(turns)
