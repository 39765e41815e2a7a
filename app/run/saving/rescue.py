"""Saving the last whole step after a failure."""

# mypy: disable-error-code="override"
# The hooks name the types that Omni passes, which are narrower than Lightning's.

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer

from omni.app.run.saving.saver import Saver
from omni.app.run.saving.snapshot import Snapshot
from omni.app.run.stops.store_ranks import StoreRanks
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.errors import OmniError, first_line, require
from omni.modules.methods.base import PolicyModule
from omni.modules.sharding.strategy import RowCheckpoints
from omni.modules.sharding.zero import ZeROStrategy
from omni.modules.types.rollouts import Step

log = logging.getLogger(__name__)

_SUFFIX = ".rescued.partial"  # the training thread may still be writing a regular checkpoint


class Rescue(Callback):
    """Keeps a `Snapshot` of the last whole step. It comes before the user's callbacks, which may fail too."""

    def __init__(self, saver: Saver, weights_only: bool) -> None:
        self.snapshot: Snapshot | None = None
        self._saver = saver
        self._weights_only = weights_only

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: PolicyModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        self.snapshot = Snapshot(pl_module, self._weights_only)

    def on_train_batch_start(self, trainer: Trainer, pl_module: PolicyModule, batch: Step, batch_idx: int) -> None:
        if self.snapshot is not None:
            self.snapshot.note_validation()
            self.snapshot.note_callbacks()

    def together(self, ranks: Ranks) -> None:
        """For a failure that all ranks have met, and so for any failure of a single process."""
        self._save(ranks, lambda snapshot: ranks.gather(snapshot.check))

    def beside_training(self, trainer: Trainer, ranks: StoreRanks, own_error: BaseException | None) -> None:
        """For a failure of any of several ranks. The others may be stuck in a collective."""
        if isinstance(own_error, KeyboardInterrupt):  # a second Ctrl-C
            return
        if isinstance(trainer.strategy, RowCheckpoints):
            # If all ranks have met one of Omni's own errors, none is halfway through a collective.
            can_write = isinstance(own_error, OmniError) or not isinstance(trainer.strategy, ZeROStrategy)
            self._save(ranks, partial(_check_all_shards, ranks=ranks, can_write=can_write))
            return
        with suppress(OmniError):  # the first rank holds everything, unless it is gone
            ranks.from_first(partial(self.together, ALONE))

    def _save(self, ranks: Ranks, check: Callable[[Snapshot], object]) -> None:
        """Save the snapshot, if it is unsaved and `check` passes, and say what has come of it."""
        snapshot = self.snapshot
        saver = self._saver
        if snapshot is None or snapshot.step == saver.saved_step or saver.has_given_up:
            return
        tell = log.warning if ranks.index == 0 else log.debug
        try:
            check(snapshot)
            tell("The run has failed. Saving step %d first...", snapshot.step)
            saver.save(snapshot.step, partial(snapshot.write, ranks=ranks), ranks, _SUFFIX)
        except Exception as error:  # the failure that has led here is the one to raise
            tell("Step %d cannot be saved: %s. %s", snapshot.step, first_line(error).rstrip("."), self._way_on())
            return
        tell("Step %d is saved. %s", snapshot.step, self._way_on())
        if snapshot.module.failure is None:
            with suppress(OmniError):  # the next save tries again
                saver.retention.after_saving(snapshot.step, ranks)
        elif len(saver.folder.checkpoints()) > 1:
            tell("It may be unsound, so the earlier checkpoints stay. To go back, branch from one with --ckpt_path.")

    def _way_on(self) -> str:
        folder = self._saver.folder
        step = self._saver.saved_step
        if step not in folder.checkpoints():
            return "The run has no checkpoint."
        if self._weights_only:
            return f"Step {step} can be exported, but not resumed, because of checkpoint.weights_only."
        return f"To go on from step {step}, also with other options: omni fit --config {folder.config_file}"


def _check_all_shards(snapshot: Snapshot, ranks: StoreRanks, can_write: bool) -> None:
    def own_step() -> int:
        snapshot.check()
        require(can_write, "DeepSpeed needs all ranks for that")
        return snapshot.step

    require(set(ranks.roll_call(own_step)) == {snapshot.step}, "another rank had not finished it")
