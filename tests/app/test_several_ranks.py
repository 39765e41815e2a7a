"""The command on two ranks: engines, sharded checkpoints, and killed runs."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.modules.sharding.store import StoredCheckpoint
from tests import processes
from tests.app.run.test_killed_runs import run_until_killed
from tests.helpers import OMNI, read_jsonl
from tests.modules.rollout.episodes.playing import PLAYS

TWO = "fit --config tiny.yaml --trainer.devices 2 --data.prompts_per_step 3 --data.max_val_prompts 1"
SHARDED = f"{TWO} --trainer.strategy fsdp --model.sharding.expert_parallel_size 2 --model.loss.kl_coefficient 0.1"
SHARDED += " --model.policy.train_vision true --model.optimizer.rollouts_per_update 12 --trainer.max_steps 4"
SHARDED += " --checkpoint.every_n_steps 1 --checkpoint.keep null"
BY_PHASE = "--model.sharding.offload_by_phase true"
SPLIT = "--model.sharding.context_parallel_size 2 --model.policy.micro_batch_tokens 64"  # less than any prompt
SPLIT_WITH_VLLM = f"{TWO} --trainer.strategy fsdp --model.sharding.expert_parallel_size 2 {SPLIT} {BY_PHASE}"
SPLIT_WITH_VLLM += " --model.engine vllm --model.vllm.tensor_parallel_size 2 --trainer.max_steps 3"
SPLIT_WITH_VLLM += " --checkpoint.every_n_steps 1"


def command(options, folder):
    return [*options.split(), "--trainer.default_root_dir", str(folder)]


def fit(options, folder, ranks=2):
    return processes.finish(processes.start(run, command(options, folder), ranks=ranks))


def steps(folder):
    return [record for record in read_jsonl(f"{folder}/metrics.jsonl") if "train/loss" in record]


def stored(folder, step):
    whole = StoredCheckpoint(Path(folder, f"checkpoints/step-{step:06d}.ckpt")).whole()
    return whole["state_dict"], whole["optimizer_states"][0]["state"]


def shared_memory_with_a_fixed_name():
    """The files of vLLM's CPU collectives that would keep the next run on this machine from starting."""
    return set(Path("/dev/shm").glob("-*-cpushm_*"))


@pytest.fixture(scope="module")
def sharded_run(tmp_path_factory):
    """With the torch engine, and a validation in which one rank has no prompt."""
    folder = tmp_path_factory.mktemp("sharded")
    assert fit(SHARDED, folder) == 0
    return folder


@pytest.fixture(scope="module")
def split_run(tmp_path_factory):
    """The two ranks form one vLLM, and share out the experts and every sequence."""
    folder = tmp_path_factory.mktemp("split")
    left_by_others = shared_memory_with_a_fixed_name()
    assert fit(SPLIT_WITH_VLLM, folder) == 0
    assert shared_memory_with_a_fixed_name() == left_by_others
    return folder


def assert_agreement(folder, bound):
    assert [record["step"] for record in steps(folder)] == [1, 2, 3]
    assert all(r["train/grad_norm"] > 0 and r["train/token_mult_prob_error"] < bound for r in steps(folder))
    assert len({group["id"] for group in read_jsonl(f"{folder}/rollouts/train-000003.jsonl")}) == 3


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ("--trainer.strategy deepspeed_stage_3", 1.001),
        (
            "--trainer.strategy fsdp --trainer.precision bf16-mixed --model.loss.kl_coefficient 0.1"
            f" --model.policy.activation_checkpointing true {SPLIT}",
            1.05,
        ),
    ],
    ids=["zero 3", "fsdp in bf16, split"],
)
def test_vllm_on_each_rank_agrees_after_updates(options, bound):
    left_by_others = shared_memory_with_a_fixed_name()
    assert fit(f"{TWO} {options} --model.engine vllm --trainer.max_steps 3", "run") == 0
    assert shared_memory_with_a_fixed_name() == left_by_others
    assert_agreement("run", bound)


@pytest.mark.vllm
def test_vllm_agrees_with_a_trainer_that_splits_experts_and_sequences(split_run):
    assert_agreement(split_run, 1.001)


@pytest.mark.vllm
@pytest.mark.slow
def test_such_a_run_resumes_exactly_after_a_kill(split_run):
    arguments = (" ".join(command(SPLIT_WITH_VLLM, "run")), "omni.modules:GRPO", "update", 2)
    assert processes.finish(processes.start(run_until_killed, *arguments, ranks=2)) == -signal.SIGKILL
    assert RunFolder(Path("run")).latest_whole_step() == 1
    assert fit(SPLIT_WITH_VLLM, "run") == 0
    assert_agreement("run", 1.001)
    torch.testing.assert_close(stored("run", 3), stored(split_run, 3), atol=0, rtol=0)


