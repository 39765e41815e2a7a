"""Puts a checkpoint into the run folder, on all ranks together."""

from collections.abc import Callable
from pathlib import Path

from omni.app.run.folder import RunFolder
from omni.app.run.saving.retention import Retention
from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import CannotWrite, OmniError


class Saver:
    """Serves the regular saves of a run, and the one after a failure."""

    def __init__(self, folder: RunFolder, retention: Retention) -> None:
        self.folder = folder
        self.retention = retention
        self.saved_step: int | None = None  # or the one at which training began. None until then.
        self.has_given_up = False  # then not even a failure saves

    def save(self, step: int, write: Callable[[Path], None], ranks: Ranks, suffix: str = ".partial") -> None:
        """Have each rank `write` to a path that ends in `suffix`, and then give the checkpoint its name."""
        ranks.from_first(self.folder.remove_partial_checkpoints)
        try:
            ranks.gather(lambda: write(self.folder.checkpoint_path(step, suffix)))
            ranks.from_first(lambda: self.folder.publish_checkpoint(step, suffix))
        except OmniError as error:
            self.has_given_up = True
            # The other ranks wait for this, because their leaving would end the first.
            ranks.from_first(self.folder.remove_partial_checkpoints)
            cause = error.strerror if isinstance(error, CannotWrite) else error
            raise OmniError(
                f"Cannot write {self.folder.checkpoint_path(step)} ({cause}). Earlier checkpoints are intact. If the "
                "disk is full, make room, and run the same command again."
            ) from error
        self.saved_step = step
