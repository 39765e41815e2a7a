"""For layers that get one packed row of shared prompts: how to take it apart by its `branches`, and back."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni.modules.types.samples import Branches


def unpack(row: Tensor, branches: Sequence[Branches]) -> Iterator[tuple[Branches, Tensor, Tensor | None]]:
    """For each group in `row` [L, ...]: its prompt [P, ...] and its right-padded responses [G, R, ...]."""
    pieces = iter(row.split([length for group in branches for length in (group.prompt, *group.responses)]))
    for group in branches:
        prompt = next(pieces)
        responses = [next(pieces) for _ in group.responses]
        yield group, prompt, pad_sequence(responses, batch_first=True) if responses else None


def strip_padding(responses: Tensor, group: Branches) -> list[Tensor]:
    """The rows of `responses` [G, R, ...], each cut back to its own length."""
    return [row[:length] for row, length in zip(responses.unbind(), group.responses, strict=True)]
