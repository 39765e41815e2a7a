"""Filling the hub's cache for several ranks, without all of them asking the hub at once."""

from collections.abc import Callable
from functools import partial

import torch
from lightning.pytorch import Trainer

from omni.datamodules.tables.repositories import Commits
from omni.modules.distributed.ranks import Ranks


def fetch_in_turn(trainer: Trainer, fetch: Callable[[], object], commits: Commits) -> None:
    """Calls `fetch` on the first rank, and then on the first rank of each other node, whose cache may be its own.

    All ranks must call this. They end with the `commits` that the first rank's `fetch` entered, or with its error.
    """
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return
    ranks = Ranks(torch.distributed.get_rank(), trainer.world_size)

    def take_turn(has_turn: bool) -> Commits:
        if has_turn:
            fetch()
        return commits

    for has_turn in (trainer.is_global_zero, trainer.local_rank == 0 and not trainer.is_global_zero):
        commits.update(ranks.gather(partial(take_turn, has_turn))[0])
