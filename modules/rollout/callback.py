"""The Lightning hooks that put rollouts into each step."""

import os
from collections.abc import Callable
from typing import Any

import numpy
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from omni.modules.base import PolicyModule
from omni.modules.parallel import outer_weights_gathered
from omni.modules.policy.encoding import Encoder
from omni.modules.rollout.collector import Collector
from omni.modules.rollout.engine import Engine
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types import Step


class RolloutCallback(Callback):
    """Before each batch: refit the engine if its weights are stale, then generate and grade."""

    def __init__(self, start_engine: Callable[[], Engine], settings: RolloutSettings) -> None:
        self.start_engine, self.settings = start_engine, settings
        self.collector: Collector | None = None
        self._engine_version: int | None = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Step, batch_idx: int) -> None:
        collector = self._fill(pl_module, batch, self.settings.group_size, self.settings.temperature, stream=0)
        with batch.timed("refit"):
            if collector.engine.sleep():
                self._engine_version = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Step, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # The engine stays awake afterwards: the next training step starts with the same weights.
        temperature = self.settings.val_temperature
        temperature = self.settings.temperature if temperature is None else temperature
        self._fill(pl_module, batch, 1, temperature, stream=1 + batch_idx)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()  # Lightning skips `teardown` after an error

    # Features made in inference mode could not enter a backward pass, and the cache outlives validation.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _fill(self, module: PolicyModule, step: Step, group_size: int, temperature: float, stream: int) -> Collector:
        # Started here, not in a start hook: only now are a resumed run's weights in place.
        if self.collector is None:
            encoder = Encoder(module.policy, module.policy_settings.context_length, self.settings.max_new_tokens)
            self.collector = Collector(encoder, self.start_engine(), self.settings, module.ranks)
        step.start_clock()
        version = module.global_step
        with step.timed("refit"):
            if self._engine_version != version:
                self.collector.engine.refit(module.policy.engine_weights())
                self._engine_version = version
        # A function of the step, so that neither validation nor a restart changes what training samples.
        entropy = [int(os.environ.get("PL_GLOBAL_SEED", 0)), version, stream]
        seed = int(numpy.random.SeedSequence(entropy).generate_state(1)[0])
        with outer_weights_gathered(module.policy):
            self.collector.fill(step, group_size, temperature, seed, version)
        return self.collector

    def _close(self) -> None:
        collector, self.collector, self._engine_version = self.collector, None, None
        if collector is not None:
            collector.engine.close()
