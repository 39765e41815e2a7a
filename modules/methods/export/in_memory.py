"""Lets the first rank read the weights of a module in memory, however its strategy has spread them."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import nn
from torch.distributed.tensor import DTensor

from omni.modules.distributed.gathering import is_partitioned
from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import CannotWrite, OmniError
from omni.modules.methods.export.result import StepWeights
from omni.modules.sharding.store import Gatherable, StoredCheckpoint, write_shards


@contextmanager
def readable_weights(trained: Mapping[str, nn.Parameter], step: int, out: Path, ranks: Ranks) -> Iterator[StepWeights]:
    """All ranks must enter this block, and the first may then read without the others.

    Sharded weights go through files beside `out`, as in a checkpoint: no rank need have room for them all.
    """
    if not any(isinstance(weight, DTensor) or is_partitioned(weight) for weight in trained.values()):
        yield StepWeights(step, list(trained), lambda name: trained[name].detach().cpu())
        return
    unique = ranks.from_first(lambda: f".{out.resolve().name}.{uuid.uuid4().hex[:8]}.shards")
    scratch = (out if ranks.from_first(out.is_dir) else out.parent) / unique
    pieces = {
        name: Gatherable.of_weight(weight) if is_partitioned(weight) else weight for name, weight in trained.items()
    }

    def write() -> None:
        try:
            write_shards({"state_dict": pieces}, scratch, ranks)
        except CannotWrite as error:
            raise OmniError(f"Cannot write {out} ({error.strerror}). Make room, or choose another folder.") from error

    try:
        ranks.gather(write)
        stored: list[StoredCheckpoint] = []  # only the first rank opens it
        ranks.from_first(lambda: stored.append(StoredCheckpoint(scratch)))
        yield StepWeights(step, list(trained), lambda name: stored[0].weight(name))
    finally:
        if ranks.index == 0:
            shutil.rmtree(scratch, ignore_errors=True)
