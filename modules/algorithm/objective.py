"""Applies the advantage and loss functions to samples. It runs no model, and gives the same on every rank."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import MaxMetric, MinMetric

from omni.modules.algorithm.advantages import Moments, bounded, group_advantages, whitening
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
from omni.modules.types.samples import LogProbs, Sample

Rewards = Sequence[float | None]  # of one whole group; None where the grader failed
# Gives every rank a small value for each sample, which only the rank that holds the sample's log-probs can measure.
Tell = Callable[[Sequence[Sample], Callable[[Sample], Any]], list[Any]]


def in_one_process(samples: Sequence[Sample], measure: Callable[[Sample], Any]) -> list[Any]:
    """The `Tell` for samples that are all at hand."""
    return list(map(measure, samples))


@dataclass(frozen=True)
class Objective:
    """What GRPO optimises: which samples count, what each one's advantage is, and the loss that follows."""

    advantage_settings: AdvantageSettings
    settings: LossSettings
    max_length: int  # the divisor of the `constant` aggregation

    @property
    def has_kl_term(self) -> bool:
        """Whether the KL penalty is part of the loss, as opposed to absent or part of the reward."""
        return bool(self.settings.kl_coefficient) and not self.advantage_settings.kl_in_reward

    def mask_disagreeing(self, samples: Sequence[Sample], tell: Tell = in_one_process) -> list[Sample]:
        """Mask the samples on which engine and trainer differ by more than `sequence_error_threshold`."""
        threshold = self.settings.sequence_error_threshold
        if threshold is None:
            return list(samples)
        masks = tell(samples, lambda sample: sample.masked or not sequence_error(sample) <= threshold)
        return [replace(sample, masked=masked) for sample, masked in zip(samples, masks, strict=True)]

    def with_advantages(
        self, samples: Sequence[Sample], rewards: Sequence[Rewards], tell: Tell = in_one_process
    ) -> list[Sample]:
        """All samples of a step with their advantages. `rewards` has theirs in the same order, group by group.

        Masking must be done by now, and KL in the reward needs the old and the reference log-probs.
        """
        against_group = zip(samples, chain.from_iterable(map(self._against_group, rewards)), strict=True)
        advantages = {sample: advantage for sample, advantage in against_group if advantage is not None}
        if self.advantage_settings.estimator == "reinforce_plus_plus":
            changed = self._whitened({s: advantage for s, advantage in advantages.items() if not s.masked}, tell)
        else:
            values = bounded(torch.tensor(list(advantages.values()), dtype=torch.float64), self.advantage_settings)
            changed = {s: replace(s, advantage=value) for s, value in zip(advantages, values.tolist(), strict=True)}
        return [changed.get(sample, sample) for sample in samples]

    def contributing(self, samples: Iterable[Sample]) -> list[Sample]:
        """The samples with a gradient. The other unmasked ones still count in the denominators."""
        unmasked = (sample for sample in samples if not sample.masked)
        return [s for s in unmasked if self.has_kl_term or s.advantage or s.token_advantages is not None]

    def loss(self, current: LogProbs, update: Iterable[Sample]) -> Tensor:
        """The share that the samples with these log-probs have in the loss of `update`."""
        lengths = [sample.target_count for sample in update if not sample.masked]
        totals = Totals(tokens=sum(lengths), rollouts=len(lengths))
        return policy_loss(self._inputs(current), totals, self.max_length, self.settings)

    def with_first_update(self, samples: Sequence[Sample], trained_on: LogProbs) -> list[Sample]:
        """The log-probs of a step's first update are those of the old weights, so they serve as the old log-probs."""
        is_forced = self.settings.force_on_policy
        old = {sample: values for sample, values in trained_on.items() if is_forced or sample.old_logprobs is None}
        return [replace(sample, old_logprobs=old[sample]) if sample in old else sample for sample in samples]

    def add_loss_metrics(self, means: Means, current: LogProbs) -> None:
        """Add the ratios, clipping and entropy of one update, given the log-probs that it was trained on."""
        if not current:
            return
        statistics = loss_statistics(self._inputs(current), self.max_length, self.settings)
        for name, values in statistics.items():
            means.add(name, values)
        means.add("ratio_min", statistics["ratio_mean"], MinMetric)
        means.add("ratio_max", statistics["ratio_mean"], MaxMetric)

    def add_advantage_metrics(self, means: Means, samples: Sequence[Sample]) -> None:
        """Add the largest advantage, by size. One far above the rest sets the direction of its whole update."""
        sizes = [float(_advantages(sample).abs().max()) for sample in samples if not sample.masked]
        means.add("advantage_max", sizes, MaxMetric)

    def add_agreement_metrics(self, means: Means, samples: Sequence[Sample]) -> None:
        """Add how far the trainer's old log-probs are from the engine's, on the samples that have both."""
        for sample in samples:
            old = sample.old_logprobs
            if old is None or sample.generation_logprobs is None:
                continue
            statistics = agreement_statistics(old, sample.generation_logprobs, self.settings.kl_estimator)
            for name, values in statistics.items():
                means.add(name, values)
            if self.advantage_settings.kl_in_reward and sample.reference_logprobs is not None:
                means.add("kl", kl_penalty(sample.reference_logprobs - old, self.settings))

    def _against_group(self, rewards: Rewards) -> list[float | None]:
        graded = [reward for reward in rewards if reward is not None]
        advantages = iter(group_advantages(graded, self.advantage_settings))
        return [None if reward is None else next(advantages) for reward in rewards]

    def _whitened(self, advantages: Mapping[Sample, float], tell: Tell) -> dict[Sample, Sample]:
        """REINFORCE++: the samples with advantages that are whitened over all their tokens."""
        by_token: dict[Sample, Tensor] = {}  # of the samples that this rank holds

        def moments(sample: Sample) -> Moments:
            by_token[sample] = torch.tensor([advantages[sample]], dtype=torch.float64) - self._reward_penalty(sample)
            return Moments.of(by_token[sample])

        def summary(sample: Sample) -> tuple[float, bool]:
            by_token[sample] = bounded(whiten(by_token[sample]), self.advantage_settings)
            return float(by_token[sample].mean()), bool(by_token[sample].any())

        samples = list(advantages)
        whiten = whitening(tell(samples, moments))
        changed = {}
        for sample, (mean, has_any) in zip(samples, tell(samples, summary), strict=True):
            row = by_token.get(sample, torch.empty(sample.target_count, device="meta"))
            differs = has_any and self.advantage_settings.kl_in_reward
            changed[sample] = replace(sample, advantage=mean, token_advantages=row if differs else None)
        return changed

    def _reward_penalty(self, sample: Sample) -> Tensor:
        if not self.advantage_settings.kl_in_reward:
            return torch.zeros(sample.target_count)
        assert sample.reference_logprobs is not None and sample.old_logprobs is not None
        return self.settings.kl_coefficient * kl_penalty(sample.reference_logprobs - sample.old_logprobs, self.settings)

    def _inputs(self, current: LogProbs) -> LossInputs:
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
