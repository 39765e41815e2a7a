"""Which of a run's logged groups fit on the page, with their previews."""

import base64
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from omni.app.run.folder import Run
from omni.app.run.records import Record

_MEDIA_TYPES = {"jpg": "image/jpeg", "mp3": "audio/mpeg"}


def logged_groups(run: Run, budget: float, steps: Collection[int] = ()) -> Record:
    """The groups to show: those of `steps`, or else of steps spread over the run, up to about `budget` bytes."""
    files = {kind: _files(run, kind) for kind in ("train", "val")}
    turns = zip_longest(*([(kind, step) for step in _spread(list(found))] for kind, found in files.items()))
    batches: list[Record] = []
    previews: dict[str, str] = {}
    for kind, step in filter(None, chain.from_iterable(turns)):
        is_wanted = step in steps if steps else budget > 0
        if not is_wanted:
            continue
        groups = [group for group in run.folder.read_rollouts(kind, step) if group.get("rollouts")]
        budget -= files[kind][step].stat().st_size
        for name in {media["preview"] for group in groups for media in _media(group)} - {None, *previews}:
            if address := _inlined(run.folder.previews_folder, name):
                previews[name] = address
                budget -= len(address)
        batches.append({"kind": kind, "step": step, "groups": groups})
    return {
        "batches": sorted((batch for batch in batches if batch["groups"]), key=lambda batch: batch["step"]),
        "left_out": sum(map(len, files.values())) - len(batches),
        "previews": previews,
    }


def _media(group: Record) -> Iterator[Record]:
    """The records of the prompt's media, and of those that its episodes were shown."""
    yield from group.get("media", [])
    for episode in filter(None, (rollout.get("episode") for rollout in group["rollouts"])):
        results = (part for turn in episode["turns"] for result in turn["results"] for part in result["parts"])
        yield from (part for part in (*episode["opening"], *results) if not isinstance(part, str))


def _files(run: Run, kind: str) -> dict[int, Path]:
    """The logs of training or validation, by step. Those beyond the run's step are from before a restart."""
    last = run.step  # which goes through all steps
    return {step: path for step, path in run.folder.rollout_files(kind).items() if step <= last}


def _spread(steps: Sequence[int]) -> Iterator[int]:
    """Orders steps so that wherever one stops, the whole run is covered: the last, the first, then ever finer."""
    yield from dict.fromkeys([*steps[-1:], *steps[:1]])
    gaps = deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if low < (middle := (low + high) // 2) < high:
            yield steps[middle]
            gaps += [(low, middle), (middle, high)]


def _inlined(folder: Path, name: str) -> str | None:
    """A preview as a data URL. Pages get passed around, so a line of the log must not bring in any other file."""
    match = re.fullmatch(r"[\w-]+\.(jpg|mp3)", name)
    if not match or (folder / name).is_symlink() or not (folder / name).is_file():
        return None
    return f"data:{_MEDIA_TYPES[match[1]]};base64,{base64.b64encode((folder / name).read_bytes()).decode()}"
