"""What a run shows in the terminal."""

# mypy: disable-error-code="override"
# The hooks name the types that Omni passes, which are narrower than Lightning's.

import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from omni.app.run.records import Record
from omni.modules.methods.base import PolicyModule
from omni.modules.types.rollouts import Step

_BAR = "step {n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left{postfix}"


class Progress(ProgressBar):
    """Shows one bar over the whole run on a terminal, and prints one line for each step into a log file."""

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

    def on_validation_start(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        if trainer.sanity_checking:
            self.print("Validating before the first step...")

    def on_train_start(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        if self._enabled:
            self._bar = tqdm(
                total=trainer.num_training_batches,
                initial=trainer.global_step,
                bar_format=_BAR if sys.stdout.isatty() else _BAR.replace(" |{bar}|", ","),
                file=sys.stdout if sys.stdout.isatty() else io.StringIO(),  # the bar then only keeps the time
                dynamic_ncols=sys.stdout.isatty(),
                mininterval=0,
                smoothing=0.1,
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: PolicyModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(_scores(pl_module.latest_metrics, "train"), refresh=False)
            self._bar.update()
            if not sys.stdout.isatty():
                self.print(self._bar)

    def on_validation_end(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        if trainer.state.fn == "fit" and "time/validation" in pl_module.latest_metrics:
            self.print(f"validation at step {trainer.global_step}: {_scores(pl_module.latest_metrics, 'val')}")

    def on_train_end(self, trainer: Trainer, pl_module: PolicyModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: PolicyModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def before_and_after(records: Sequence[Record]) -> str | None:
    """Compare the validation before the first step with the last one, if the run has both."""
    validations = [record for record in records if "time/validation" in record]
    if len(validations) < 2 or validations[0].get("step") != 0:
        return None
    first, *_, last = validations
    lines = []
    for name in _headline(last, "val"):
        before = first.get(f"val/{name}")
        after = last.get(f"val/{name}")
        if isinstance(before, int | float) and isinstance(after, int | float):  # one that was not finite is null
            lines.append(f"Held-out {name}: {before:.3f} before, {after:.3f} after {last.get('step')} steps")
    return "\n".join(lines)


def _scores(metrics: Mapping[str, float], prefix: str) -> str:
    shown = [
        f"{name} {metrics[key]:.3f}" for name in _headline(metrics, prefix) if (key := f"{prefix}/{name}") in metrics
    ]
    if share := metrics.get(f"{prefix}/no_answer_fraction"):
        shown.append(f"no answer {share:.3f}")
    return ", ".join(shown)


def _headline(metrics: Mapping[str, float], prefix: str) -> tuple[str, ...]:
    """The names of the metrics worth a glance. Supervised fine-tuning has no reward."""
    return ("reward", "accuracy") if f"{prefix}/reward" in metrics else ("loss",)
