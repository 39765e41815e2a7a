"""Runs a policy over samples: on which rank, and in which micro-batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from omni.modules.distributed.ranks import Ranks
from omni.modules.policy.batching import by_prefix, split_routes
from omni.modules.policy.policy import Policy
from omni.modules.policy.routing import routers_of, with_routes
from omni.modules.training.packing import Packing
from omni.modules.training.startup.paths import min_sharing_saving
from omni.modules.types.rollouts import Routes
from omni.modules.types.samples import LogProbs, MicroBatch, Sample

Value = TypeVar("Value")
RouteObserver = Callable[[MicroBatch, Tensor], None]  # gets a pass and its routes [B * L, layers, experts per token]


@dataclass(frozen=True)
class Passes:
    """The forward passes of one policy. Every rank gives it the same samples, and runs its own share of them."""

    policy: Policy
    temperature: float
    ranks: Ranks

    @property
    def packing(self) -> Packing:
        return Packing(self.policy.settings.micro_batch_tokens, min_sharing_saving(self.policy))

    def losses(
        self, samples: Sequence[Sample], loss: Callable[[LogProbs], Tensor], observe: RouteObserver | None = None
    ) -> Iterator[Tensor]:
        """The `loss` of each of this rank's micro-batches. Each is computed only when it is asked for."""
        for batch in self._own_batches(samples):
            yield loss(self._run(batch, observe))
        for _ in self.policy.lockstep.idle_passes():
            yield 0 * self.policy(self.policy.filler(), self.temperature).sum()

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], observe: RouteObserver | None = None) -> LogProbs:
        """The log-probs of all `samples`, without gradients, on every rank."""
        own: dict[Sample, Tensor] = {}
        for batch in self._own_batches(samples):
            own |= self._run(batch, observe)
        for _ in self.policy.lockstep.idle_passes():
            self.policy(self.policy.filler(), self.temperature)
        return self.exchange(samples, own)

    def logprobs_and_routes(self, samples: Sequence[Sample]) -> tuple[LogProbs, dict[Sample, Routes]]:
        """As `logprobs`, and also the experts that each sample's tokens went to."""
        own: dict[Sample, Routes] = {}
        logprobs = self.logprobs(samples, lambda batch, routes: own.update(split_routes(batch, routes)))
        found = self._gathered(samples, own)
        # A group gets one set for its prefix. Passes of other shapes may have rounded it differently.
        return logprobs, {
            sample: Routes(found[group[0]].prompt, found[sample].response)
            for group in by_prefix(samples)
            for sample in group
        }

    def exchange(self, samples: Sequence[Sample], own: LogProbs) -> LogProbs:
        """Give every rank, in host memory, the log-probs that each has computed for its share of `samples`."""
        return self._gathered(samples, {sample: values.to("cpu", copy=True) for sample, values in own.items()})

    def _own_batches(self, samples: Sequence[Sample]) -> Iterator[MicroBatch]:
        own = self.packing.split(samples, self.ranks.count)[self.ranks.index]
        for batch in self.packing.micro_batches(own):
            self.policy.lockstep.begin_pass()
            yield batch

    def _run(self, batch: MicroBatch, observe: RouteObserver | None) -> LogProbs:
        if observe is None:
            logprobs = self.policy(batch, self.temperature)
        else:
            routers = routers_of(self.policy.decoder)
            logprobs, routes = with_routes(routers, lambda: self.policy(batch, self.temperature))
            observe(batch, routes)
        counts = [sample.target_count for sample in batch.samples]
        return dict(zip(batch.samples, logprobs.split(counts), strict=True))

    def _gathered(self, samples: Sequence[Sample], own: Mapping[Sample, Value]) -> dict[Sample, Value]:
        by_index = {index: own[sample] for index, sample in enumerate(samples) if sample in own}
        found = {index: value for share in self.ranks.gather(lambda: by_index) for index, value in share.items()}
        return {sample: found[index] for index, sample in enumerate(samples)}
