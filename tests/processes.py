"""New processes that have the libraries imported already, which saves a quarter of a minute each."""

import gc
import multiprocessing
import os
import socket
import sys
import time
from multiprocessing.connection import wait

import torch

from omni.app.commands import run

FORKED = multiprocessing.get_context("forkserver")
# Only from PYTHONPATH or installed: the server lacks pytest's import path, and passes over what it cannot import.
FORKED.set_forkserver_preload(
    [
        "warm_start",
        "omni.app.commands",
        "omni.app.fit",
        "pytest",
        "transformers.models.parakeet.modeling_parakeet",
        "transformers.models.radio.modeling_radio",
    ]
)
_RESERVATIONS = []


def reserve_port():
    """A loopback port for a server that starts later. The kernel gives it to no one else in the meantime.

    A port that is only looked up may be taken within seconds, by one of the many that gloo opens in another test.
    Servers can still listen on this one, since they too set SO_REUSEADDR.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _RESERVATIONS.append(reservation)
    return reservation.getsockname()[1]


def start(function, *arguments, ranks=1, forked=True):
    """As a cluster would: each rank by itself, told of the others by its environment. CUDA needs `forked` false."""
    context = FORKED if forked else multiprocessing.get_context("spawn")
    shared = {"WORLD_SIZE": str(ranks), "NODE_RANK": "0"}
    if ranks > 1:
        shared["MASTER_PORT"] = str(reserve_port())
    of_other_runs = ("RANK", "LOCAL_RANK", "MASTER_PORT", *shared)
    inherited = {name: value for name, value in os.environ.items() if name not in of_other_runs}
    own = [shared | {"LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
    processes = [context.Process(target=_enter, args=(inherited | extra, function, arguments)) for extra in own]
    for process in processes:
        process.start()
    return processes


def finish(processes, seconds=600):
    """The first exit status that is not 0, if any. The other processes are then ended."""
    deadline = time.monotonic() + seconds
    try:
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            assert wait(running, deadline - time.monotonic()), "the processes hang"
            if any(process.exitcode for process in processes):
                break
        return next((process.exitcode for process in processes if process.exitcode), 0)
    finally:
        for process in processes:
            process.kill()
            process.join()


def omni(options, *more, ranks=1):
    return finish(start(run, [*options.split(), *map(str, more)], ranks=ranks))


def _enter(environment, function, arguments):
    gc.freeze()  # or every full collection walks through all the libraries, and copies their pages
    os.environ.clear()
    os.environ |= environment
    torch.set_num_threads(1)
    sys.exit(function(*arguments))
