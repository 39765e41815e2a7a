"""One rank of the collective check, as a program: it runs a training step's collectives and checks their values."""

import os
import sys
import traceback

import torch
from torch import distributed

_VALUES = 1 << 20  # for each rank: enough to leave the protocols of small messages


def exchange(backend: str) -> None:
    """Each rank sends its number, counted from 1, so that every result is known beforehand."""
    rank = int(os.environ["RANK"])
    count = int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, init_method=os.environ["RENDEZVOUS"], rank=rank, world_size=count)

    size = max(_VALUES // count, 1)
    numbers = torch.arange(1.0, count + 1, device=device)
    own = torch.full((count * size,), rank + 1.0, device=device)
    by_sender = numbers.repeat_interleave(size)

    total = own.clone()
    distributed.all_reduce(total)
    _compare("all-reduce", total, numbers.sum())
    gathered = torch.empty_like(own)
    distributed.all_gather(list(gathered.split(size)), own[:size])
    _compare("all-gather", gathered, by_sender)
    share = torch.empty_like(own[:size])
    distributed.reduce_scatter(share, list(by_sender.split(size)))
    _compare("reduce-scatter", share, count * numbers[rank])
    received = torch.empty_like(own)
    distributed.all_to_all_single(received, own)
    _compare("all-to-all", received, by_sender)
    distributed.barrier()
    distributed.destroy_process_group()


def _compare(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    if not bool((found == expected).all()):
        raise RuntimeError(f"{name} returned wrong values")


if __name__ == "__main__":
    try:
        exchange(sys.argv[1])
    except Exception as error:  # the check reports the last line
        traceback.print_exc()
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
        os._exit(1)  # NCCL's teardown would wait for the other ranks
