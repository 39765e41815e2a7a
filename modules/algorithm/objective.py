"""Applies the advantage and loss functions to samples. It runs no model, and gives the same on every rank."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni.modules.algorithm.advantages import bounded, group_advantages, whitened
from omni.modules.algorithm.losses import (
    LossInputs,
    Totals,
    agreement_statistics,
    kl_penalty,
    loss_statistics,
    policy_loss,
)
from omni.modules.algorithm.metrics import Means, sequence_error
from omni.modules.settings.objective import AdvantageSettings, LossSettings
from omni.modules.types.samples import Sample

Rewards = Mapping[Sample, float | None]  # of one whole group; None where the grader failed


@dataclass(frozen=True)
class Objective:
    advantage_settings: AdvantageSettings
    settings: LossSettings
    max_length: int  # the divisor of the `constant` aggregation

    @property
    def has_kl_term(self) -> bool:
        return bool(self.settings.kl_coefficient) and not self.advantage_settings.kl_in_reward

    def mask_disagreeing(self, samples: Iterable[Sample]) -> None:
        threshold = self.settings.sequence_error_threshold
        for sample in samples:
            sample.masked = sample.masked or (threshold is not None and not sequence_error(sample) <= threshold)

    def assign_advantages(self, groups: Iterable[Rewards]) -> None:
        """For all groups of a step at once, after masking. KL in the reward needs old and reference log-probs."""
        settings = self.advantage_settings
        graded = [{sample: reward for sample, reward in group.items() if reward is not None} for group in groups]
        rows = {
            sample: torch.tensor([advantage], dtype=torch.float64)
            for group in graded
            for sample, advantage in zip(group, group_advantages(list(group.values()), settings), strict=True)
        }
        if settings.estimator == "reinforce_plus_plus":
            counted = [sample for sample in rows if not sample.masked]
            tokens = whitened([rows[sample] - self._reward_penalty(sample) for sample in counted])
            rows = dict(zip(counted, tokens, strict=True))
        for sample, row in rows.items():
            advantages = bounded(row, settings)
            sample.advantage = float(advantages.mean())
            sample.token_advantages = advantages if settings.kl_in_reward else None

    def contributing(self, samples: Iterable[Sample]) -> list[Sample]:
        """The samples with a gradient. The other unmasked ones still count in the denominators."""
        return [s for s in samples if not s.masked and (self.has_kl_term or s.advantage or _advantages(s).any())]

    def loss(self, current: Mapping[Sample, Tensor], update: Iterable[Sample]) -> Tensor:
        """The share that the samples with these log-probs have in the loss of `update`."""
        lengths = [sample.target_count for sample in update if not sample.masked]
        return policy_loss(self._inputs(current), Totals(sum(lengths), len(lengths)), self.max_length, self.settings)

    def add_update(self, means: Means, current: Mapping[Sample, Tensor], is_first: bool) -> None:
        """Takes the log-probs that one update was trained on. Those of a step's first are its old log-probs too."""
        if not current:
            return
        statistics = loss_statistics(self._inputs(current), self.max_length, self.settings)
        for name, values in statistics.items():
            means.add(name, values)
        means.add_extremes("ratio", statistics["ratio_mean"])
        for sample, logprobs in current.items():
            if is_first and (sample.old_logprobs is None or self.settings.force_on_policy):
                sample.old_logprobs = logprobs

    def add_step(self, means: Means, samples: Sequence[Sample]) -> None:
        """What was measured before the weights changed, on every sample that the trainer scored."""
        for sample in samples:
            if sample.old_logprobs is None:
                continue
            old, generation = sample.old_logprobs, sample.generation_logprobs
            for name, values in agreement_statistics(old, generation, self.settings.kl_estimator).items():
                means.add(name, values)
            if self.advantage_settings.kl_in_reward and sample.reference_logprobs is not None:
                means.add("kl", kl_penalty(sample.reference_logprobs - old, self.settings))

    def _reward_penalty(self, sample: Sample) -> Tensor:
        if not self.advantage_settings.kl_in_reward:
            return torch.zeros(sample.target_count)
        assert sample.reference_logprobs is not None and sample.old_logprobs is not None
        return self.settings.kl_coefficient * kl_penalty(sample.reference_logprobs - sample.old_logprobs, self.settings)

    def _inputs(self, current: Mapping[Sample, Tensor]) -> LossInputs:
        values = pad_sequence(list(current.values()), batch_first=True)

        def padded(rows: Iterable[Tensor | None]) -> Tensor:
            present = [row for row in rows if row is not None]
            assert len(present) == len(values)
            return pad_sequence(present, batch_first=True).to(values)

        is_on_policy = self.settings.force_on_policy or all(sample.old_logprobs is None for sample in current)
        return LossInputs(
            current=values,
            old=values.detach() if is_on_policy else padded(sample.old_logprobs for sample in current),
            generation=padded(sample.generation_logprobs for sample in current),
            reference=padded(sample.reference_logprobs for sample in current) if self.has_kl_term else None,
            advantages=padded(map(_advantages, current)),
            mask=padded(torch.ones(sample.target_count) for sample in current).bool(),
        )


def _advantages(sample: Sample) -> Tensor:
    if sample.token_advantages is not None:
        return sample.token_advantages
    return torch.full((sample.target_count,), sample.advantage, dtype=torch.float64)
