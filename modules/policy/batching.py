"""How the tokens of a micro-batch are laid out: a padded row for each sample, or one packed row for all."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni.modules.types.rollouts import Encoded, Routes
from omni.modules.types.samples import Branches, MicroBatch, Offsets, Sample, Tokens

_MOST_PADDING = 256  # tokens that attention may run in vain, to take packed samples of like length in one call


def plain_batch(samples: Sequence[Sample]) -> MicroBatch:
    """One row per sample, padded on the right, where a causal model never looks."""
    width = max(map(row_length, samples))
    rows = []
    offsets = []
    for index, sample in enumerate(samples):
        padding = Encoded.of_tokens(torch.zeros(width - row_length(sample), dtype=torch.long))
        rows.append(sample.prefix.followed_by(_tail_inputs(sample)).followed_by(padding))
        offsets.append(Offsets(prefix=index * width, tail=index * width + len(sample.prefix)))
    tokens = Tokens(
        ids=torch.stack([row.ids for row in rows]),
        positions=torch.stack([row.positions for row in rows], dim=1),
        is_media=torch.stack([row.is_media for row in rows]),
        media=tuple(media for row in rows for media in row.media),
        routes=_joined_routes([[sample] for sample in samples], packed=False),
    )
    return MicroBatch(tuple(samples), tokens, tuple(offsets), branches=None)


def shared_batch(samples: Sequence[Sample]) -> MicroBatch:
    """A packed row in which neighbours with the same prefix share it."""
    return packed_batch(by_prefix(samples), alone=[])


def packed_batch(shared: Sequence[Sequence[Sample]], alone: Sequence[Sample]) -> MicroBatch:
    """One row without padding: the samples that run `alone`, then each `shared` group's prefix and its tails.

    `branches` tells the layers where they end.
    """
    alone = sorted(alone, key=row_length)
    groups = [*([sample] for sample in alone), *shared]
    parts: list[Encoded] = []
    offsets = []
    length = 0
    for group in groups:
        prefix = group[0].prefix
        prefix_start = length
        parts.append(prefix)
        length += len(prefix)
        for sample in group:
            tail = _tail_inputs(sample)
            parts.append(replace(tail, positions=tail.positions + prefix.next_position))
            offsets.append(Offsets(prefix=prefix_start, tail=length))
            length += len(tail)
    branches = [Branches(0, lengths) for lengths in _of_like_length(map(row_length, alone))]
    for group in shared:
        assert len(group[0].prefix), "there is no prefix to share"
        tails = tuple(sample.input_count for sample in group if sample.input_count)
        branches.append(Branches(len(group[0].prefix), tails))
    axes = max(len(part.positions) for part in parts)
    tokens = Tokens(
        ids=torch.cat([part.ids for part in parts])[None],
        positions=torch.cat([part.positions.expand(axes, -1) for part in parts], dim=1)[:, None],
        is_media=torch.cat([part.is_media for part in parts])[None],
        media=tuple(media for part in parts for media in part.media),
        routes=_joined_routes(groups, packed=True),
    )
    return MicroBatch(tuple(chain.from_iterable(groups)), tokens, tuple(offsets), tuple(branches))


def split_routes(batch: MicroBatch, routes: Tensor) -> dict[Sample, Routes]:
    """Each sample's part of the routes [B * L, layers, experts per token] of a pass. Padding is left behind."""
    routes = routes.cpu()
    of_prefix: dict[Encoded, Tensor] = {}
    found = {}
    for sample, start in zip(batch.samples, batch.offsets, strict=True):
        if sample.prefix not in of_prefix:
            of_prefix[sample.prefix] = routes[start.prefix : start.prefix + len(sample.prefix)].clone()
        found[sample] = Routes(of_prefix[sample.prefix], routes[start.tail : start.tail + sample.input_count].clone())
    return found


def sharing_prompt(routes: Sequence[Routes]) -> list[Routes]:
    """Give a group's routes one set for the prompt. Passes of other shapes may have rounded it differently."""
    return [Routes(routes[0].prompt, own.response) for own in routes]


def _joined_routes(groups: Sequence[Sequence[Sample]], packed: bool) -> Tensor | None:
    """Each group's prompt, then its responses: all in one row, or a row for each group."""
    routes = [[sample.routes for sample in group if sample.routes is not None] for group in groups]
    if not any(routes):
        return None
    assert list(map(len, routes)) == list(map(len, groups)), "a pass replays the routes of all its samples or of none"
    rows = [torch.cat([group[0].prompt, *(own.response for own in group)]) for group in routes]
    return torch.cat(rows)[None] if packed else pad_sequence(rows, batch_first=True)


def by_prefix(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Runs of neighbouring samples that have the same prefix."""
    return [list(group) for _, group in groupby(samples, key=lambda sample: id(sample.prefix))]


def row_length(sample: Sample) -> int:
    """The tokens that the decoder reads for a sample that runs alone."""
    return len(sample.prefix) + sample.input_count


def _of_like_length(ascending: Iterable[int]) -> list[tuple[int, ...]]:
    runs: list[tuple[int, ...]] = []
    for length in ascending:
        if runs and len(runs[-1]) * length - sum(runs[-1]) <= _MOST_PADDING:
            runs[-1] += (length,)
        else:
            runs.append((length,))
    return runs


def _tail_inputs(sample: Sample) -> Encoded:
    tail = sample.tail
    count = sample.input_count
    return replace(tail, ids=tail.ids[:count], positions=tail.positions[:, :count], is_media=tail.is_media[:count])
