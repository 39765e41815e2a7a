"""The progress bar of a run."""

# mypy: disable-error-code="override"
# The hooks name the types that Omni passes, which are narrower than Lightning's.

import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from omni.modules.errors import require
from omni.modules.methods.display import texts
from omni.modules.methods.display.screen import Screen
from omni.modules.types.rollouts import Step

_BAR = "step {n_fmt}/{total_fmt} |{bar}| {desc}, {remaining} left{postfix}"
_LINES = (  # without the drawing, for ever narrower terminals
    "step {n_fmt}/{total_fmt}, {desc}, {remaining} left{postfix}",
    "step {n_fmt}/{total_fmt}, {remaining} left{postfix}",
    "{n_fmt}/{total_fmt}{postfix}",
)
_NARROWEST_BAR = 10
_SMOOTHING = 0.1  # the latest step's share in the estimate of a step's time


class Progress(ProgressBar):
    """Shows a bar over the whole run with the latest figures, and below it the phase of the step or validation.

    A log file gets one line for each step instead.

    Args:
        completions: Show this many of each step's responses, with their prompt and reward.
    """

    def __init__(self, completions: int = 0) -> None:
        super().__init__()
        require(completions >= 0, f"log.completions is {completions}. Give a number of responses, or 0 for none.")
        self.completions = completions
        self._enabled = True
        self._screen: Screen | None = None
        self._total: int | None = None  # of steps, while the run trains
        self._finished = 0
        self._figures = ""
        self._started = 0.0
        self._last_step_ended = 0.0
        self._step_seconds: float | None = None
        self._at_hand: tuple[str, Step, float] | None = None  # the name of the batch, itself, and when it began
        self._backward_passes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_screen": None, "_at_hand": None}

    @property
    def is_enabled(self) -> bool:
        """`LightningModule.print` asks this."""
        return self._enabled

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        text = sep.join(map(str, args))
        if self._screen is not None:
            self._screen.print(text)
        elif self._enabled:
            print(text, file=sys.stdout, flush=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._total = int(trainer.num_training_batches)
        self._finished = trainer.global_step
        self._figures = ""
        self._started = time.monotonic()
        self._last_step_ended = self._started
        self._step_seconds = None
        self._open()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Step, batch_idx: int) -> None:
        self._begin(f"step {trainer.global_step + 1}", batch)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._backward_passes += 1

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Step, batch_idx: int) -> None:
        self._at_hand = None
        seconds = time.monotonic() - self._last_step_ended
        self._last_step_ended += seconds
        self._step_seconds = _SMOOTHING * seconds + (1 - _SMOOTHING) * (self._step_seconds or seconds)
        self._finished = trainer.global_step
        self._figures = texts.figures(pl_module.latest_metrics, "train")
        if self._screen is None:
            return
        if self._screen.is_live:
            self._screen.draw()
        else:
            self.print(self._bar(None))
        for text in texts.completions(batch, self.completions) if self.completions else ():
            self.print(text)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            self.print("Validating before the first step...")
        self._open()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Step, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        batches = sum(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)
        self._begin("validation" if batches == 1 else f"validation, batch {batch_idx + 1}/{batches}", batch)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._at_hand = None
        if self._total is None:
            self._close()
        if trainer.state.fn == "fit" and "time/validation" in pl_module.latest_metrics:
            self.print(f"validation at step {trainer.global_step}: {texts.figures(pl_module.latest_metrics, 'val')}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _begin(self, name: str, batch: Step) -> None:
        self._backward_passes = 0
        self._at_hand = (name, batch, time.monotonic())

    def _bar(self, width: int | None) -> str:
        """Where not all fits, the drawing and then the times give way to the figures."""
        if self._total is None:
            return ""
        values: dict[str, Any] = {
            "n": self._finished,
            "total": self._total,
            "elapsed": 0,
            "prefix": tqdm.format_interval(time.monotonic() - self._started),
            "rate": self._step_seconds and 1 / self._step_seconds,
            "postfix": self._figures,
        }
        lines = [tqdm.format_meter(bar_format=form, **values) for form in _LINES]
        if width is None or width < len(lines[0]) + _NARROWEST_BAR:
            return next((line for line in lines if width is None or len(line) <= width), lines[-1])
        return tqdm.format_meter(bar_format=_BAR, ncols=width, ascii=sys.stdout.encoding.lower() != "utf-8", **values)

    def _activity(self) -> str:
        if (at_hand := self._at_hand) is None:  # read once, since the screen's thread asks
            return ""
        name, step, began = at_hand
        return f"{name}: {texts.phase(step, self._backward_passes)}, {tqdm.format_interval(time.monotonic() - began)}"

    def _open(self) -> None:
        if self._enabled and self._screen is None:
            self._screen = Screen(self._bar, self._activity)

    def _close(self) -> None:
        screen = self._screen
        self._screen = None
        self._at_hand = None
        if screen is not None:
            screen.close()
            if screen.is_live and self._total is not None:
                self.print(self._bar(None))
        self._total = None
