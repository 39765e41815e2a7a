"""The callback that times `omni fit` from within."""

import time
from pathlib import Path
from typing import Any

import torch
from floor import necessary_flops
from lightning.pytorch import Callback, Trainer
from measuring import Clock, peak_bytes


class Probe(Callback):
    def __init__(self, folder: str, forced_length: bool = True, counts_flops: bool = False) -> None:
        self.folder, self.forced_length, self.counts_flops = Path(folder), forced_length, counts_flops
        self._tower_seconds = 0.0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        policy, run_tower = module.policy, module.policy.run_tower
        if self.forced_length:  # vLLM wants a stop token that exists, so take one that is banned or all but impossible
            policy.stop_ids = policy.banned_ids[:1] or [
                policy.family.tokenizer.convert_tokens_to_ids("<jupyter_script>")
            ]

        def timed_tower(media: Any) -> torch.Tensor:
            start = time.perf_counter()
            features = run_tower(media).cpu()
            self._tower_seconds += time.perf_counter() - start
            return features

        policy.run_tower, self._clock = timed_tower, Clock()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        metrics = module.latest_metrics
        if self.forced_length:
            assert metrics["train/response_length"] == module.rollout_settings.max_new_tokens, "a rollout stopped early"
            assert metrics["train/flat_group_fraction"] == 0, "a group was skipped"
        self._clock.end_step(**batch.seconds, towers=self._tower_seconds)
        self._tower_seconds, self._groups = 0.0, batch.groups

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        peak = peak_bytes()
        flops = necessary_flops(module.policy, self._groups) if self.counts_flops else 0
        self._clock.write(self.folder, peak, flops=flops)
