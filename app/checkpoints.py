"""When checkpoints are written, and which are kept."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from omni.app.metrics_log import MetricsLog
from omni.modules.errors import OmniError, require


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

    def __post_init__(self) -> None:
        require(self.every_n_steps >= 1, "checkpoint.every_n_steps must be at least 1.")
        require(self.keep is None or self.keep >= 1, "checkpoint.keep must be at least 1, or null to keep all.")


def saved_checkpoints(run_folder: Path) -> dict[int, Path]:
    found = ((re.fullmatch(r"step-(\d+)\.ckpt", path.name), path) for path in run_folder.glob("checkpoints/*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


class Checkpoints(Callback):
    """Saves after a step's validation, if it has one: Lightning would not repeat that validation on resume."""

    def __init__(self, run_folder: Path, settings: CheckpointSettings, metrics: MetricsLog) -> None:
        self.run_folder, self.settings, self.metrics = run_folder, settings, metrics
        self._saved_step = 0
        self._checked_monitor = settings.monitor is None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step
        require(
            (trainer.enable_validation and sum(trainer.num_val_batches))
            or not (self.settings.monitor or "").startswith("val/"),
            f"checkpoint.monitor is {self.settings.monitor}, but this run has no validation. Set data.val, or set "
            "checkpoint.monitor to null.",
        )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._save_if_due(trainer)  # before the rollout callback, which the module appends, draws the next prompts

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._check_monitor(pl_module.latest_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save_if_due(trainer)
        self._check_monitor(pl_module.latest_metrics)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due(trainer, is_last=True)

    def _save_if_due(self, trainer: Trainer, is_last: bool = False) -> None:
        step = trainer.global_step
        is_due = is_last or trainer.should_stop or step % self.settings.every_n_steps == 0
        if trainer.sanity_checking or step == self._saved_step or not is_due:
            return
        path = self.run_folder / "checkpoints" / f"step-{step:06d}.ckpt"
        partial = path.with_suffix(".partial")
        try:
            trainer.save_checkpoint(partial, weights_only=False)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise OmniError(
                f"Cannot write {path} ({error}). Earlier checkpoints are intact; free some space."
            ) from error
        if trainer.is_global_zero:
            partial.replace(path)
            self._prune()
        self._saved_step = step

    def _prune(self) -> None:
        saved, settings = saved_checkpoints(self.run_folder), self.settings
        sign = 1 if settings.mode == "max" else -1
        values = {
            record["step"]: sign * value
            for record in self.metrics.read()
            if settings.monitor and (value := record.get(settings.monitor)) is not None
        }
        # A step without the metric ranks last, and a tie goes to the newer.
        ranked = sorted(saved, key=lambda step: (step in values, values.get(step, 0), step), reverse=True)
        for step in set(saved) - {*ranked[: settings.keep], max(saved)}:
            saved[step].unlink()

    def _check_monitor(self, reported: dict[str, float]) -> None:
        """At the first report of its kind, so that a mistyped name does not silently keep the wrong checkpoints."""
        monitor = self.settings.monitor or ""
        is_validation = any(name.startswith("val/") for name in reported)
        if reported and not self._checked_monitor and is_validation == monitor.startswith("val/"):
            require(
                monitor in reported, f"checkpoint.monitor is {monitor}, but the run reports: {', '.join(reported)}."
            )
            self._checked_monitor = True
