"""Runs policies over samples: on which rank, in which micro-batches, and by which path."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import TypeVar

import torch
from torch import Tensor

from omni.modules.distributed.ranks import Ranks
from omni.modules.policy.batching import micro_batches, sharing_prompt, split_over_ranks, split_routes
from omni.modules.policy.policy import Policy
from omni.modules.policy.routing import routers_of, with_routes
from omni.modules.training.startup.paths import min_sharing_saving, shared_prompt_fault
from omni.modules.types.rollouts import Routes
from omni.modules.types.samples import MicroBatch, Sample

Value = TypeVar("Value")
RouteObserver = Callable[[MicroBatch, Tensor], None]  # gets a pass and its routes [B * L, layers, experts per token]

_COMPARED_ROLLOUTS = 2
_COMPARED_TOKENS = 256


class Scorer:
    def __init__(self, policy: Policy, temperature: float, ranks: Ranks, warn: Callable[[str], None]) -> None:
        self.policy, self.temperature, self.ranks, self.warn = policy, temperature, ranks, warn
        self._compared = False
        self._sharing_failed = False
        if policy.settings.share_prompts == "always" and not policy.can_share_prompts:
            warn("This model has layers that cannot share a prompt between responses. Using the plain path.")

    def compare_paths_once(self, samples: Sequence[Sample]) -> None:
        """GPU kernels are not the ones that the tests ran, so try the shared path on the first group."""
        if self._compared or math.isinf(self._min_saving):
            return
        usable = (sample for sample in samples if sample.target_count > 1 and not self.has_banned_token(sample))
        first_group = next((list(group) for _, group in groupby(usable, key=lambda s: id(s.prefix))), None)
        if first_group is None:
            return
        probes = [Sample.of_response(s.prefix, s.targets[:_COMPARED_TOKENS]) for s in first_group[:_COMPARED_ROLLOUTS]]
        faults = [fault for fault in self.ranks.gather(lambda: shared_prompt_fault(self.policy, probes)) if fault]
        self._compared = True
        if faults:
            self._sharing_failed = True
            self.warn(f"The shared-prompt path is switched off, because {faults[0]}. Training goes on, more slowly.")

    def has_banned_token(self, sample: Sample) -> bool:
        return bool(torch.isin(sample.targets, torch.tensor(self.policy.banned_ids, dtype=torch.long)).any())

    def own_passes(
        self, policy: Policy, samples: Sequence[Sample], observe: RouteObserver | None = None
    ) -> Iterator[dict[Sample, Tensor]]:
        """This rank's forward passes over its share of `samples`: the log-probs of each sample in the pass.

        A pass that only keeps step with other ranks holds a single masked sample, and is not observed.
        """
        for batch in micro_batches(self._own(samples), policy.settings.micro_batch_tokens, self._min_saving):
            policy.lockstep.begin_pass()
            yield self._run(policy, batch, observe)
        for _ in policy.lockstep.idle_passes():
            yield self._run(policy, policy.filler())

    @torch.no_grad()
    def logprobs(
        self, policy: Policy, samples: Sequence[Sample], observe: RouteObserver | None = None
    ) -> dict[Sample, Tensor]:
        """The log-probs of all `samples`, on every rank."""
        passes = self.own_passes(policy, samples, observe)
        return self.exchange(samples, {sample: values for found in passes for sample, values in found.items()})

    def logprobs_and_routes(self, samples: Sequence[Sample]) -> tuple[dict[Sample, Tensor], dict[Sample, Routes]]:
        """Those of the policy, on every rank."""
        own: dict[Sample, Routes] = {}
        logprobs = self.logprobs(self.policy, samples, lambda batch, routes: own.update(split_routes(batch, routes)))
        found = self._gathered(samples, own.__getitem__)
        groups = (list(group) for _, group in groupby(found.items(), key=lambda item: id(item[0].prefix)))
        shared = chain.from_iterable(sharing_prompt([routes for _, routes in group]) for group in groups)
        return logprobs, dict(zip(samples, shared, strict=True))

    def exchange(self, samples: Sequence[Sample], own: dict[Sample, Tensor]) -> dict[Sample, Tensor]:
        """From each rank's values for its share of `samples` to everyone's, in host memory."""
        return self._gathered(samples, lambda sample: own[sample].to("cpu", copy=True))

    @property
    def _min_saving(self) -> float:
        return math.inf if self._sharing_failed else min_sharing_saving(self.policy)

    def _gathered(self, samples: Sequence[Sample], value: Callable[[Sample], Value]) -> dict[Sample, Value]:
        shares = self.ranks.gather(lambda: [value(sample) for sample in self._own(samples)])
        return dict(zip(samples, chain.from_iterable(shares), strict=True))

    def _run(self, policy: Policy, batch: MicroBatch, observe: RouteObserver | None = None) -> dict[Sample, Tensor]:
        if observe is None:
            logprobs = policy(batch, self.temperature)
        else:
            logprobs, routes = with_routes(routers_of(policy.decoder), lambda: policy(batch, self.temperature))
            observe(batch, routes)
        return dict(zip(batch.samples, logprobs.split([sample.target_count for sample in batch.samples]), strict=True))

    def _own(self, samples: Sequence[Sample]) -> list[Sample]:
        return split_over_ranks(samples, self.ranks.count)[self.ranks.index]
