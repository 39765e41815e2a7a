"""When checkpoints are written, and which are kept."""

import logging
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from omni.app.run.metrics_log import MetricsLog
from omni.app.run.stopping import Stopped, StopRequests, parse_duration
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines.server.client import ServerLost
from omni.modules.errors import OmniError, require
from omni.modules.sharding.store import StoredCheckpoint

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
    """One more than `keep` is there while the next is written, and ranking keeps the latest beside the best."""
    return keep + 1 + bool(monitor)


def saved_checkpoints(run_folder: Path) -> dict[int, Path]:
    found = ((re.fullmatch(r"step-(\d+)\.ckpt", path.name), path) for path in run_folder.glob("checkpoints/*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def latest_whole_checkpoint(run_folder: Path, warn: bool = True) -> int | None:
    for step, path in reversed(saved_checkpoints(run_folder).items()):
        if not (fault := _fault(path)):
            return step
        if warn:
            log.warning("%s It is passed over.", fault)
    return None


def _fault(checkpoint: Path) -> str | None:
    try:
        StoredCheckpoint(checkpoint)
    except OmniError as error:
        return str(error)
    return None


class Checkpoints(Callback):
    """Saves after a step's validation, if it has one: Lightning would not repeat that validation on resume."""

    def __init__(self, run_folder: Path, settings: CheckpointSettings, metrics: MetricsLog) -> None:
        self.run_folder, self.settings, self.metrics = run_folder, settings, metrics
        self.stop_requests = StopRequests(parse_duration(settings.must_save_by, "checkpoint.must_save_by"))
        self._saved_step, self._has_started = 0, False
        self._checked_monitor = settings.monitor is None

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop_requests.listen()  # Lightning has just installed its own handlers

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._saved_step, self._has_started = trainer.global_step, True
        validates = trainer.enable_validation and sum(trainer.num_val_batches) > 0
        require(
            validates or not (self.settings.monitor or "").startswith("val/"),
            f"checkpoint.monitor is {self.settings.monitor}, but this run has no validation. Set data.val, or set "
            "checkpoint.monitor to null.",
        )
        if validates and (monitor := self.settings.monitor or "").startswith("val/"):
            sources = ["", *(f"{source.name}/" for source in trainer.datamodule.val_rows.sources)]  # type: ignore[attr-defined]
            known = [f"val/{source}{name}" for source in sources for name in pl_module.val_metrics]
            require(monitor in known, f"checkpoint.monitor is {monitor}, but the run reports: {', '.join(known)}.")
        self.stop_requests.listen()
        self.stop_requests.on_signal = lambda: setattr(pl_module, "stop_requested", True)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # This comes before the rollout callback, which the module appends, draws the next prompts.
        self._save_if_due(trainer)
        reasons = [reason for reason in pl_module.ranks.gather(self.stop_requests.before_step) if reason]
        if reasons:
            self._save_if_due(trainer, is_last=True)
            raise Stopped(reasons[0], trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._check_monitor(pl_module.latest_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save_if_due(trainer)
        self._check_monitor(pl_module.latest_metrics)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer, is_last=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop_requests.stop_listening()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.stop_requests.stop_listening()
        if isinstance(exception, ServerLost) and self._has_started:  # all ranks raise it, between two steps
            self._save_if_due(trainer, is_last=True)
            signals = Ranks(trainer.global_rank, trainer.world_size).gather(lambda: self.stop_requests.received)
            if any(signals):  # preemption ends the servers too
                exception.__cause__ = Stopped(next(filter(None, signals)), trainer.global_step)

    def _save_if_due(self, trainer: Trainer, is_last: bool = False) -> None:
        step = trainer.global_step
        is_due = is_last or trainer.should_stop or step % self.settings.every_n_steps == 0
        if trainer.sanity_checking or step == self._saved_step or not is_due:
            return
        path = self.run_folder / "checkpoints" / f"step-{step:06d}.ckpt"
        partial = path.with_suffix(".partial")
        with self.stop_requests.saving():
            self._on_first_rank(trainer, self._remove_partials)
            try:
                Ranks(trainer.global_rank, trainer.world_size).gather(lambda: self._write(trainer, partial))
            except OmniError as error:
                self._on_first_rank(trainer, self._remove_partials)  # the others wait, or they would end this one
                raise OmniError(f"Cannot write {path} ({error}). Earlier checkpoints are intact.") from error
            self._on_first_rank(trainer, lambda: self._publish(partial, path, step))
        self._saved_step = step

    def _write(self, trainer: Trainer, partial: Path) -> None:
        try:
            trainer.save_checkpoint(partial, weights_only=self.settings.weights_only)
        except OmniError:
            trainer.strategy.barrier()  # where ranks that had nothing to write are waiting
            raise

    def _on_first_rank(self, trainer: Trainer, work: Callable[[], None]) -> None:
        Ranks(trainer.global_rank, trainer.world_size).gather(work if trainer.is_global_zero else lambda: None)

    def _remove_partials(self) -> None:
        for path in self.run_folder.glob("checkpoints/step-*.partial"):
            _remove(path)

    def _publish(self, partial: Path, path: Path, step: int) -> None:
        _remove(path)  # one that was passed over as torn
        partial.rename(path)
        settings = self.settings
        saved = {other: file for other, file in saved_checkpoints(self.run_folder).items() if not _fault(file)}
        sign = 1 if settings.mode == "max" else -1
        values = {
            record["step"]: sign * value
            for record in self.metrics.read()
            if settings.monitor and (value := record.get(settings.monitor)) is not None
        }
        # A step without the metric ranks last, and a tie goes to the newer.
        ranked = sorted(saved, key=lambda other: (other in values, values.get(other, 0), other), reverse=True)
        for other in set(saved) - {*ranked[: settings.keep], step}:
            _remove(saved[other].rename(saved[other].with_suffix(".partial")))

    def _check_monitor(self, reported: dict[str, float]) -> None:
        """At the first report of its kind, so that a mistyped name does not silently keep the wrong checkpoints."""
        monitor = self.settings.monitor or ""
        is_validation = any(name.startswith("val/") for name in reported)
        if reported and not self._checked_monitor and is_validation == monitor.startswith("val/"):
            require(
                monitor in reported, f"checkpoint.monitor is {monitor}, but the run reports: {', '.join(reported)}."
            )
            self._checked_monitor = True


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
