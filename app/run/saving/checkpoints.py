"""When checkpoints are written, and which are kept."""

# mypy: disable-error-code="override"
# The hooks name the types that Omni passes, which are narrower than Lightning's.

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer

from omni.app.run.folder import RunFolder
from omni.app.run.saving.last_step import LastWholeStep, Snapshot
from omni.app.run.saving.retention import Retention
from omni.app.run.stops.stopping import DEADLINE, Stopped, StopRequests, parse_duration
from omni.app.run.stops.store_ranks import StoreRanks
from omni.datamodules import PromptDataModule
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.engines.server.client import ServerLost
from omni.modules.errors import CannotWrite, OmniError, first_line, require
from omni.modules.methods.base import PolicyModule
from omni.modules.sharding.strategy import RowCheckpoints
from omni.modules.sharding.zero import ZeROStrategy
from omni.modules.types import Metrics
from omni.modules.types.rollouts import Step

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    """When checkpoints are written, and which are kept."""

    every_n_steps: int = 10
    """Steps between checkpoints. The last step is always saved."""
    keep: int | None = 2
    """How many to keep: the best by `monitor` plus the latest, or without it the newest. Null keeps all."""
    monitor: str | None = None
    """The metric that ranks checkpoints, such as `val/accuracy`."""
    mode: Literal["max", "min"] = "max"
    """Whether a high or a low value of it is best."""
    weights_only: bool = False
    """Leave out the optimizer state: a third of the size, enough to export but not to resume."""
    must_save_by: str | None = None
    """Save and stop before this much time, such as `3h45m`, has passed since the job started."""

    def __post_init__(self) -> None:
        require(self.every_n_steps >= 1, "checkpoint.every_n_steps must be at least 1.")
        require(self.keep is None or self.keep >= 1, "checkpoint.keep must be at least 1, or null to keep all.")
        parse_duration(self.must_save_by, "checkpoint.must_save_by")


def most_checkpoints_on_disk(keep: int, monitor: str | None) -> int:
    """How many checkpoints a run holds at once: those it keeps, the one it writes, and the latest beside the best."""
    return keep + 1 + bool(monitor)


