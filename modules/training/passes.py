"""Runs a policy over samples: on which rank, and in which micro-batches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from omni.modules.distributed.ranks import Ranks
from omni.modules.policy.batching import by_prefix, split_routes
from omni.modules.policy.cpu_linear import fastest_pass_tokens
from omni.modules.policy.head import Comparison
from omni.modules.policy.policy import Policy
from omni.modules.policy.routing import routers_of, with_routes
from omni.modules.policy.split_pass import whole_routes
from omni.modules.training.homes import Homes
from omni.modules.training.packing import Load, Packing, Plan
from omni.modules.training.splitting import Splitting
from omni.modules.training.startup.paths import min_sharing_saving
from omni.modules.types.rollouts import Routes
from omni.modules.types.samples import LogProbs, MicroBatch, Sample

RouteObserver = Callable[[MicroBatch, Tensor], None]  # gets a pass and its routes [B * L, layers, experts per token]
Comparer = Callable[[MicroBatch], Comparison]

# Where the tails of a shared prefix are padded for attention alone, and not for a recurrent layer's projections too.
_ATTENTION_SHARE = 0.15


@dataclass(frozen=True)
class Losses:
    """The losses of one rank's passes in an update. Each is computed only when it is asked for."""

    count: int
    values: Iterator[Tensor]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Tensor]:
        return self.values


@dataclass(frozen=True)
class Share:
    """One rank's part of the passes over some samples."""

    loads: list[Load]  # of whole samples. An empty one is a pass that only keeps step with other ranks.
    originals: Mapping[Sample, Sample]  # for each of those, what stands for it on this rank


class _Pass(NamedTuple):
    """What a rank gets of one forward pass."""

    outputs: Tensor
    by_sample: LogProbs  # empty if the rank has only kept step, or helped its team's first rank


@dataclass(frozen=True)
class Passes:
    """The forward passes of one policy. Every rank gives it the same samples, and runs its own share of them."""

    policy: Policy
    temperature: float
    ranks: Ranks
    comparer: Comparer | None = None  # with one, each log-prob comes in a row with the values of its comparison
    headless: bool = False  # whether a pass gives hidden states in place of log-probs

    @property
    def packing(self) -> Packing:
        return packing_for(self.policy)

    @property
    def homes(self) -> Homes:
        return Homes(self.ranks)

    def share(self, samples: Sequence[Sample]) -> Share:
        """Plan the passes, and fetch the samples that this rank runs."""
        plan = self.packing.plan(samples, self.ranks.count)
        whole = self.homes.fetch([plan.samples_of(rank) for rank in range(self.ranks.count)])
        loads = [
            [piece._replace(samples=tuple(whole[sample] for sample in piece.samples)) for piece in load]
            for load in (of_ranks[self.ranks.index] for of_ranks in plan.passes)
        ]
        loads = [load for load in self._with_split_loads(plan, loads) if load or self.policy.lockstep.is_needed]
        return Share(loads, {copy: sample for sample, copy in whole.items()})

    def losses(self, share: Share, loss: Callable[[LogProbs], Tensor], observe: RouteObserver | None = None) -> Losses:
        """The `loss` of each of this rank's micro-batches."""
        passes = (self._run(load, observe) for load in share.loads)
        values = (loss(each.by_sample) if each.by_sample else 0 * each.outputs.sum() for each in passes)
        return Losses(len(share.loads), values)

    @torch.no_grad()
    def own_logprobs(self, share: Share) -> LogProbs:
        """Those of the samples that this rank runs, without gradients and so without dropout."""
        return self._score(share, None)

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample]) -> LogProbs:
        """The log-probs of all `samples`, without gradients. Each one's home gets them, and other ranks an outline."""
        share = self.share(samples)
        return self.send_home(samples, share, self._score(share, None))

    def states(self, samples: Sequence[Sample]) -> Mapping[Sample, Tensor]:
        """As `logprobs`, but the final hidden states [R, width] from which the output head would compute them."""
        return replace(self, headless=True).logprobs(samples)

    @torch.no_grad()
    def logprobs_and_routes(self, samples: Sequence[Sample]) -> tuple[LogProbs, dict[Sample, Routes]]:
        """As `logprobs`, and also the experts that the tokens of this rank's own samples went to."""
        own: dict[Sample, Routes] = {}
        share = self.share(samples)
        logprobs = self._score(share, lambda batch, routes: own.update(split_routes(batch, routes)))
        found = self.homes.send_home(samples, {share.originals[sample]: routes for sample, routes in own.items()})
        # A group gets one set for its prefix. Passes of other shapes may have rounded it differently.
        return self.send_home(samples, share, logprobs), {
            sample: Routes(found[group[0]].prompt, found[sample].response)
            for group in by_prefix(self.homes.held(samples))
            for sample in group
        }

    def send_home(self, samples: Sequence[Sample], share: Share, own: LogProbs) -> LogProbs:
        """Give each sample's home, in host memory, the log-probs that were computed for it in some rank's share."""
        results = {share.originals[sample]: values.to("cpu", copy=True) for sample, values in own.items()}
        found = self.homes.send_home(samples, results)
        return {s: found[s] if s in found else torch.empty(s.target_count, device="meta") for s in samples}

    def _with_split_loads(self, plan: Plan, loads: list[Load]) -> list[Load]:
        """This rank's `loads`, one for each pass, with the split ones that its team's first rank has fetched."""
        team = self.policy.team
        if team is None:
            return loads
        of_first = (of_ranks[self.ranks.index - team.index] for of_ranks in plan.passes)
        # One by one, since each passes through the GPUs' memory.
        pairs = zip(loads, of_first, strict=True)
        return [team.from_first(own) if planned and planned[0].is_split else own for own, planned in pairs]

    def _score(self, share: Share, observe: RouteObserver | None) -> LogProbs:
        own: dict[Sample, Tensor] = {}
        for load in share.loads:
            own |= self._run(load, observe).by_sample
        return own

    def _run(self, load: Load, observe: RouteObserver | None) -> _Pass:
        if not load:
            return _Pass(self.policy(self.policy.filler(), self.temperature), {})
        batch = self.packing.micro_batch(load)
        split = self.policy.split_of(batch)
        has_results = split is None or split.team.is_first
        run = partial(self.policy, batch, self.temperature)
        if self.comparer is not None:
            run = partial(run, comparison=self.comparer(batch))
        if self.headless:  # those of a whole step are too large to wait on the device
            logprobs = run(headless=True).cpu()
        elif observe is None:
            logprobs = run()
        else:
            logprobs, routes = with_routes(routers_of(self.policy.decoder), run)
            routes = whole_routes(routes, split) if split else routes
            if has_results:
                observe(batch, routes)
        if not has_results:
            return _Pass(logprobs, {})
        counts = [sample.target_count for sample in batch.samples]
        return _Pass(logprobs, dict(zip(batch.samples, logprobs.split(counts), strict=True)))


def packing_for(policy: Policy) -> Packing:
    """What this model can pack and share, and what that costs it."""
    layers = policy.family.layers
    padding_cost = 1.0 if layers.has_recurrent and layers.recurrent_class.pads_responses else _ATTENTION_SHARE
    preferred = fastest_pass_tokens(policy.head.in_features) if policy.device.type == "cpu" else math.inf
    rules = (policy.pass_budget, min_sharing_saving(policy), policy.shares_prompts, padding_cost, preferred)
    return Splitting(*rules, team_size=policy.team.size) if policy.team else Packing(*rules)
