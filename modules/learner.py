"""The forward passes of one step: those that score its samples, then those of each update. None lacks a purpose."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from omni.modules.metrics import Means
from omni.modules.objective import Objective, Rewards
from omni.modules.policy.policy import Policy
from omni.modules.scoring import Scorer
from omni.modules.types import Metrics, Sample

_AGREEMENT_PROBES = 2


class Learner:
    """Lives for one step. Every rank holds all samples and all their log-probs, so metrics need no reduction."""

    def __init__(self, objective: Objective, scorer: Scorer, reference: Policy | None) -> None:
        self.objective, self.scorer, self.policy, self.reference = objective, scorer, scorer.policy, reference
        self.scored: list[Sample] = []  # all on which engine and trainer may have been compared
        self._means = Means()

    def prepare(self, groups: Sequence[Rewards], first_update: int, spare: Sequence[Sample]) -> None:
        """Mask, assign advantages and score. The first update has that many samples; `spare` stand in for none."""
        objective, settings = self.objective, self.objective.settings
        samples = [sample for group in groups for sample in group]
        self.scored = samples or list(spare)
        self.scorer.compare_paths_once(samples)
        kl_in_reward = objective.advantage_settings.kl_in_reward
        if kl_in_reward or settings.sequence_error_threshold is not None:
            self._score_old([sample for sample in samples if not sample.masked])
            objective.mask_disagreeing(samples)
        if kl_in_reward:
            self._score_reference([sample for sample in samples if not sample.masked])
        objective.assign_advantages(groups)

        if not settings.force_on_policy:  # the first update's own forward pass gives its old log-probs
            self._score_old(objective.contributing(samples[first_update:]))
        if not objective.contributing(samples[:first_update]) and all(s.old_logprobs is None for s in self.scored):
            # A broken engine makes every group flat, so agreement must be measured even with nothing to train on.
            self._score_old([s for s in self.scored if not self.scorer.has_banned_token(s)][:_AGREEMENT_PROBES])
        if objective.has_kl_term:
            self._score_reference(objective.contributing(samples))

    def losses(self, update: Sequence[Sample], is_first: bool) -> Iterator[Tensor]:
        """This rank's micro-batch losses, each already divided by the whole update's count."""
        contributing = self.objective.contributing(update)
        seen: dict[Sample, Tensor] = {}
        for current in self.scorer.own_passes(self.policy, contributing):
            if next(iter(current)).masked:
                yield 0 * torch.cat(list(current.values())).sum()
                continue
            seen |= {sample: values.detach() for sample, values in current.items()}
            yield self.objective.loss(current, update)
        self.objective.add_update(self._means, self.scorer.exchange(contributing, seen), is_first)

    def metrics(self) -> Metrics:
        """Once, after the last update."""
        self.objective.add_step(self._means, self.scored)
        return self._means.compute()

    def _score_old(self, samples: Sequence[Sample]) -> None:
        needed = [sample for sample in samples if sample.old_logprobs is None]
        for sample, logprobs in self.scorer.logprobs(self.policy, needed).items():
            sample.old_logprobs = logprobs

    def _score_reference(self, samples: Sequence[Sample]) -> None:
        assert self.reference is not None
        for sample, logprobs in self.scorer.logprobs(self.reference, samples).items():
            sample.reference_logprobs = logprobs
