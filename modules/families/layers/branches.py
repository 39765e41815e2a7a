"""For layers that get one packed row: how to take it apart by its `branches`, and put it together again."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from omni.modules.types.samples import Branches


def unpack(row: Tensor, branches: Sequence[Branches]) -> Iterator[tuple[Branches, Tensor, Tensor | None]]:
    """For each group in `row` [L, ...]: its prompt [P, ...] and its right-padded responses [G, R, ...]."""
    pieces = iter(row.split([length for group in branches for length in (group.prompt, sum(group.responses))]))
    for group in branches:
        prompt = next(pieces)
        responses = next(pieces)
        if not group.responses:
            yield group, prompt, None
            continue
        if len(set(group.responses)) > 1:
            responses = responses.index_select(0, _padding_indices(group.responses, row.device)[0])
        yield group, prompt, responses.unflatten(0, (len(group.responses), -1))


def strip_padding(responses: Tensor, group: Branches) -> Tensor:
    """The rows of `responses` [G, R, ...], one after another and without their padding."""
    joined = responses[:, : max(group.responses)].flatten(0, 1)
    if len(set(group.responses)) == 1:
        return joined
    return joined.index_select(0, _padding_indices(group.responses, responses.device)[1])


@lru_cache(maxsize=256)
def sequence_numbers(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """[1, sum of lengths]: to which sequence each token belongs, as kernels for packed rows want it."""
    with torch.inference_mode(False):
        return torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(torch.tensor(lengths))[None].to(device)


@lru_cache(maxsize=256)  # every layer of a pass asks, and a copy to the GPU makes the host wait
def _padding_indices(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The lookup that pads joined sequences, by repeating their last token, and the lookup that undoes it."""
    with torch.inference_mode(False):  # a later pass may keep them for its backward pass
        sizes = torch.tensor(lengths)[:, None]
        columns = torch.arange(max(lengths))
        padded = sizes.cumsum(0) - sizes + columns.minimum(sizes - 1)
        return padded.flatten().to(device), (columns < sizes).flatten().nonzero()[:, 0].to(device)
