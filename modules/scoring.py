"""Runs policies over samples: on which rank, in which micro-batches, and by which path."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby

import torch
from torch import Tensor

from omni.modules.batching import micro_batches, split_over_ranks
from omni.modules.policy.checks import min_sharing_saving, shared_prompt_fault
from omni.modules.policy.policy import Policy
from omni.modules.ranks import Ranks
from omni.modules.types import MicroBatch, Sample

_COMPARED_ROLLOUTS = 2
_COMPARED_TOKENS = 256


class Scorer:
    def __init__(self, policy: Policy, temperature: float, ranks: Ranks, warn: Callable[[str], None]) -> None:
        self.policy, self.temperature, self.ranks, self.warn = policy, temperature, ranks, warn
        self._min_saving = min_sharing_saving(policy)
        self._compared = math.isinf(self._min_saving)
        if policy.settings.share_prompts == "always" and not policy.can_share_prompts:
            warn("This model has layers that cannot share a prompt between responses. Using the plain path.")

    def compare_paths_once(self, samples: Sequence[Sample]) -> None:
        """GPU kernels are not the ones that the tests ran, so try the shared path on the first group."""
        if self._compared:
            return
        usable = (sample for sample in samples if len(sample.ids) > 1 and not self.has_banned_token(sample))
        first_group = next((list(group) for _, group in groupby(usable, key=lambda s: id(s.prompt))), None)
        if first_group is None:
            return
        probes = [replace(s, ids=s.ids[:_COMPARED_TOKENS]) for s in first_group[:_COMPARED_ROLLOUTS]]
        faults = [fault for fault in self.ranks.gather(lambda: shared_prompt_fault(self.policy, probes)) if fault]
        self._compared = True
        if faults:
            self._min_saving = math.inf
            self.warn(f"The shared-prompt path is switched off, because {faults[0]}. Training goes on, more slowly.")

    def has_banned_token(self, sample: Sample) -> bool:
        return bool(torch.isin(sample.ids, torch.tensor(self.policy.banned_ids, dtype=torch.long)).any())

    def own_passes(self, policy: Policy, samples: Sequence[Sample]) -> Iterator[dict[Sample, Tensor]]:
        """This rank's forward passes over its share of `samples`: the log-probs of each sample in the pass.

        A pass that only keeps step with other ranks holds a single masked sample.
        """
        for batch in micro_batches(self._own(samples), policy.settings.micro_batch_tokens, self._min_saving):
            policy.lockstep.begin_pass()
            yield self._run(policy, batch)
        for _ in policy.lockstep.idle_passes():
            yield self._run(policy, policy.filler())

    @torch.no_grad()
    def logprobs(self, policy: Policy, samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        """The log-probs of all `samples`, on every rank."""
        own = {sample: values for found in self.own_passes(policy, samples) for sample, values in found.items()}
        return self.exchange(samples, own)

    def exchange(self, samples: Sequence[Sample], own: dict[Sample, Tensor]) -> dict[Sample, Tensor]:
        """From each rank's values for its share of `samples` to everyone's, in host memory."""
        shares = self.ranks.gather(lambda: [own[sample].to("cpu", copy=True) for sample in self._own(samples)])
        return dict(zip(samples, chain.from_iterable(shares), strict=True))

    def _run(self, policy: Policy, batch: MicroBatch) -> dict[Sample, Tensor]:
        logprobs = policy(batch, self.temperature).split([len(sample.ids) for sample in batch.samples])
        return dict(zip(batch.samples, logprobs, strict=True))

    def _own(self, samples: Sequence[Sample]) -> list[Sample]:
        return split_over_ranks(samples, self.ranks.count)[self.ranks.index]
