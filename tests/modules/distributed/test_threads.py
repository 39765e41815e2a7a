"""Each rank computes with its share of the cores, whoever started it."""

import os

import pytest
import torch

from omni.app.commands import run
from omni.modules.distributed import threads

SRUN = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2", "SLURM_CPUS_ON_NODE": "96"}
ONE_TASK_A_NODE = SRUN | {"SLURM_STEP_NUM_TASKS": "2"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets what a process finds at its start. No thread is made."""

    def set_up(cores, variables, torch_default=64, quota=None):
        count = [int(variables.get("OMP_NUM_THREADS", torch_default))]
        monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
        monkeypatch.setattr(torch, "set_num_threads", count.append)
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(cores), raising=False)
        monkeypatch.setattr(threads, "_CPU_QUOTA", tmp_path / "cpu.max")
        if quota:
            (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
        for name in ("OMP_NUM_THREADS", *SRUN, *TORCHRUN):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_up


@pytest.mark.parametrize(
    ("cores", "variables", "expected"),
    [
        pytest.param(128, {}, 16, id="no launcher"),
        pytest.param(4, {}, 1, id="more ranks than cores"),
        pytest.param(12, SRUN, 12, id="srun binds each rank"),
        pytest.param(128, SRUN, 12, id="srun binds nothing"),
        pytest.param(12, SRUN | {"OMP_NUM_THREADS": "1"}, 12, id="enroot's default"),
        pytest.param(128, TORCHRUN | {"OMP_NUM_THREADS": "1"}, 16, id="torchrun's default"),
        pytest.param(64, ONE_TASK_A_NODE | TORCHRUN | {"OMP_NUM_THREADS": "1"}, 8, id="torchrun under srun"),
        pytest.param(128, TORCHRUN | {"OMP_NUM_THREADS": "5"}, 5, id="the user's choice"),
        pytest.param(128, {"OMP_NUM_THREADS": "1"}, 1, id="the user's choice of one"),
    ],
)
def test_threads_of_one_of_eight_ranks(machine, cores, variables, expected):
    machine(cores, variables)
    assert threads.take_core_share(8) == torch.get_num_threads() == expected


@pytest.mark.parametrize(("quota", "expected"), [("max", 64), ("1600000", 8), ("50000", 1)])
def test_a_containers_quota_limits_the_share(machine, quota, expected):
    machine(128, {}, quota=quota)
    assert threads.core_share(2) == expected


def test_a_single_rank_takes_no_more_threads_than_torch_would(machine):
    machine(128, {}, torch_default=64)
    assert threads.take_core_share(1) == 64


def test_a_run_takes_its_share_and_says_so(machine, capsys):
    machine(6, {})
    options = "--trainer.max_steps 1 --data.prompts_per_step 1 --data.val_fraction 0 --model.rollout.max_new_tokens 1"
    assert run(f"fit --config tiny.yaml {options}".split()) == 0
    assert torch.get_num_threads() == 6
    assert "CPU threads of each rank: 6." in "".join(capsys.readouterr())