class Checkpoints(Callback):
    """Saves between two steps, and stops the run there if a signal or the deadline asks for it.

    A step is saved after its validation, if it has one, because Lightning would not repeat that validation on resume.
    Without one, it is saved at the start of the next step, when Lightning has finished counting it.
    After a failure, it saves what `last_step` holds. That callback must be among the trainer's too.
    """

    def __init__(self, folder: RunFolder, settings: CheckpointSettings, data: PromptDataModule) -> None:
        self._folder = folder
        self._settings = settings
        self._data = data
        self._stop_requests = StopRequests(parse_duration(settings.must_save_by, DEADLINE))
        self._retention = Retention(folder, settings.keep, settings.monitor, settings.mode)
        self.last_step = LastWholeStep(settings.weights_only)
        self._saved_step: int | None = None  # None until training starts
        self._is_monitor_checked = settings.monitor is None
        # Set if the servers were lost after a signal. Preemption ends them too, and that is a stop, not a failure.
        self.preemption: Stopped | None = None

    def on_sanity_check_start(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        self._stop_requests.listen()  # Lightning has just installed its own handlers

    def on_validation_start(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        if self._saved_step is None:  # it may be one that a resumed run owes
            self._stop_requests.listen()

    def on_train_start(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        self._saved_step = trainer.global_step
        if (monitor := self._settings.monitor or "").startswith("val/"):
            require(
                trainer.enable_validation and sum(trainer.num_val_batches) > 0,
                f"checkpoint.monitor is {monitor}, but this run has no validation. Set data.val, or set "
                "checkpoint.monitor to null.",
            )
            sources = ["", *(f"{source.name}/" for source in self._data.val_rows.sources)]
            known = [f"val/{source}{name}" for source in sources for name in pl_module.val_metrics]
            is_part = monitor.startswith(
                tuple(f"val/{source}reward/" for source in sources)
            )  # checked once it is graded
            require(
                is_part or monitor in known,
                f"checkpoint.monitor is {monitor}, but the run reports: {', '.join(known)}.",
            )

        def stop_waiting_for_servers() -> None:
            pl_module.stop_requested = True

        self._stop_requests.listen(stop_waiting_for_servers)

    def on_train_batch_start(self, trainer: Trainer, pl_module: PolicyModule, batch: Step, batch_idx: int) -> None:
        # Lightning calls the module's own callbacks last. Were that to change, a resumed run would skip prompts.
        assert not batch.taken, "A checkpoint must be saved before the next step's prompts are drawn."
        self._save_if_due(pl_module)
        if reason := _first_reason(pl_module, self._stop_requests.before_step):
            self._save_if_due(pl_module, is_last=True)
            raise Stopped(reason, trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: PolicyModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        self._check_monitor(pl_module.latest_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        self._save_if_due(pl_module)
        self._check_monitor(pl_module.latest_metrics)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        self._save_if_due(pl_module, is_last=True)

    def teardown(self, trainer: Trainer, pl_module: PolicyModule, stage: str) -> None:
        self._stop_requests.stop_listening()

    def on_train_end(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        self._stop_requests.stop_listening()

    def on_exception(self, trainer: Trainer, pl_module: PolicyModule, exception: BaseException) -> None:
        """Other failures of one of several ranks come to `rescue_beside_training`."""
        is_lost = isinstance(exception, ServerLost) and self._saved_step is not None  # all ranks raise it
        try:
            if is_lost or (trainer.world_size == 1 and not isinstance(exception, KeyboardInterrupt)):
                self._rescue(pl_module.ranks, lambda snapshot: pl_module.ranks.gather(snapshot.check))
        finally:
            self._stop_requests.stop_listening()
        if is_lost and (signal_name := _first_reason(pl_module, lambda: self._stop_requests.received)):
            self.preemption = Stopped(signal_name, trainer.global_step)

    def rescue_beside_training(self, trainer: Trainer, ranks: StoreRanks, own_error: BaseException | None) -> None:
        """Save the last whole step after a failure of any rank. The others may be stuck in a collective."""
        if isinstance(own_error, KeyboardInterrupt):  # a second Ctrl-C
            return
        if not isinstance(trainer.strategy, RowCheckpoints):  # the first rank holds everything
            with suppress(OmniError):
                ranks.from_first(lambda: self._rescue(ALONE, Snapshot.check))
            return

        def own_step() -> int:
            snapshot = self.last_step.snapshot
            if snapshot is None:
                raise OmniError("another rank had not finished it")
            snapshot.check()
            # If all ranks have met one of Omni's own errors, none is halfway through a collective.
            can_gather = isinstance(own_error, OmniError)
            require(can_gather or not isinstance(trainer.strategy, ZeROStrategy), "DeepSpeed needs all ranks for that")
            return snapshot.step

        def agree(snapshot: Snapshot) -> None:
            require(set(ranks.roll_call(own_step)) == {snapshot.step}, "another rank had not finished it")

        self._rescue(ranks, agree)

    def _rescue(self, ranks: Ranks, check: Callable[[Snapshot], object]) -> None:
        """Save the last whole step, if it is unsaved and `check` passes, and say where the run will go on."""
        snapshot = self.last_step.snapshot
        if snapshot is None:
            return
        try:
            check(snapshot)
            self._save(snapshot.step, lambda path: snapshot.write(path, ranks), ranks)
            outcome = f"Step {snapshot.step} is saved."
        except Exception as error:  # the failure that has led here is the one to raise
            outcome = f"Step {snapshot.step} cannot be saved: {first_line(error).rstrip('.')}."
        if ranks.index == 0 and self._saved_step in self._folder.checkpoints():
            command = f"omni fit --config {self._folder.config_file}"
            log.warning("%s To go on from step %d, also with other options: %s", outcome, self._saved_step, command)
        elif ranks.index == 0:
            log.warning("%s The run has no checkpoint. A lower checkpoint.every_n_steps loses less.", outcome)

    def _save_if_due(self, module: PolicyModule, is_last: bool = False) -> None:
        step = module.global_step
        is_due = is_last or module.trainer.should_stop or step % self._settings.every_n_steps == 0
        if self._saved_step in (None, step) or not is_due:
            return
        with self._stop_requests.saving():
            self._save(step, partial(self._write, module.trainer), module.ranks)

    def _save(self, step: int, write: Callable[[Path], None], ranks: Ranks) -> None:
        """Write the checkpoint under another name, give it its own, and remove those that are no longer to be kept."""
        self.last_step.snapshot = None  # a save that fails is not tried again
        ranks.from_first(self._folder.remove_partial_checkpoints)
        try:
            ranks.gather(lambda: write(self._folder.checkpoint_path(step, ".partial")))
            ranks.from_first(lambda: self._folder.publish_checkpoint(step))
        except OmniError as error:
            # The other ranks wait for this, because their leaving would end the first.
            ranks.from_first(self._folder.remove_partial_checkpoints)
            cause = error.strerror if isinstance(error, CannotWrite) else error
            raise OmniError(
                f"Cannot write {self._folder.checkpoint_path(step)} ({cause}). Earlier checkpoints are intact. If the "
                "disk is full, make room, and run the same command again."
            ) from error
        self._saved_step = step
        self._retention.after_saving(step, ranks)

    def _write(self, trainer: Trainer, path: Path) -> None:
        try:
            trainer.save_checkpoint(path, self._settings.weights_only)
        except OmniError:
            trainer.strategy.barrier()  # where ranks that had nothing to write are waiting
            raise

    def _check_monitor(self, reported: Metrics) -> None:
        """Refuse a mistyped name at the first report of its kind, or the wrong checkpoints would be kept in silence."""
        monitor = self._settings.monitor or ""
        is_validation = any(name.startswith("val/") for name in reported)
        if reported and not self._is_monitor_checked and is_validation == monitor.startswith("val/"):
            if monitor not in reported:
                self.last_step.snapshot = None  # saving it would remove checkpoints by that name
                raise OmniError(f"checkpoint.monitor is {monitor}, but the run reports: {', '.join(reported)}.")
            self._is_monitor_checked = True


def _first_reason(module: PolicyModule, reason_to_stop: Callable[[], str | None]) -> str | None:
    """Ask every rank for its reason to stop. All get the same answer, so that they stop together."""
    return next(filter(None, module.ranks.gather(reason_to_stop)), None)
