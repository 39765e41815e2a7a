"""The Lightning hooks that put rollouts into each step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from omni.modules.distributed.seeds import derived_seed, run_seed
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.engine import Engine
from omni.modules.engines.server.engine import ServerEngine
from omni.modules.methods.base import PolicyModule
from omni.modules.rollout.collector import Collector
from omni.modules.rollout.lookahead import Lookahead
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types.rollouts import Step


class RolloutCallback(Callback):
    """Before each batch: refit the engine if its weights are stale, then generate and grade."""

    def __init__(self, start_engine: Callable[[], Engine], settings: RolloutSettings, val_samples: int = 1) -> None:
        self.start_engine, self.settings, self.val_samples = start_engine, settings, val_samples
        self.collector: Collector | None = None
        self._engine_version: int | None = None
        self._lookahead: Lookahead | None = None
        self._has_counted_servers = False
        self._untrained_from: int | None = None  # the data's position before the prompts that no step has had yet

    def state_dict(self) -> dict[str, Any]:
        """Rollouts on their way are not stored. A resumed run draws their prompts again."""
        return {} if self._untrained_from is None else {"position": self._untrained_from}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._untrained_from = state_dict["position"]

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Step, batch_idx: int) -> None:
        source: Any = batch.source
        if self._lookahead is None:
            if self._untrained_from is not None:  # a checkpoint's
                source.position = self._untrained_from
            self._untrained_from = source.position
        step = pl_module.global_step
        with self._collecting(pl_module, batch) as collector:
            if isinstance(collector.engine, ServerEngine) and not self._has_counted_servers:
                collector.engine.warn_of_idle_servers(batch.size * (1 + self.settings.max_age))
                self._has_counted_servers = True
            if self.settings.max_age:
                assert isinstance(collector.engine, ServerEngine)
                self._lookahead = self._lookahead or Lookahead(collector, collector.engine)
                self._lookahead.fill(batch, step, steps_left=int(trainer.num_training_batches) - step)
            else:
                collector.fill_for_training(batch, _seed(pl_module, stream=0), step)
        self._untrained_from = self._lookahead.position if self._lookahead else None
        with batch.timed("refit"):
            if collector.engine.sleep():
                self._engine_version = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Step, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # The engine stays awake afterwards: the next training step starts with the same weights.
        temperature = self.settings.val_temperature
        temperature = self.settings.temperature if temperature is None else temperature
        with self._collecting(pl_module, batch) as collector:
            seed = _seed(pl_module, stream=1 + batch_idx)
            collector.fill(batch, self.val_samples, temperature, seed, pl_module.global_step)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()  # Lightning skips `teardown` after an error

    @contextmanager
    def _collecting(self, module: PolicyModule, step: Step) -> Iterator[Collector]:
        """The collector, its engine holding the current weights."""
        # Features made in inference mode could not enter a backward pass, and the cache outlives validation.
        with torch.inference_mode(False), torch.no_grad():
            # Started here, not in a start hook: only now are a resumed run's weights in place.
            if self.collector is None:
                module.policy.family.check_reasoning_tags()
                encoder = Encoder(module.policy, module.policy_settings.context_length, self.settings.max_new_tokens)
                self.collector = Collector(encoder, self.start_engine(), self.settings, module.ranks)
            step.start_clock()
            with step.timed("refit"):
                if self._engine_version != module.global_step:
                    self.collector.engine.refit(module.policy.engine_weights())
                    self._engine_version = module.global_step
            yield self.collector

    def _close(self) -> None:
        collector, self.collector, self._engine_version, self._lookahead = self.collector, None, None, None
        if collector is not None:
            collector.engine.close()


def _seed(module: PolicyModule, stream: int) -> int:
    """A function of the step, so that neither validation nor a restart changes what training samples."""
    return derived_seed(run_seed(), module.global_step, stream)
