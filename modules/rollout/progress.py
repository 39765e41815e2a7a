"""The groups that are with one engine: the requests that go on with them, and which of them a step takes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from omni.modules.distributed.seeds import request_seed
from omni.modules.engines.engine import Request, check_rollouts
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.settings.sampling import NO_FILTERS, Filters
from omni.modules.types.rollouts import Encoded, Group, Resumption, Rollout


@dataclass(frozen=True)
class Sampling:
    """How the rollouts of a prompt are sampled."""

    count: int
    temperature: float
    max_new_tokens: int
    routes: bool = False
    filters: Filters = NO_FILTERS
    stop: tuple[str, ...] = ()
    max_turns: int = RolloutSettings.max_turns

    @classmethod
    def for_training(cls, settings: RolloutSettings) -> "Sampling":
        return cls(
            settings.group_size,
            settings.temperature,
            settings.max_new_tokens,
            routes=settings.routing_replay == "engine",
            stop=settings.stop_strings,
            max_turns=settings.max_turns,
        )

    @classmethod
    def for_validation(cls, settings: RolloutSettings) -> "Sampling":
        temperature = settings.temperature if settings.val_temperature is None else settings.val_temperature
        training = cls.for_training(settings)
        return replace(training, count=1, temperature=temperature, routes=False, filters=settings.val_filters)

    def request(self, prompt: Encoded, context_length: int, seed: int) -> Request:
        """Asks for a prompt's rollouts, which may be no longer than the context allows."""
        limit = min(self.max_new_tokens, context_length - len(prompt))
        return Request(prompt, self.count, limit, self.routes, seed=seed, filters=self.filters, stop=self.stop)


@dataclass(frozen=True)
class Quota:
    """A step takes `count` groups from an engine: the `overdue` ones, and of the others those that finish first."""

    count: int
    overdue: Collection[int] = ()


class Progress:
    """Follows one call of an engine. All ranks of that engine see the same, so they stop it at the same token.

    Args:
        groups: By their place in the draw, each with the rollouts that it has so far: none, or some unfinished.
        seeds: Of each group of the draw, by its place.
        quota: When the engine may stop.
        sampling: How many rollouts a group gets, and how long they may be.
        context_length: The limit on a prompt with its response.
        policy_version: That of the engine's weights.
        cut: Ends a rollout at its request's first stop string, in case the engine has not.
    """

    def __init__(
        self,
        groups: Mapping[int, Group],
        seeds: Sequence[int],
        quota: Quota,
        sampling: Sampling,
        context_length: int,
        policy_version: int,
        cut: Callable[[Request, Rollout], Rollout] = lambda request, rollout: rollout,
    ) -> None:
        self.groups = dict(groups)
        self.taken: list[int] = []
        self.requests: list[Request] = []
        self.on_taken: Callable[[int], None] = lambda place: None
        self._begun = groups
        self._cut = cut
        self._received: dict[int, list[Rollout]] = {}  # by request
        self.quota = quota
        self._room = quota.count - len(quota.overdue)  # for groups that are not overdue
        self._policy_version = policy_version
        self._continued: list[tuple[int, int | None]] = []  # for each request: its group, and the rollout if any
        self._open: dict[int, set[int]] = {place: set() for place in groups}  # the requests that each group waits for
        for place, group in groups.items():
            whole = sampling.request(group.encoded, context_length, seeds[place])
            if not group.rollouts:
                self._ask(place, None, whole)
            for number, rollout in enumerate(group.rollouts):
                begun = len(rollout.ids)
                if rollout.truncated and begun < whole.max_new_tokens:
                    context = group.encoded.followed_by(Encoded.of_tokens(rollout.ids))
                    # A new seed: with its first, it would draw the random numbers of its first tokens again.
                    seed = request_seed(seeds[place], number, begun)
                    rest = Request(context, 1, whole.max_new_tokens - begun, seed=seed, stop=whole.stop, begun=begun)
                    self._ask(place, number, rest)
            if not self._open[place]:
                self._offer(place)
        if self._is_enough:
            self.requests = []

    def finish(self, results: Sequence[Sequence[Rollout]]) -> None:
        """Take what the engine has returned, finished or not. It counts, whatever the engine has reported earlier."""
        for index, (_, rollouts) in enumerate(zip(self.requests, results, strict=True)):
            self._receive(index, rollouts)

    @property
    def _is_enough(self) -> bool:
        return len(self.taken) >= self.quota.count

    def _ask(self, place: int, number: int | None, request: Request) -> None:
        self._open[place].add(len(self.requests))
        self._continued.append((place, number))
        self.requests.append(replace(request, on_done=partial(self._receive, len(self.requests))))

    def _receive(self, index: int, rollouts: Sequence[Rollout]) -> bool:
        """Add a request's rollouts to their group. True once the step has all that it takes."""
        place, number = self._continued[index]
        if self._received.get(index) == list(rollouts):
            return self._is_enough
        check_rollouts(self.requests[index], rollouts)
        self._received[index] = list(rollouts)
        rollouts = [self._cut(self.requests[index], rollout) for rollout in rollouts]
        so_far = list(self.groups[place].rollouts)
        if number is None:
            so_far = [replace(rollout, policy_version=self._policy_version) for rollout in rollouts]
        else:
            so_far[number] = _joined(self._begun[place].rollouts[number], rollouts[0], self._policy_version)
        self.groups[place] = replace(self.groups[place], rollouts=tuple(so_far))
        if index in self._open[place]:
            self._open[place].remove(index)
            if not self._open[place]:
                self._offer(place)
        return self._is_enough

    def _offer(self, place: int) -> None:
        if place not in self.quota.overdue:
            if not self._room:
                return
            self._room -= 1
        self.taken.append(place)
        self.on_taken(place)


def _joined(begun: Rollout, rest: Rollout, policy_version: int) -> Rollout:
    """Each token keeps the log-prob that it was sampled with."""
    return replace(
        begun,
        ids=torch.cat([begun.ids, rest.ids]),
        logprobs=torch.cat([begun.logprobs, rest.logprobs]),
        truncated=rest.truncated,
        resumptions=(*begun.resumptions, Resumption(len(begun.ids), policy_version)),
    )
