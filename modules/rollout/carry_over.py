"""`model.rollout.carry_over`: a step ends when enough groups are finished, and the others go on in the next."""

import logging
import math
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from omni.modules.distributed.ranks import Ranks
from omni.modules.rollout.collector import Collector
from omni.modules.rollout.progress import Quota, Sampling
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types.prompts import Prompt, PromptSource
from omni.modules.types.rollouts import Encoded, Group, Resumption, Rollout, Step

log = logging.getLogger(__name__)

Stored = dict[str, Any]  # one carried group, as a checkpoint holds it


@dataclass(frozen=True)
class _Carried:
    """A group that no step has taken yet. Every rank knows it, and those of its engine hold its rollouts."""

    position: int  # of its prompt in the data
    first_version: int  # the step that drew it
    prompt: Prompt
    home: int
    rollouts: tuple[Rollout, ...] = ()
    checksum: int | None = None  # of the prompt's tokens, which the rollouts continue


class CarryOver:
    """Keeps more prompts with each engine than a step needs. No group is dropped, so long ones are trained on too."""

    def __init__(self, settings: RolloutSettings) -> None:
        self.settings = settings
        self._carried: list[_Carried] = []  # the oldest first
        self._stored: list[Stored] = []  # a checkpoint's, until the first step
        self._ranks = Ranks()  # those of the run, once it has filled a step

    @property
    def is_in_use(self) -> bool:
        """A run that is resumed without the option still finishes the groups that it had carried."""
        return bool(self.settings.carry_over or self._carried or self._stored)

    def fill(self, collector: Collector, step: Step, seed: int, policy_version: int) -> None:
        """Add `step.size` finished groups to the step."""
        self._ranks = collector.ranks
        quotas = Counter(map(collector.engine_of, collector.homes(step.size)))
        if self._stored:
            self._carried = self._restored(collector, step.source, quotas)
            self._stored = []
        entries = self._encoded_again(collector, step)
        entries += self._drawn(collector, step, quotas, [carried for carried, _ in entries], policy_version)

        engine = collector.engine_of(collector.ranks.index)
        own = [place for place, (carried, _) in enumerate(entries) if collector.engine_of(carried.home) == engine]
        ages = [policy_version - entries[place][0].first_version for place in own]
        overdue = own[: self._due(ages, quotas[engine])]
        groups = [Group(carried.prompt, encoded, carried.rollouts) for carried, encoded in entries]
        positions = [carried.position for carried, _ in entries]
        sampling = Sampling.for_training(self.settings)
        quota = Quota(quotas[engine], overdue)
        draw = collector.submit_groups(step, groups, positions, sampling, seed, policy_version, quota)
        taken = collector.collect(step, draw)

        left = {place: group for place, group in draw.progress.groups.items() if place not in taken}
        self._carried = [
            replace(carried, rollouts=left[place].rollouts, checksum=_checksum(left[place].encoded))
            if place in left
            else carried
            for place, (carried, _) in enumerate(entries)
            if place not in taken
        ]
        step.metrics["carried_groups"] = float(len(self._carried))
        ages = [policy_version - rollout.policy_version for group in step.groups for rollout in group.rollouts]
        step.metrics["rollout_age"] = sum(ages) / len(ages)

    def stored(self) -> list[Stored]:
        """The carried groups for a checkpoint, on the first rank. All ranks must ask."""
        if not self._carried:
            return self._stored
        own = {each.position: _to_stored(each) for each in self._carried if each.home == self._ranks.index}
        return [group for _, group in sorted(self._ranks.send(own, lambda _: [0]).items())]

    def restore(self, stored: list[Stored]) -> None:
        self._stored = stored

    def _restored(self, collector: Collector, source: PromptSource, quotas: Counter[int]) -> list[_Carried]:
        """Each group goes back to its rank. If there are other ranks or engines now, the groups are dealt anew."""
        homes = [group["home"] for group in self._stored]
        counts = Counter(map(collector.engine_of, homes))
        if any(count > self._in_flight(quotas[engine]) for engine, count in counts.items()):
            homes = [home for home, _ in zip(cycle(collector.homes(quotas.total())), homes)]
        resumed_at = source.position
        restored = []
        for group, home in zip(self._stored, homes, strict=True):
            source.position = group["position"]
            (prompt,) = source.take(1)
            is_own = collector.engine_of(home) == collector.engine_of(collector.ranks.index)
            rollouts = tuple(map(_from_stored, group["rollouts"])) if is_own else ()
            first_version = group["first_version"]
            restored.append(_Carried(group["position"], first_version, prompt, home, rollouts, group["checksum"]))
        source.position = resumed_at
        return restored

    def _encoded_again(self, collector: Collector, step: Step) -> list[tuple[_Carried, Encoded]]:
        """The carried groups with their prompts' tokens and features, which a trained tower has changed meanwhile."""
        prompts = [carried.prompt for carried in self._carried]
        found = collector.encode(step, prompts, [carried.home for carried in self._carried])
        entries = []
        for carried, encoded in zip(self._carried, found, strict=True):
            if encoded is None:
                continue
            is_same = len(carried.rollouts) == self.settings.group_size and carried.checksum == _checksum(encoded)
            if carried.rollouts and not is_same and carried.home == collector.ranks.index:
                log.warning("%s: the prompt or the group size has changed, so it starts anew.", carried.prompt.id)
            entries.append((carried if is_same else replace(carried, rollouts=()), encoded))
        return entries

    def _drawn(
        self, collector: Collector, step: Step, quotas: Counter[int], carried: list[_Carried], policy_version: int
    ) -> list[tuple[_Carried, Encoded]]:
        """New prompts for the places that the carried groups leave free."""
        size = collector.engine.parallel_size
        places = Counter(
            engine * size + number % size
            for engine, quota in quotas.items()
            for number in range(self._in_flight(quota))
        )
        free = Counter({engine: self._in_flight(quota) for engine, quota in quotas.items()})
        free -= Counter(collector.engine_of(each.home) for each in carried)
        homes = []
        for home in (places - Counter(each.home for each in carried)).elements():
            if free[collector.engine_of(home)]:
                free[collector.engine_of(home)] -= 1
                homes.append(home)

        return [
            (_Carried(position, policy_version, prompt, encoded.home or 0), encoded)
            for position, prompt, encoded in collector.draw(step, homes)
        ]

    def _due(self, ages: list[int], quota: int) -> int:
        """How many of the oldest groups this step must take, so that later ones can take the others in time."""
        limit = self.settings.max_carried_steps
        surpluses = (sum(age + later >= limit for age in ages) - later * quota for later in range(limit + 1))
        return min(max(surpluses), quota)

    def _in_flight(self, quota: int) -> int:
        return quota + math.ceil(round(self.settings.carry_over * quota, 6))


def _checksum(prompt: Encoded) -> int | None:
    return None if prompt.is_outline else zlib.crc32(prompt.ids.numpy().tobytes())


def _to_stored(carried: _Carried) -> Stored:
    rollouts = [
        {
            "ids": rollout.ids,
            "logprobs": rollout.logprobs,
            "truncated": rollout.truncated,
            "policy_version": rollout.policy_version,
            "resumptions": [list(resumption) for resumption in rollout.resumptions],
        }
        for rollout in carried.rollouts
    ]
    return {
        "position": carried.position,
        "first_version": carried.first_version,
        "home": carried.home,
        "checksum": carried.checksum,
        "rollouts": rollouts,
    }


def _from_stored(stored: Stored) -> Rollout:
    return Rollout(
        stored["ids"].clone(),  # else it would be a view of the checkpoint's file
        stored["logprobs"].clone(),
        stored["truncated"],
        stored["policy_version"],
        resumptions=tuple(Resumption(*resumption) for resumption in stored["resumptions"]),
    )
