"""Context parallelism: neighbouring ranks each hold a part of a long row, and trade tokens for heads where they mix.

Most layers treat each token alone, and so run on a rank's own part. Attention and recurrent layers treat each head
alone. Before them, an all-to-all gives every rank all tokens for some of the heads, and another undoes it, as in
DeepSpeed's Ulysses. So kernels, masks, windows and shared prompts see whole rows.

Shapes: N ranks, B rows of L tokens, of which each rank holds P. H heads of width D.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._functional_collectives import all_to_all_single, wait_tensor

Item = TypeVar("Item")
Channels = Sequence[tuple[int, int]]  # parts that lie side by side: the heads of each, and their width


@dataclass(frozen=True, eq=False)
class Team:
    """The ranks that run a split pass together. All must call its methods, in the same order."""

    group: ProcessGroup
    size: int
    index: int  # of this rank within it

    @classmethod
    def of_neighbours(cls, size: int, timeout: timedelta | None) -> Self:
        """Divide the run into teams, and return this rank's. All ranks must call this."""
        group, _ = torch.distributed.new_subgroups(size, timeout=timeout)
        return cls(group, size, torch.distributed.get_rank() % size)

    @property
    def is_first(self) -> bool:
        """The first rank fetches the samples of a split pass, and alone gets its results."""
        return self.index == 0

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its count of `rows`, in turn, and join those that arrive. Gradients take the way back."""
        return wait_tensor(all_to_all_single(rows.contiguous(), list(received), list(sent), self.group))

    def to_first(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """All ranks' `rows`, of which they have `counts`, joined on the first rank. The others get none."""
        sent = [len(rows)] + [0] * (self.size - 1)
        return self.exchange(rows, sent, counts if self.is_first else [0] * self.size)

    def from_first(self, item: Item) -> Item:
        """The first rank's `item`, on every rank."""
        items = [item]
        first = torch.distributed.get_rank() - self.index
        torch.distributed.broadcast_object_list(items, src=first, group=self.group)
        return item if self.is_first else items[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A team belongs to the processes of one run, so a pickled policy has none."""
        return type(None), ()


@dataclass(frozen=True, eq=False)
class Split:
    """How rows of `length` tokens lie on a team: in equal, consecutive parts. A decoder takes it as `split`.

    Padding fills the last parts up. It is dropped before any layer mixes tokens.
    """

    team: Team
    length: int

    @property
    def part_length(self) -> int:
        return math.ceil(self.length / self.team.size)

    def own(self, rows: Tensor, dim: int = 1) -> Tensor:
        """A copy of this rank's part of whole `rows`, whose tokens lie along `dim`. Padding is zero."""
        start = min(self.team.index * self.part_length, self.length)
        held = rows.narrow(dim, start, min(self.part_length, self.length - start))
        padding = list(rows.shape)
        padding[dim] = self.part_length - held.shape[dim]
        return torch.cat([held, rows.new_zeros(padding)], dim=dim)

    def heads(self, count: int, key_count: int) -> "Heads":
        """For a layer with `count` heads, of which equal runs share one of `key_count` keys."""
        return Heads(self, count, key_count)


@dataclass(frozen=True, eq=False)
class Heads:
    """The heads of one layer, dealt to a team in consecutive runs.

    A key head goes to every rank that has one of its heads. If N does not divide H, the last head is repeated, and
    the outputs of its copies are dropped. So any number of heads suits any team.
    """

    split: Split
    count: int
    key_count: int

    def own(self, weight: Tensor) -> Tensor:
        """This rank's rows of a `weight` [H or key heads, ...]."""
        dealt = self._dealt(weight, dim=0)
        return dealt.unflatten(0, (self.split.team.size, -1))[self.split.team.index]

    def own_channels(self, weight: Tensor, channels: Channels) -> Tensor:
        """This rank's rows of a `weight` that has one for each of a convolution's `channels`."""
        return torch.cat([self.own(part).flatten(0, 1) for part in cut_by_heads(weight, channels, dim=0)])

    def whole_rows(self, *parts: Tensor) -> list[Tensor]:
        """Each [B, P, H or key heads, D] to [B, L, this rank's heads, D]. They must have one dtype."""
        size = self.split.team.size
        by_rank = [self._dealt(part, dim=2).flatten(2).unflatten(2, (size, -1)).transpose(0, 2) for part in parts]
        arrived = self._exchange(torch.cat(by_rank, dim=-1).flatten(0, 1))
        rows = arrived[: self.split.length].transpose(0, 1).split([part.shape[-1] for part in by_rank], dim=-1)
        return [row.unflatten(-1, (-1, part.shape[-1])) for row, part in zip(rows, parts, strict=True)]

    def whole_channels(self, inputs: Tensor, channels: Channels, rates: Tensor) -> tuple[Tensor, Tensor]:
        """`whole_rows` for a recurrent layer: its convolution's `inputs` [B, P, channels], and `rates` [B, P, H, D]."""
        *parts, rates = self.whole_rows(*cut_by_heads(inputs, channels, dim=2), rates.to(inputs.dtype))
        # A view would keep all that has arrived until the backward pass.
        return torch.cat([part.flatten(2) for part in parts], dim=-1), rates.clone()

    def attend(self, attention: Callable[..., Tensor], *states: Tensor) -> Tensor:
        """Run `attention` on whole rows of queries, keys and values. Both take [B, heads, tokens, D] of each.

        Both give [B, tokens, heads, D], as transformers' attention functions do.
        """
        whole = self.whole_rows(*(each.transpose(1, 2) for each in states))
        return self.own_tokens(attention(*(each.transpose(1, 2) for each in whole)))

    def own_tokens(self, rows: Tensor) -> Tensor:
        """The way back: [B, L, this rank's heads, D] to [B, P, H, D]."""
        size = self.split.team.size
        by_token = rows.transpose(0, 1)
        if padding := size * self.split.part_length - self.split.length:
            by_token = torch.cat([by_token, by_token.new_zeros(padding, *by_token.shape[1:])])
        by_rank = self._exchange(by_token).unflatten(0, (size, -1))  # [N, P, B, that rank's heads, D]
        return by_rank.transpose(0, 2).flatten(2, 3)[:, :, : self.count].contiguous()

    def _exchange(self, rows: Tensor) -> Tensor:
        counts = [self.split.part_length] * self.split.team.size
        return self.split.team.exchange(rows, counts, counts)

    def _dealt(self, states: Tensor, dim: int) -> Tensor:
        """With the first rank's heads or key heads along `dim`, then the next one's."""
        heads, key_heads = deal_heads(self.count, self.key_count, self.split.team.size)
        order = heads if states.shape[dim] == self.count else key_heads
        if order == tuple(range(states.shape[dim])):
            return states
        return states.index_select(dim, _on_device(order, states.device))


def cut_by_heads(joined: Tensor, channels: Channels, dim: int) -> list[Tensor]:
    """The parts that lie along `dim`, each with two dimensions in its place: heads and width."""
    parts = joined.split([heads * width for heads, width in channels], dim)
    return [part.unflatten(dim, shape) for part, shape in zip(parts, channels, strict=True)]


@lru_cache(maxsize=256)
def deal_heads(count: int, key_count: int, ranks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The heads of all `ranks`, one rank after another, and likewise their key heads. Each rank has equally many."""
    each = math.ceil(count / ranks)
    heads = tuple(min(head, count - 1) for head in range(each * ranks))
    per_key = count // key_count
    sharing = math.gcd(each, per_key)  # neighbours that are on one rank and have one key, wherever a run begins
    return heads, tuple(head // per_key for head in heads[::sharing])


@lru_cache(maxsize=256)  # every layer of a pass asks, and a copy to the GPU makes the host wait
def _on_device(indices: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later pass may keep them for its backward pass
        return torch.tensor(indices).to(device)
