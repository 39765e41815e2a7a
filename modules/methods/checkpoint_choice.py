"""Finds the checkpoint that a user means by a folder. Steps count all fits of the weights, as an export's do."""

from pathlib import Path

from omni.modules.errors import OmniError, require
from omni.modules.methods.checkpoints import open_checkpoint
from omni.modules.methods.history import History


def is_checkpoint(place: Path) -> bool:
    """Whether the place is one checkpoint: a file, or a folder of shards."""
    has_shards = (place / "trainer.pt").is_file() or any(place.glob("rank-*.safetensors"))
    return place.is_file() or place.suffix == ".ckpt" or has_shards


def checkpoints_in(folder: Path) -> list[Path]:
    return [*folder.glob("*.ckpt"), *folder.glob("checkpoints/*.ckpt")]


def latest_run_in(folder: Path) -> Path | None:
    """Of a folder such as `runs` or `lightning_logs`, which a user may give in place of one inside it."""
    inside = [*folder.glob("*/config.yaml"), *folder.glob("*/checkpoints"), *folder.glob("*/version_*/checkpoints")]
    return max(inside, key=lambda path: path.stat().st_mtime).parent if inside else None


def choose_checkpoint(folder: Path, step: int | None = None) -> Path:
    """That of the step, or the latest. A Trainer's names need not tell the step, and several trainings may share it."""
    paths = sorted(checkpoints_in(folder), key=lambda path: path.stat().st_mtime)
    if not paths:
        inside = latest_run_in(folder)
        hint = f"Name one inside it, such as {inside}" if inside else "Give a run folder or a .ckpt file"
        raise OmniError(f"{folder} is not a run folder with a checkpoint, nor a Trainer's. {hint}.")
    histories = {path: History.of_checkpoint(open_checkpoint(path).outline) for path in paths}
    known = ", ".join(map(str, sorted({history.steps for history in histories.values()})))
    paths = [path for path in paths if step in (None, histories[path].steps)]
    require(paths, f"{folder} has no checkpoint of step {step}. It has: {known}.")
    chosen = max(reversed(paths), key=lambda path: histories[path].steps)
    rivals = [path for path in paths if not histories[path].leads_to(histories[chosen])]
    if not histories[chosen].fits and histories[paths[-1]].steps < histories[chosen].steps:
        rivals.append(paths[-1])  # the first release did not name its fits, so only the files' times tell
    if rivals:
        earlier, later = (
            f"{path} (step {histories[path].steps})" for path in sorted((chosen, rivals[-1]), key=paths.index)
        )
        raise OmniError(
            f"{folder} holds checkpoints of several trainings: {earlier}, and {later}, which was written later. "
            "Give the path of the one that you mean."
        )
    return chosen
