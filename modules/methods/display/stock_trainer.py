"""Gives a plain `lightning.Trainer` the display of `omni fit`."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelSummary, RichModelSummary, RichProgressBar, TQDMProgressBar

from omni.modules.methods.display.chatter import silence_chatter
from omni.modules.methods.display.progress import Progress


def adopt(trainer: Trainer) -> None:
    """Put `Progress` in the place of Lightning's default bar, and drop its default table of layers.

    That bar counts epochs, which a run does not have. A bar or a table that differs from the default stays.
    """
    silence_chatter()
    if type(trainer).__module__.startswith("omni."):  # the command adds no defaults, so these would be the user's
        return
    owner: Any = trainer
    kept = [each for each in owner.callbacks if not _is_default(each, (ModelSummary, RichModelSummary))]
    bars = (TQDMProgressBar, RichProgressBar)
    owner.callbacks = [Progress() if _is_default(each, bars) else each for each in kept]


def _is_default(callback: Callback, kinds: tuple[type[Callback], ...]) -> bool:
    return type(callback) in kinds and vars(callback) == vars(type(callback)())
