"""What the options take from a run that has begun: the identity of its model, and so the commit to load."""

from pathlib import Path

from omni.app.run.folder import RunFolder
from omni.modules.families.identity import BASE_MODEL, Identity, at_stored_commit, is_on_hub
from omni.modules.sharding.store import StoredCheckpoint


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
