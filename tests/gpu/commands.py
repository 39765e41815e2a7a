"""The `omni` command in a process of its own, since neither CUDA nor vLLM's memory pool can start twice in one."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

from tests.helpers import OMNI, read_jsonl

TINY = "--config tiny.yaml --trainer.accelerator cuda --trainer.precision bf16-mixed"
SECONDS = 900  # the first run compiles Triton's kernels


@contextmanager
def started(options, **environment):
    """The running command. Afterwards it is ended, with all the ranks or workers that it has started."""
    process = subprocess.Popen([OMNI, *options.split()], env=os.environ | environment, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def omni(options, **environment):
    with started(options, **environment) as process:
        return process.wait(SECONDS)


def fit_three_steps(options, **environment):
    """Asserts that the weights move, and that the engine follows them."""
    command = f"fit {TINY} --trainer.max_steps 3 --data.max_val_prompts 4 --trainer.default_root_dir run {options}"
    assert omni(command, **environment) == 0
    steps = [record for record in read_jsonl("run/metrics.jsonl") if "train/loss" in record]
    assert [record["step"] for record in steps] == [1, 2, 3]
    assert all(record["train/grad_norm"] > 0 for record in steps)
    assert max(record["train/token_mult_prob_error"] for record in steps) < 1.05
