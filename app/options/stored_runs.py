"""What the options take from a run that has begun: where its files are now, and the commit of its model."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from omni.app.run.folder import RunFolder
from omni.app.run.origin import as_seen_from_here, is_same_place, was_pointed_elsewhere
from omni.app.run.records import flatten, read_config
from omni.modules.families.identity import BASE_MODEL, Identity, at_stored_commit, is_on_hub
from omni.modules.sharding.store import StoredCheckpoint

_RUN_FOLDER = "trainer.default_root_dir"


def with_found_paths(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, with flags after each run's configuration that correct the paths in it."""
    for flag, argument in zip(["", *arguments], arguments, strict=False):
        yield argument
        if flag in ("--config", "-c") and _is_of_a_run(file := Path(argument)):
            yield from _corrections(file)


def base_model_of(folder: RunFolder) -> Identity | None:
    """As the run's latest checkpoint has it. None without one, and for a run of the first release."""
    step = folder.latest_whole_step(warn=False)
    return None if step is None else StoredCheckpoint(folder.checkpoints()[step]).outline.get(BASE_MODEL)


def model_to_load(name: str, folder: RunFolder, checkpoint: Path | None) -> str:
    """`name`, unless that model has changed on the hub since the run of this checkpoint, or of this folder, began."""
    if not is_on_hub(name):
        return name
    stored = StoredCheckpoint(checkpoint).outline.get(BASE_MODEL) if checkpoint else base_model_of(folder)
    return at_stored_commit(name, stored)


def _corrections(file: Path) -> Iterator[str]:
    folder = RunFolder(file.parent)
    stored = read_config(file)
    before = flatten(stored)
    for key, value in flatten(as_seen_from_here(folder, stored)).items():
        if value != before[key]:
            text = yaml.safe_dump(value, default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf)
            yield f"--{key}={value if isinstance(value, str) else text}"
    is_edited = file == folder.config_file and was_pointed_elsewhere(folder, stored)
    if not is_edited and not is_same_place(str(before[_RUN_FOLDER]), folder.path):
        yield f"--{_RUN_FOLDER}={folder.path}"


def _is_of_a_run(file: Path) -> bool:
    folder = RunFolder(file.parent)
    has_trained = folder.metrics_file.exists() or folder.checkpoints_folder.exists()
    if not (has_trained and re.fullmatch(r"config(\.\d+)?\.yaml", file.name)):
        return False
    return {"format_version", _RUN_FOLDER} <= flatten(read_config(file)).keys()  # as no recipe has
