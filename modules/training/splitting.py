"""Which samples a team of ranks splits, under context parallelism, and how those passes lie among the others.

Only a sample that exceeds one rank's budget must be split. Without such a sample, the plan is that of a run without
teams, so short samples pay nothing. Each team decides for itself: in one pass, some may split while others do not.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from omni.modules.policy.batching import row_length
from omni.modules.training.packing import Load, Packing, Plan, Sharing, load_cost
from omni.modules.types.samples import MicroBatch, Sample

_EXCHANGE_COST = 1.15  # of a split token against a whole one. It is a guess, and only chooses between valid plans.

_Turn = list[Load]  # of one team in one pass: the load of each of its ranks


@dataclass(frozen=True, kw_only=True)
class Splitting(Packing):
    """`Packing` for teams of `team_size` ranks. A split load stands in the plan at its team's first rank."""

    team_size: int

    def plan(self, samples: Sequence[Sample], ranks: int) -> Plan:
        if not any(map(self._is_long, samples)):
            return self._for(1).plan(samples, ranks)
        plans = (plan for split in self._choices(samples) for plan in self._plans(split, samples, ranks))
        return min(plans, key=lambda plan: plan.time)

    def micro_batch(self, load: Load) -> MicroBatch:
        return replace(super().micro_batch(load), is_split=load[0].is_split)

    def sharing(self, updates: Sequence[Sequence[Sample]], ranks: int) -> Sharing:
        """Its `ideal_budget` is one rank's. Where samples are split, a group has the budgets of a whole team."""
        sharing = super().sharing(updates, ranks)
        if not any(self._is_long(sample) for update in updates for sample in update):
            return sharing
        return sharing._replace(ideal_budget=math.ceil(sharing.ideal_budget / self.team_size))

    def _is_long(self, sample: Sample) -> bool:
        return row_length(sample) > self.budget

    def _choices(self, samples: Sequence[Sample]) -> list[tuple[Sample, ...]]:
        """What to split: the long samples, also those that can share their prefixes, or all, which may save a pass."""
        long = tuple(filter(self._is_long, samples))
        prefixes = {sample.prefix for sample in long}
        with_siblings = tuple(sample for sample in samples if sample.prefix in prefixes)
        return list(dict.fromkeys([long, with_siblings, tuple(samples)]))

    def _plans(self, split: Sequence[Sample], samples: Sequence[Sample], ranks: int) -> Iterator[Plan]:
        """Plans that split these. The other samples get the teams that are free, passes of their own, or both."""
        size = self.team_size
        teams = ranks // size
        loads = _loads(self._for(size).plan(split, teams))
        split_turns = [[self._as_split(load)] for load in loads]
        is_split = set(split)
        whole = [sample for sample in samples if sample not in is_split]
        free_teams = math.ceil(len(loads) / teams) * teams - len(loads)  # in the last of the split passes
        free_ranks = free_teams * size
        widths = (free_ranks, ranks, free_ranks + ranks) if free_ranks else (ranks,)
        for width in widths:  # how many whole micro-batches are filled at a time
            whole_loads = sorted(_loads(self._for(1).plan(whole, width)), key=load_cost, reverse=True)
            yield self._in_passes(split_turns + _batched(whole_loads, size), ranks)

    def _in_passes(self, turns: Sequence[_Turn], ranks: int) -> Plan:
        """Turns of like cost run at the same time."""
        dearest_first = sorted(turns, key=lambda turn: load_cost(turn[0]), reverse=True)
        loads = [load for turn in dearest_first for load in _filled(turn, self.team_size)]
        return Plan([_filled(of_pass, ranks) for of_pass in _batched(loads, ranks)])

    def _as_split(self, load: Load) -> Load:
        """With the cost that each rank of the team has of it."""
        return [piece._replace(is_split=True, cost=piece.cost * _EXCHANGE_COST / self.team_size) for piece in load]

    def _for(self, ranks: int) -> Packing:
        """The rules for micro-batches that so many ranks hold between them."""
        preferred = ranks * self.preferred_budget
        return Packing(ranks * self.budget, self.min_saving, self.packs, self.padding_cost, preferred)


def _loads(plan: Plan) -> list[Load]:
    return [load for loads in plan.passes for load in loads if load]


def _batched(loads: list[Load], size: int) -> list[list[Load]]:
    return [loads[start : start + size] for start in range(0, len(loads), size)]


def _filled(loads: list[Load], size: int) -> list[Load]:
    return loads + [[] for _ in range(size - len(loads))]
