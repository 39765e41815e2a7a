"""Filling the hub's cache for several ranks, without all of them asking the hub at once."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from omni.datamodules.tables.repositories import Commits
from omni.modules.errors import OmniError


def fetch_in_turn(trainer: Trainer, fetch: Callable[[], object], commits: Commits) -> None:
    """Calls `fetch` on the first rank, and then on the first rank of each other node, whose cache may be its own.

    All ranks must call this. They end with the `commits` that the first rank's `fetch` entered, or with its error.
    """
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return
    for has_turn in (trainer.is_global_zero, trainer.local_rank == 0 and not trainer.is_global_zero):
        outcome: Commits | OmniError = commits
        try:
            if has_turn:
                fetch()
        except OmniError as error:
            outcome = error
        outcomes: list[Any] = [None] * trainer.world_size
        torch.distributed.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, OmniError):
                raise outcome
        commits.update(outcomes[0])