@pytest.mark.vllm
@pytest.mark.slow
def test_two_ranks_that_form_one_vllm_play_episodes():
    options = f"{TWO} {PLAYS} --trainer.strategy fsdp --model.engine vllm --model.vllm.tensor_parallel_size 2"
    assert fit(f"{options} --model.rollout.group_size 4 --trainer.max_steps 2", "run") == 0
    assert all(r["train/turns"] > 1 and r["train/token_mult_prob_error"] < 1.001 for r in steps("run"))


def test_the_torch_engine_samples_from_a_sharded_model(sharded_run):
    assert all(record["train/token_mult_prob_error"] < 1.001 for record in steps(sharded_run))
    assert steps(sharded_run)[-1]["train/kl"] > 0


def test_offloading_by_phase_ends_on_the_same_weights(sharded_run):
    assert fit(f"{SHARDED} {BY_PHASE}", "run") == 0
    torch.testing.assert_close(stored("run", 4), stored(sharded_run, 4), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [SHARDED, f"{SHARDED} {BY_PHASE}"], ids=["resident", "by phase"])
def test_a_run_killed_during_a_save_ends_as_if_it_had_not_been(sharded_run, options):
    """The tower's video weights are trained, but never get a gradient, which must not break the resume."""
    # Each rank writes one file for each step, and dies once it has written its third.
    arguments = (" ".join(command(options, "run")), "omni.modules.sharding.store", "write_safetensors", 3)
    assert processes.finish(processes.start(run_until_killed, *arguments, ranks=2)) == -signal.SIGKILL
    assert Path("run/checkpoints/step-000003.partial").exists()
    assert fit(options, "run") == 0
    torch.testing.assert_close(stored("run", 4), stored(sharded_run, 4), atol=0, rtol=0)
    assert [record["train/reward"] for record in steps("run")] == [
        record["train/reward"] for record in steps(sharded_run)
    ]
    assert not list(Path("run/checkpoints").glob("*.partial"))


@pytest.mark.slow
def test_a_checkpoint_passes_through_other_strategies_rank_counts_and_teams(sharded_run):
    """With a learning rate of 0 and a first moment that never moves, what comes out is what was loaded."""
    shutil.copytree(sharded_run, "run")
    options = f"{SHARDED} --model.sharding.expert_parallel_size 1 --model.optimizer.learning_rate 0"
    options += " --model.optimizer.betas [0.99999999,0.99999999] --model.rollout.max_new_tokens 4"
    weights, moments = stored(sharded_run, 4)
    in_a_team_of_3 = f"deepspeed_stage_3 {SPLIT} --model.sharding.context_parallel_size 3"
    for step, (strategy, ranks) in enumerate([(in_a_team_of_3, 3), ("auto", 1), (f"fsdp {SPLIT}", 4)], 5):
        more = f"--trainer.strategy {strategy} --trainer.devices {ranks} --trainer.max_steps {step}"
        assert fit(f"{options} {more}", "run", ranks) == 0
        for state in moments.values():
            state["step"] = state["step"] * 0 + 2 * step
        torch.testing.assert_close(stored("run", step)[0], weights, atol=0, rtol=0)
        torch.testing.assert_close(stored("run", step)[1], moments, atol=1e-8, rtol=1e-5)


@pytest.mark.slow
def test_the_command_starts_its_own_ranks():
    subprocess.run([OMNI, *command(f"{TWO} --trainer.max_steps 1", "run")], check=True, timeout=600)
    assert steps("run")[0]["train/grad_norm"] > 0


def test_a_checkpoint_that_lacks_a_ranks_file_is_passed_over(sharded_run, caplog):
    shutil.copytree(sharded_run, "run")
    Path("run/checkpoints/step-000004.ckpt/rank-00001-000.safetensors").unlink()
    assert RunFolder(Path("run")).latest_whole_step() == 3
    assert "rows of state_dict/" in caplog.text


def test_a_sharded_checkpoint_exports(sharded_run):
    assert run(["export", str(sharded_run), "out", "--float32"]) == 0
    exported, (trained, _) = safetensors.torch.load_file("out/model.safetensors"), stored(sharded_run, 4)
    experts = trained["policy.model.language_model.model.layers.1.mixer.experts.up_proj"]
    for number, expert in enumerate(experts):
        assert torch.equal(exported[f"language_model.backbone.layers.1.mixer.experts.{number}.up_proj.weight"], expert)
