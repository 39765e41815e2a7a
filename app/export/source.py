"""Finds a trained model in the place that the user names: a run folder, or what a stock Lightning Trainer saved."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from omni.app.run.folder import RunFolder
from omni.app.run.origin import as_seen_from_here
from omni.app.run.records import Record
from omni.modules.errors import require
from omni.modules.methods.checkpoint_choice import checkpoints_in, choose_checkpoint, is_checkpoint
from omni.modules.methods.checkpoints import ARGUMENTS, open_checkpoint, stored_arguments
from omni.modules.methods.history import History
from omni.modules.sharding.store import verify


@dataclass(frozen=True)
class SavedModel:
    """A checkpoint, and the settings of the model that it belongs to."""

    # As under `model` in a recipe, with paths that lead to its files from the current folder. A Trainer's checkpoint
    # has the groups of its method, and one of the first release has only `lora` and an empty `policy`.
    model: Record
    checkpoint: Path
    run: RunFolder | None = None  # if it is of `omni fit`


def find_saved(place: Path, step: int | None = None) -> SavedModel:
    """The checkpoint of that step, or the latest. Its weights are verified.

    `place` is a run folder, a Trainer's `lightning_logs/version_N`, the `checkpoints` folder of either, or one
    checkpoint, which is a file or a folder of shards.
    """
    place = place.expanduser()
    require(place.exists(), f"{place} does not exist. Give a run folder, lightning_logs/version_N or a .ckpt file.")
    verify_weights = partial(verify, weights_only=True)
    if run := run_of(place):
        model = as_seen_from_here(run, run.read_whole_config())["model"]
        path = place if is_checkpoint(place) else run.checkpoints()[run.choose_step(step, check=verify_weights)]
        saved = SavedModel(model, path, run)
    else:
        saved = SavedModel({}, place if is_checkpoint(place) else choose_checkpoint(place, step))
    verify_weights(saved.checkpoint)
    outline = open_checkpoint(saved.checkpoint).outline
    if is_checkpoint(place):
        found = History.of_checkpoint(outline).steps
        require(step in (None, found), f"{place} is of step {found}, not of {step}.")
    if run is None:
        return replace(saved, model=stored_arguments(outline))
    if ARGUMENTS not in outline:
        return saved
    # The options may have changed since, and a run that began from an adapter has taken some from that.
    used = outline[ARGUMENTS]
    policy = saved.model["policy"] | {key: used["policy"][key] for key in ("chat_template", "processor_kwargs")}
    groups = {name: used[name] for name in ("lora", "rollout", "shaping", "advantage", "loss") if name in used}
    return replace(saved, model=saved.model | groups | {"policy": policy})


def run_of(place: Path) -> RunFolder | None:
    """The run folder that `place` is or lies in. A Trainer may also save beside a recipe that is called config.yaml."""
    full = place.resolve()
    if is_checkpoint(place):
        run = RunFolder(full.parent.parent)
        return run if run.config_file.is_file() and full in run.checkpoints().values() else None
    run = RunFolder(full.parent if full.name == "checkpoints" else place)
    return run if run.config_file.is_file() and (run.checkpoints() or not checkpoints_in(place)) else None
