"""Samples to micro-batches: which rank gets which, and how their tokens are laid out."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni.modules.types.rollouts import Encoded, Routes
from omni.modules.types.samples import Branches, MicroBatch, Sample, Tokens


def split_over_ranks(samples: Sequence[Sample], ranks: int) -> list[list[Sample]]:
    """Consecutive runs of about equal token counts. Groups are cut only where runs meet."""
    costs = [len(sample.prompt) + len(sample.ids) for sample in samples]
    shares: list[list[Sample]] = []
    start = 0
    for ranks_left in range(ranks, 0, -1):
        target, end, taken = sum(costs[start:]) / ranks_left, start, 0
        last = max(len(samples) - ranks_left + 1, min(start + 1, len(samples)))  # leave work for the later ranks
        while end < last and (end == start or taken + costs[end] / 2 <= target):
            taken += costs[end]
            end += 1
        shares.append(list(samples[start:end]))
        start = end
    return shares


def micro_batches(samples: Sequence[Sample], budget: int, min_saving: float) -> list[MicroBatch]:
    """Forward passes of at most `budget` tokens; a single sample may exceed it.

    A group shares its prompt if that divides its token count by `min_saving` or more.
    """
    shared: list[Sample] = []
    plain: list[Sample] = []
    for group in _by_prompt(samples):
        group.sort(key=lambda sample: len(sample.ids))  # neighbours of like length need little padding
        saving = sum(map(_row_length, group)) / _token_count(group)
        (shared if saving >= min_saving else plain).extend(group)
    plain.sort(key=_row_length)
    return [
        *map(shared_batch, _fill(shared, budget, _shared_cost)),
        *map(plain_batch, _fill(plain, budget, _plain_cost)),
    ]


def plain_batch(samples: Sequence[Sample]) -> MicroBatch:
    """One row per sample, padded on the right, where a causal model never looks."""
    width = max(map(_row_length, samples))
    ids, positions, predictors = [], [], []
    for row, sample in enumerate(samples):
        prompt = sample.prompt
        ids.append(torch.cat([prompt.ids, sample.ids[: _row_length(sample) - len(prompt)]]))
        positions.append(torch.cat([prompt.positions, prompt.response_positions(width - len(prompt))], dim=1))
        places = len(prompt) + torch.arange(len(sample.ids)) if sample.within is None else sample.within
        predictors.append(row * width + places - 1)
    is_media = [torch.nn.functional.pad(s.prompt.is_media, (0, width - len(s.prompt))) for s in samples]
    tokens = Tokens(
        ids=pad_sequence(ids, batch_first=True),
        positions=torch.stack(positions, dim=1),
        is_media=torch.stack(is_media),
        media=tuple(media for sample in samples for media in sample.prompt.media),
        routes=_joined_routes([[sample] for sample in samples], packed=False),
    )
    return MicroBatch(tuple(samples), tokens, torch.cat(predictors), branches=None)


def shared_batch(samples: Sequence[Sample]) -> MicroBatch:
    """One row without padding: each prompt once, then its responses. `branches` tells the layers where they end."""
    ids, positions, is_media, predictors, branches = [], [], [], [], []
    prompts: list[Encoded] = []
    length = 0
    for group in _by_prompt(samples):
        prompt = group[0].prompt
        prompts.append(prompt)
        ids.append(prompt.ids)
        positions.append(prompt.positions)
        is_media.append(prompt.is_media)
        length += len(prompt)
        prompt_end = torch.tensor([length - 1])
        for sample in group:
            inputs = len(sample.ids) - 1  # the last token predicts nothing
            ids.append(sample.ids[:-1])
            positions.append(prompt.response_positions(inputs))
            is_media.append(torch.zeros(inputs, dtype=torch.bool))
            predictors += [prompt_end, length + torch.arange(inputs)]
            length += inputs
        branches.append(Branches(len(prompt), tuple(len(s.ids) - 1 for s in group if len(s.ids) > 1)))
    tokens = Tokens(
        ids=torch.cat(ids)[None],
        positions=torch.cat(positions, dim=1)[:, None],
        is_media=torch.cat(is_media)[None],
        media=tuple(media for prompt in prompts for media in prompt.media),
        routes=_joined_routes(_by_prompt(samples), packed=True),
    )
    return MicroBatch(tuple(samples), tokens, torch.cat(predictors), tuple(branches))


def split_routes(batch: MicroBatch, routes: Tensor) -> dict[Sample, Routes]:
    """Each sample's part of the routes [B * L, layers, experts per token] of a pass. Padding is left behind."""
    found, prompts = {}, {}
    routes = routes.cpu()
    for sample, places in zip(batch.samples, batch.predictors.split([len(s.ids) for s in batch.samples]), strict=True):
        end = int(places[0]) + 1  # the prompt's last token predicts the response's first
        if sample.prompt not in prompts:
            prompts[sample.prompt] = routes[end - len(sample.prompt) : end].clone()
        found[sample] = Routes(prompts[sample.prompt], routes[places[1:]])
    return found


def sharing_prompt(routes: Sequence[Routes]) -> list[Routes]:
    """A group's routes with one set for the prompt. Passes of other shapes may have rounded it differently."""
    return [Routes(routes[0].prompt, own.response) for own in routes]


def _joined_routes(groups: Sequence[Sequence[Sample]], packed: bool) -> Tensor | None:
    """Each group's prompt, then its responses: all in one row, or a row for each group."""
    routes = [[sample.routes for sample in group if sample.routes is not None] for group in groups]
    if not any(routes):
        return None
    assert list(map(len, routes)) == list(map(len, groups)), "a pass replays the routes of all its samples or of none"
    rows = [torch.cat([group[0].prompt, *(own.response for own in group)]) for group in routes]
    return torch.cat(rows)[None] if packed else pad_sequence(rows, batch_first=True)


def _by_prompt(samples: Sequence[Sample]) -> list[list[Sample]]:
    return [list(group) for _, group in groupby(samples, key=lambda sample: id(sample.prompt))]


def _fill(samples: Sequence[Sample], budget: int, cost: Callable[[Sequence[Sample]], int]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    for sample in samples:
        if batch and cost([*batch, sample]) > budget:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch


def _row_length(sample: Sample) -> int:
    return len(sample.prompt) + (len(sample.ids) - 1 if sample.within is None else 0)


def _token_count(group: Sequence[Sample]) -> int:
    return len(group[0].prompt) + sum(len(sample.ids) - 1 for sample in group)


def _plain_cost(samples: Sequence[Sample]) -> int:
    return len(samples) * max(map(_row_length, samples))


def _shared_cost(samples: Sequence[Sample]) -> int:
    # Attention and Mamba layers pad a group's responses to the longest.
    return sum(
        len(group[0].prompt) + len(group) * max(len(sample.ids) - 1 for sample in group)
        for group in _by_prompt(samples)
    )
