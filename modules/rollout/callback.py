"""The Lightning hooks that put rollouts into each step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from omni.modules.distributed.seeds import derived_seed, run_seed
from omni.modules.rollout.collector import Collector, Sampling
from omni.modules.rollout.dynamic_sampling import draw_until_full
from omni.modules.rollout.lookahead import Lookahead
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types.rollouts import Step


class RolloutCallback(Callback):
    """Before each batch: refit the engine if its weights are stale, then generate and grade.

    GRPO makes one for each `fit` or `validate`. Checkpoints file its state under the name of this class, which must
    therefore stay.
    """

    def __init__(
        self, start_collector: Callable[[], Collector], settings: RolloutSettings, validation: Sampling
    ) -> None:
        self.settings = settings
        self.validation = validation
        self.collector: Collector | None = None  # from the first batch to the end of the run
        self._start_collector = start_collector
        self._lookahead = Lookahead(settings)
        self._engine_version: int | None = None  # the step of the engine's weights; None if it has none
        self._has_trained = False

    def state_dict(self) -> dict[str, Any]:
        """Rollouts on their way are not stored. A resumed run draws their prompts again."""
        position = self._lookahead.position
        return {} if position is None else {"position": position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._lookahead.position = state_dict["position"]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Step, batch_idx: int) -> None:
        version = trainer.global_step
        seed = _seed(version, stream=0)
        self._lookahead.begin(batch.source)
        with self._collecting(batch, version) as collector:
            if not self._has_trained:
                collector.engine.expect_load(batch.size * (1 + self.settings.max_age))
                self._has_trained = True
            self._lookahead.fill(collector, batch, seed, version, int(trainer.num_training_batches) - version)
            draw_until_full(collector, batch, self.settings, seed, version)
        self._lookahead.finish()
        with batch.timed("refit"):
            if collector.engine.sleep():
                self._engine_version = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Step, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # The engine stays awake afterwards: the next training step starts with the same weights.
        version = trainer.global_step
        seed = _seed(version, stream=1 + batch_idx)
        with self._collecting(batch, version) as collector:
            collector.collect(batch, collector.submit(batch, self.validation, seed, version))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()  # Lightning skips `teardown` after an error

    @contextmanager
    def _collecting(self, step: Step, version: int) -> Iterator[Collector]:
        """The collector, its engine holding the current weights."""
        # Features made in inference mode could not enter a backward pass, and the cache outlives validation.
        with torch.inference_mode(False), torch.no_grad():
            # Started here, not in a start hook: only now are a resumed run's weights in place.
            if self.collector is None:
                self.collector = self._start_collector()
            step.start_clock()
            with step.timed("refit"):
                if self._engine_version != version:
                    self.collector.engine.refit()
                    self._engine_version = version
            yield self.collector

    def _close(self) -> None:
        collector = self.collector
        self.collector = None
        self._engine_version = None
        self._lookahead.abandon()
        if collector is not None:
            collector.engine.close()


def _seed(version: int, stream: int) -> int:
    """A function of the step, so that neither validation nor a restart changes what training samples."""
    return derived_seed(run_seed(), version, stream)
