"""The callback that times `omni fit` from within."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
from floor import necessary_flops
from lightning.pytorch import Callback, Trainer
from measuring import Clock, peak_bytes


class Probe(Callback):
    def __init__(self, folder: str, forced_length: bool = True, counts_flops: bool = False) -> None:
        self.folder = Path(folder)
        self.forced_length = forced_length
        self.counts_flops = counts_flops
        self._tower_seconds = 0.0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        policy = module.policy
        run_tower = policy.run_tower
        if self.forced_length:  # vLLM wants a stop token that exists, so take one that is banned or all but impossible
            rare = policy.family.tokenizer.get_vocab().get("<jupyter_script>")
            beyond = policy.head.out_features  # for a random model, which the torch engine runs
            policy.stop_ids = policy.banned_ids[:1] or [rare or beyond]

        def timed_tower(media: Any) -> torch.Tensor:
            start = time.perf_counter()
            features = run_tower(media).cpu()
            self._tower_seconds += time.perf_counter() - start
            return features

        policy.run_tower = timed_tower
        self._groups: list[Any] = []
        self._clock = Clock()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        metrics = module.latest_metrics
        if self.forced_length:
            assert metrics["train/response_length"] == module.rollout_settings.max_new_tokens, "a rollout stopped early"
            assert metrics["train/flat_group_fraction"] == 0, "a group was skipped"
        tokens = sum(len(rollout.ids) for group in batch.groups for rollout in group.rollouts)
        self._clock.end_step(**batch.seconds, towers=self._tower_seconds, tokens=tokens)
        self._tower_seconds = 0.0
        self._groups.append(batch.groups)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        peak = peak_bytes()
        has_reference = bool(module.loss_settings.kl_coefficient)
        # With forced lengths, every step does the same work.
        steps = self._groups[-1:] if self.forced_length else self._groups[1:]
        flops = 0.0
        if self.counts_flops:
            flops = statistics.mean(necessary_flops(module.policy, groups, has_reference) for groups in steps)
        self._clock.write(self.folder, peak, flops=flops)
