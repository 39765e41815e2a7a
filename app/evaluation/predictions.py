"""Validation that keeps every response: `omni validate`, with several samples per prompt and a file."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer

from omni.app.cli import OmniCLI
from omni.app.run import formats
from omni.app.run.records import Record, read_records
from omni.app.run.rollout_log import rollout_record
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt
from omni.modules.types.rollouts import Group, Step

log = logging.getLogger(__name__)

PREDICTIONS = "predictions.jsonl"


class Evaluation(OmniCLI):
    """Reads the options of `omni fit` when it is made, and loads the model only in `predict`."""

    def __init__(self, arguments: Sequence[str], samples: int, check: Callable[[Record], None]) -> None:
        self._samples, self._check = samples, check
        super().__init__(["validate", *arguments])

    def before_instantiate_classes(self) -> None:
        options = self.options
        if options.method == "sft":  # its checkpoints load into the module that generates
            options.method = "grpo"
        # They belong to the training run: a logger would add to its curves, and a limit would leave rows out.
        options.trainer.logger = False
        options.trainer.callbacks = options.trainer.limit_val_batches = None
        require(
            self._samples == 1 or options.model.rollout.val_temperature != 0,
            f"model.rollout.val_temperature is 0, so all {self._samples} samples of a prompt would be the same. "
            "Add --model.rollout.val_temperature 1, or drop --samples.",
        )
        self._check(yaml.safe_load(self.config_text())["data"])
        super().before_instantiate_classes()

    def validate(self, ckpt_path: str | None = None, **kwargs: Any) -> None:
        """LightningCLI calls this at once. It waits, so that a mistake about a second model shows before any work."""

    def predict(self, name: str, folder: Path) -> list[Record]:
        """On every rank. The first one writes them."""
        sampling = _Sampling(name)
        self.model.rollouts.validation = replace(self.model.rollouts.validation, count=self._samples)
        self.trainer.callbacks.append(sampling)  # type: ignore[attr-defined]
        if self.trainer.is_global_zero:
            log.info("Evaluating %s.", name)
            write_text(folder / "config.yaml", self.config_text())
        self.plan_memory(trains=False)
        self.trainer.validate(
            self.model, datamodule=self.datamodule, ckpt_path=self.options.ckpt_path, weights_only=True, verbose=False
        )
        if self.trainer.is_global_zero:
            write_text(folder / PREDICTIONS, "".join(json.dumps(row) + "\n" for row in sampling.rows))
        return sampling.rows


class _Sampling(Callback):
    def __init__(self, model: str) -> None:
        self._model = model
        self.rows: list[Record] = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Step, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        groups = {id(group.prompt): group for group in batch.groups}
        self.rows += [self._row(prompt, groups.get(id(prompt)), batch) for prompt in batch.taken]
        if trainer.is_global_zero:
            log.info("%d of %d batches done, %d prompts.", batch_idx + 1, sum(trainer.num_val_batches), len(self.rows))

    def _row(self, prompt: Prompt, group: Group | None, step: Step) -> Record:
        return {
            "format_version": formats.PREDICTIONS.version,
            "model": self._model,
            "source": prompt.source,
            "id": prompt.id,
            "prompt": group and group.encoded.text,
            "answer": prompt.answer,
            "dropped": None if group else "too_long" if prompt.id in step.dropped else "unreadable",
            "rollouts": [rollout_record(rollout) for rollout in group.rollouts] if group else [],
        }


def read_predictions(path: Path) -> list[Record]:
    rows, damaged = read_records(path, formats.PREDICTIONS, is_finished=True)
    require(not damaged, f"{damaged} lines of {path} cannot be read. Evaluate the model again.")
    require(
        rows and all({"model", "source", "id", "answer", "dropped", "rollouts"} <= row.keys() for row in rows),
        f"{path} holds no predictions of `omni eval`. To evaluate on a data file, give it as --data.val.",
    )
    return rows


def write_text(path: Path, text: str) -> None:
    """Whole, or not at all."""
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise OmniError(f"Cannot write {path} ({error}). Choose another --out.") from error
