"""Brings whole groups to ranks that hold only their outlines, for those who want to read them."""

from collections.abc import Sequence
from dataclasses import replace

from omni.modules.distributed.ranks import Ranks
from omni.modules.types.rollouts import Encoded, Group, Observation, Rollout


def readable_groups(groups: Sequence[Group], ranks: Ranks, on_first_rank_only: bool = False) -> list[Group]:
    """The groups with their texts, tokens and log-probs. Features and routes stay at home. All ranks must ask."""
    if all(group.encoded.home is None for group in groups):
        return list(groups)
    own = {index: _readable(group) for index, group in enumerate(groups) if group.encoded.home == ranks.index}
    readers = [rank for rank in range(1 if on_first_rank_only else ranks.count) if rank != ranks.index]
    arrived = ranks.send(own, lambda _: readers)
    return [Group(group.prompt, *arrived[index]) if index in arrived else group for index, group in enumerate(groups)]


def whole_groups(groups: Sequence[Group], ranks: Ranks) -> list[Group]:
    """These few groups on every rank, features and all, so that they need no home. All ranks must ask."""
    whole = []
    for group in groups:
        if group.encoded.home is None:
            whole.append(group)
        else:
            encoded, rollouts = ranks.broadcast((group.encoded, group.rollouts), group.encoded.home)
            whole.append(Group(group.prompt, replace(encoded, home=None), rollouts))
    return whole


def _readable(group: Group) -> tuple[Encoded, tuple[Rollout, ...]]:
    return replace(group.encoded, media=()), tuple(map(_without_features, group.rollouts))


def _without_features(rollout: Rollout) -> Rollout:
    observations = tuple(Observation(after, replace(encoded, media=())) for after, encoded in rollout.observations)
    return replace(rollout, routes=None, observations=observations)
