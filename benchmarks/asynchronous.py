"""The same work in step with a server and ahead of it. Server and trainer get half of the cores, or one GPU, each."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from measuring import ENVIRONMENT, as_flags, omni_fit
from workloads import WORKLOADS, write_rows

WORKLOAD = replace(WORKLOADS["long"], new_tokens=32)
STEPS = 5


def confine(half: int, cores: list[int]) -> None:
    """Every process that starts from now on."""
    own = cores[half::2]
    os.sched_setaffinity(0, own)
    ENVIRONMENT.update(OMP_NUM_THREADS=str(len(own)), VLLM_CPU_OMP_THREADS_BIND="nobind")
    if torch.cuda.is_available():
        ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[half]


def main(folder: Path) -> None:
    if torch.cuda.device_count() == 1:
        sys.exit("This needs two GPUs, or none: set CUDA_VISIBLE_DEVICES.")
    write_rows(WORKLOAD, STEPS + 1, folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = WORKLOAD.omni_options(folder) | {
        "model.engine": "server",
        "model.server.urls": [f"http://127.0.0.1:{port}"],
        "model.server.start_timeout": 300,
        "model.loss.importance_correction": True,
    }
    cores = sorted(os.sched_getaffinity(0))
    confine(0, cores)
    command = [sys.executable, "-m", "omni.app.main", "serve", f"--port={port}", *as_flags(options)]
    server = subprocess.Popen(command, env=ENVIRONMENT, stdout=sys.stderr, start_new_session=True)
    confine(1, cores)
    try:
        for age in (0, 1):
            result = omni_fit(folder, STEPS, options | {"model.rollout.max_age": age})
            phases = ", ".join(f"{phase} {result.median(phase):.2f}" for phase in ("refit", "generate", "update"))
            print(f"max_age {age}: {result.spread()}, {phases}", flush=True)
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
