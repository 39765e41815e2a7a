"""Makes sure that all ranks were given the same rows, where each has built them for itself."""

import hashlib
from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer

from omni.datamodules.layouts.base import TableLayout
from omni.datamodules.sources import Source
from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import require


def check_same_rows(trainer: Trainer, sources: Sequence[Source]) -> None:
    """All ranks must call this. They share rows by number, so with other rows they would mix up their prompts."""
    built = [source for source in sources if isinstance(source.layout, TableLayout) and not source.layout.table.files]
    if not built or trainer.world_size == 1 or not torch.distributed.is_initialized():
        return
    ranks = Ranks(torch.distributed.get_rank(), trainer.world_size)
    of_each_rank = ranks.gather(lambda: list(map(_digest, built)))
    for source, digests in zip(built, zip(*of_each_rank, strict=True), strict=True):
        require(
            len(set(digests)) == 1,
            f"The ranks have different rows for `{source.name}`. Give each all rows in the same order, since Omni "
            "divides them itself. A `shuffle`, a `train_test_split` or random rows need a fixed seed.",
        )


def _digest(source: Source) -> tuple[int, str]:
    """Of the questions and media where they were read. Other columns may hold objects that differ by process."""
    keys = source.census.keys
    return len(source), hashlib.blake2b(keys).hexdigest() if keys else source.fingerprint
