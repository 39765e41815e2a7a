"""Gives a plain `lightning.Trainer` the display of `omni fit`."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    ModelSummary,
    ProgressBar,
    RichModelSummary,
    RichProgressBar,
    TQDMProgressBar,
)

from omni.modules.methods.display.chatter import silence_chatter
from omni.modules.methods.display.early_stop import early_stop
from omni.modules.methods.display.progress import Progress


def adopt(trainer: Trainer) -> None:
    """Put `Progress` in the place of Lightning's default bar, and drop its default table of layers.

    That bar counts epochs, which a run does not have. A bar or a table that differs from the default stays.
    """
    silence_chatter()
    if type(trainer).__module__.startswith("omni."):  # the command adds no defaults, so these would be the user's
        return
    owner: Any = trainer
    if isinstance(trainer.val_check_interval, int) and trainer.val_check_interval == 1:
        owner.check_val_every_n_epoch = None  # or Lightning's callbacks take it for 1.0, and wait for the run's end
    kept = [each for each in owner.callbacks if not _is_default(each, (ModelSummary, RichModelSummary))]
    bars = (TQDMProgressBar, RichProgressBar)
    owner.callbacks = [Progress() if _is_default(each, bars) else each for each in kept]
    if not any(isinstance(each, _Ending) for each in kept):
        owner.callbacks.append(_Ending())


class _Ending(Callback):
    """Says why a run has ended before its last step, as `omni fit` does."""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if 0 < trainer.max_steps <= trainer.global_step:
            pl_module.warn(f"This Trainer has made its {trainer.max_steps} steps already. To go on, use a new one.")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        own = [each for each in trainer.callbacks if not isinstance(each, Checkpoint | ProgressBar)]
        own = [each for each in own if not type(each).__module__.startswith("omni.")]
        if trainer.progress_bar_callback and (reason := early_stop(trainer, own)):
            pl_module.print(reason)


def _is_default(callback: Callback, kinds: tuple[type[Callback], ...]) -> bool:
    return type(callback) in kinds and vars(callback) == vars(type(callback)())
