"""Brings whole groups to ranks that hold only their outlines, for those who want to read them."""

from collections.abc import Sequence
from dataclasses import replace

from omni.modules.distributed.ranks import Ranks
from omni.modules.types.rollouts import Encoded, Group, Rollout

_Readable = tuple[Encoded, tuple[Rollout, ...]]


def readable_groups(groups: Sequence[Group], ranks: Ranks, on_first_rank_only: bool = False) -> list[Group]:
    """The groups with their texts, tokens and log-probs. All ranks must ask.

    Features and routes stay at home. The media that tools returned go only to the first rank, which stores them.
    """
    if all(group.encoded.home is None for group in groups):
        return list(groups)
    own = {index: group for index, group in enumerate(groups) if group.encoded.home == ranks.index}
    parcels: list[dict[int, _Readable]] = [{} for _ in range(ranks.count)]
    if not on_first_rank_only:
        parcels = [{index: _readable(group, with_results=False) for index, group in own.items()}] * ranks.count
    parcels[0] = {index: _readable(group, with_results=True) for index, group in own.items()}
    parcels[ranks.index] = {}
    arrived = {index: item for parcel in ranks.exchange(parcels) for index, item in parcel.items()}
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


def _readable(group: Group, with_results: bool) -> _Readable:
    rollouts = [rollout.without_features() for rollout in group.rollouts]
    if not with_results:
        rollouts = [replace(each, episode=each.episode and each.episode.without_media()) for each in rollouts]
    return replace(group.encoded, media=()), tuple(rollouts)
