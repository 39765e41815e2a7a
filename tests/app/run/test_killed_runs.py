"""A run that is killed, at whatever moment, goes on as if it had not been."""

import os
import pkgutil
import signal
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from tests import processes
from tests.helpers import read_jsonl
from tests.modules.rollout.episodes.playing import PLAYS

# An epoch is four steps, and a step two updates.
RUN = "fit --config tiny.yaml --data.train rows.csv --data.val rows.csv --data.prompts_per_step 2 --trainer.max_steps 8"
RUN += " --model.optimizer.rollouts_per_update 8 --model.optimizer.schedule cosine --model.rollout.max_new_tokens 8"
RUN += " --checkpoint.every_n_steps 1 --trainer.val_check_interval 6 --log.train_groups 2"
RUN += ' --data.rewards [{"name":"first_match","options":{"pattern":"[12]","with_thinking":true}}]'
RUN += " --trainer.default_root_dir"
# The process dies once this function has returned that often, and leaves that step as its latest.
MOMENTS = [
    ("omni.modules.engines.torch_engine:TorchEngine", "generate", 5, 3),  # after the first validation and three steps
    ("omni.modules:GRPO", "update", 3, 4),  # between two updates, right after an epoch's end
    ("torch", "save", 2, 5),  # with the file written, but not yet renamed
    ("omni.modules:GRPO", "validation_step", 1, 5),
    ("omni.app.run.folder:RunFolder", "remove_checkpoint", 1, 6),  # in the clearing of old checkpoints
]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """It lacks only the run folder at its end."""
    rows = tmp_path_factory.mktemp("data") / "rows.csv"
    rows.write_text("id,question,answer\n" + "".join(f"{n},Say {n}.,{n % 2 + 1}\n" for n in range(8)))
    return RUN.replace("rows.csv", str(rows))


@pytest.fixture(scope="module")
def whole(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("whole")
    assert processes.omni(command, folder) == 0
    return folder


def run_until_killed(options, owner, name, calls):
    owner, returns = pkgutil.resolve_name(owner), iter(range(calls - 1, -1, -1))
    function = getattr(owner, name)

    def fatal(*args, **kwargs):
        result = function(*args, **kwargs)
        if next(returns) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, fatal)
    return run(options.split())


def history(folder):
    records = read_jsonl(f"{folder}/metrics.jsonl")
    prompts = [[group["id"] for group in read_jsonl(file)] for file in sorted(Path(folder).glob("rollouts/train-*"))]
    return [(record["step"], record.get("train/learning_rate")) for record in records], prompts


@pytest.mark.parametrize(
    "moments",
    [
        pytest.param([("omni.modules:GRPO", "update", 9, 4)], id="once"),
        pytest.param(MOMENTS, id="five times", marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_ends_on_the_same_weights(command, whole, moments):
    for *moment, saved_step in moments:
        assert processes.finish(processes.start(run_until_killed, f"{command} run", *moment)) == -signal.SIGKILL
        assert RunFolder(Path("run")).latest_whole_step() == saved_step, moment
    assert processes.omni(f"{command} run") == 0
    assert history("run") == history(whole)
    weights = [torch.load(f"{folder}/checkpoints/step-000008.ckpt")["state_dict"] for folder in ("run", whole)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert sum(record.get("train/grad_norm", 0) > 0 for record in read_jsonl("run/metrics.jsonl")) > 4


@pytest.mark.slow
def test_a_run_that_is_killed_during_an_episode_ends_on_the_same_weights():
    options = f"fit --config tiny.yaml {PLAYS} --data.prompts_per_step 2 --model.rollout.group_size 4"
    options += " --data.val_fraction 0 --trainer.max_steps 3 --checkpoint.every_n_steps 1 --trainer.default_root_dir"
    assert run(f"{options} whole".split()) == 0
    # A step has at most three waves. After one of them, its results have been appended and its sessions are open.
    moment = ("omni.modules.rollout.episodes.waves:Waves", "_answer", 4)
    assert processes.finish(processes.start(run_until_killed, f"{options} run", *moment)) == -signal.SIGKILL
    assert RunFolder(Path("run")).latest_whole_step() == 1
    assert run(f"{options} run".split()) == 0
    weights = [torch.load(f"{folder}/checkpoints/step-000003.ckpt")["state_dict"] for folder in ("run", "whole")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert all(r["train/turns"] > 1 and r["train/grad_norm"] > 0 for r in read_jsonl("run/metrics.jsonl"))


@pytest.mark.vllm
@pytest.mark.slow
def test_with_vllm_a_killed_run_sees_the_same_prompts_and_the_restored_weights(command):
    options = f"{command} run --model.engine vllm --model.optimizer.learning_rate 0.01"
    assert run(f"{command} whole --model.optimizer.learning_rate 0.01".split()) == 0
    killed = processes.start(run_until_killed, options, "omni.modules:GRPO", "update", 9)
    assert processes.finish(killed) == -signal.SIGKILL
    assert run(options.split()) == 0
    assert history("run") == history("whole")
    assert max(record.get("train/token_mult_prob_error", 1) for record in read_jsonl("run/metrics.jsonl")) < 1.001
