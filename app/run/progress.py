"""What a run shows in the terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

_BAR = "step {n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left{postfix}"


class Progress(ProgressBar):
    """One bar over the whole run on a terminal; one line per step in a log file."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._enabled:
            tqdm.write(" ".join(map(str, args)), file=sys.stdout)
            sys.stdout.flush()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            self.print("Validating before the first step...")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled:
            self._bar = tqdm(
                total=trainer.num_training_batches,
                initial=trainer.global_step,
                bar_format=_BAR if sys.stdout.isatty() else _BAR.replace(" |{bar}|", ","),
                file=sys.stdout if sys.stdout.isatty() else _Nowhere(),
                dynamic_ncols=sys.stdout.isatty(),
                mininterval=0,
                smoothing=0.1,
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(_scores(pl_module.latest_metrics, "train"), refresh=False)
            self._bar.update()
            if not sys.stdout.isatty():
                self.print(self._bar)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and "time/validation" in pl_module.latest_metrics:
            self.print(f"validation at step {trainer.global_step}: {_scores(pl_module.latest_metrics, 'val')}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Nowhere:
    def write(self, text: str) -> None:
        """The bar still keeps the time; its text is printed as whole lines instead."""

    def flush(self) -> None: ...


def before_and_after(records: Sequence[Mapping[str, Any]]) -> str | None:
    validations = [record for record in records if "time/validation" in record]
    if len(validations) < 2 or validations[0]["step"] != 0:
        return None
    first, last = validations[0], validations[-1]
    return "\n".join(
        f"Held-out {name}: {first[key]:.3f} before, {last[key]:.3f} after {last['step']} steps"
        for name in _headline(last, "val")
        if (key := f"val/{name}") in first and key in last
    )


def _scores(metrics: Mapping[str, float], prefix: str) -> str:
    return ", ".join(
        f"{name} {metrics[key]:.3f}" for name in _headline(metrics, prefix) if (key := f"{prefix}/{name}") in metrics
    )


def _headline(metrics: Mapping[str, float], prefix: str) -> tuple[str, ...]:
    return ("reward", "accuracy") if f"{prefix}/reward" in metrics else ("loss",)
