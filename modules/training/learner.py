"""The forward passes of one step: those that score its samples, then those of each update. None lacks a purpose."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from omni.modules.algorithm.metrics import Means
from omni.modules.algorithm.objective import Objective, Rewards
from omni.modules.policy.policy import Policy
from omni.modules.policy.routing import expert_counts, load_metrics, routers_of
from omni.modules.training.passes import Scorer
from omni.modules.types import Metrics
from omni.modules.types.samples import MicroBatch, Sample

_AGREEMENT_PROBES = 2


class Learner:
    """Lives for one step. Every rank holds all samples and all their log-probs."""

    def __init__(self, objective: Objective, scorer: Scorer, reference: Policy | None, keeps_old_routes: bool) -> None:
        self.objective, self.scorer, self.policy, self.reference = objective, scorer, scorer.policy, reference
        self.scored: list[Sample] = []  # all on which engine and trainer may have been compared
        self._means, self._keeps_old_routes = Means(), keeps_old_routes
        routers = routers_of(self.policy.decoder)
        self._load = torch.zeros(len(routers), routers[0].num_experts, dtype=torch.long) if routers else None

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
        for current in self.scorer.own_passes(self.policy, contributing, None if self._load is None else self._count):
            if next(iter(current)).masked:
                yield 0 * torch.cat(list(current.values())).sum()
                continue
            seen |= {sample: values.detach() for sample, values in current.items()}
            yield self.objective.loss(current, update)
        self.objective.add_update(self._means, self.scorer.exchange(contributing, seen), is_first)

    def metrics(self) -> Metrics:
        """Once, after the last update."""
        self.objective.add_step(self._means, self.scored)
        if self._load is None:
            return self._means.compute()
        load = self._load
        return self._means.compute() | load_metrics(torch.stack(self.scorer.ranks.gather(lambda: load)).sum(0))

    def _count(self, batch: MicroBatch, routes: Tensor) -> None:
        """Only positions that predict a response token. How often a prompt runs depends on the micro-batches."""
        assert self._load is not None
        self._load += expert_counts(routes[batch.predictors.to(routes.device)], self._load.shape[1]).cpu()

    def _score_old(self, samples: Sequence[Sample]) -> None:
        needed = [sample for sample in samples if sample.old_logprobs is None]
        if self._keeps_old_routes:
            logprobs, routes = self.scorer.logprobs_and_routes(needed)
        else:
            logprobs, routes = self.scorer.logprobs(self.policy, needed), {}
        for sample in needed:
            sample.old_logprobs, sample.routes = logprobs[sample], routes.get(sample, sample.routes)

    def _score_reference(self, samples: Sequence[Sample]) -> None:
        assert self.reference is not None
        unrouted = [replace(sample, routes=None) for sample in samples]  # the reference chooses its own experts
        for sample, logprobs in zip(samples, self.scorer.logprobs(self.reference, unrouted).values(), strict=True):
            sample.reference_logprobs = logprobs
