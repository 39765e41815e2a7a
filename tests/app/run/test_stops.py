"""Every stop that can save the last whole step does, and the run then goes on as if it had not stopped."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.app.run.stops.causes import out_of_memory
from omni.modules import GRPO, OmniError
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.errors import require
from omni.modules.training.guards import Guard
from omni.modules.training.skipping import SkippedUpdates, spoiling_the_gradient
from tests import processes
from tests.app.run.accidents import assert_same_state, fit, state, steps_saved, with_accident
from tests.helpers import wait_until

SIX = "--trainer.max_steps 6 --trainer.val_check_interval 3"
TWO_UPDATES = "--model.optimizer.rollouts_per_update 4"

pytestmark = pytest.mark.usefixtures("inputs")


def metrics(folder="run"):
    return {name: series for name, series in RunFolder(Path(folder)).read().metrics.items() if "time/" not in name}


def assert_resumes_like(undisturbed, options=SIX):
    Path("outage").unlink(missing_ok=True)
    assert fit(options) == 0
    assert_same_state(state("run", 6), state(undisturbed, 6))
    assert metrics() == metrics(undisturbed)


@pytest.mark.parametrize(
    ("kind", "step", "saved", "told"),
    [
        ("outage", 6, 5, "the judge is down"),
        ("outage-in-validation", 3, 3, "the judge is down"),
        ("outage-in-validation", 6, 6, "the judge is down"),
        ("memory", 5, 4, "Out of memory in training (CUDA out of memory. Tried to allocate 2.00 GiB)"),
    ],
)
def test_a_failure_saves_the_last_whole_step(undisturbed, capsys, kind, step, saved, told):
    assert fit(f"{SIX} {with_accident(kind, step)}") == 1
    errors = capsys.readouterr().err
    assert told in errors
    assert ("micro_batch_tokens" in errors) == (kind == "memory")
    assert f"Step {saved} is saved. To go on from step {saved}" in errors
    assert steps_saved() == [saved]
    assert_resumes_like(undisturbed)
    assert "Held-out reward" in capsys.readouterr().out


def test_a_guard_saves_the_step_after_which_it_stops(undisturbed, monkeypatch):
    checks = iter([None, None, OmniError("they disagree")])

    def check(*_):
        if error := next(checks):
            raise error

    with monkeypatch.context() as patch:
        patch.setattr(Guard, "check_agreement", check)
        assert fit(SIX) == 1
    assert steps_saved() == [3]
    assert_resumes_like(undisturbed)


@pytest.mark.parametrize(
    "options",
    [
        "--method sft",
        "--model.rollout.carry_over 0.5 --model.loss.importance_correction true",
        pytest.param("--model.lora.rank 2 --model.sharding.offload_by_phase true", marks=pytest.mark.slow),
    ],
)
def test_a_step_that_is_cut_short_leaves_no_trace_in_the_checkpoint(options):
    options += " --trainer.max_steps 4 --trainer.limit_val_batches 0"
    assert fit(options, "whole") == 0
    assert fit(f"{options} {with_accident('memory', 3)}") == 1
    assert steps_saved() == [2]
    assert fit(options) == 0
    assert_same_state(state("run", 4), state("whole", 4))


def test_a_step_that_has_made_some_of_its_updates_is_never_saved(capsys):
    assert fit(f"{SIX} {TWO_UPDATES} --checkpoint.every_n_steps 2 {with_accident('memory', 4, update=1)}") == 1
    assert steps_saved() == [2]
    assert "Step 3 cannot be saved: the next step had begun to change the weights" in capsys.readouterr().err


def test_an_update_that_fails_halfway_is_never_saved(monkeypatch):
    step, calls = torch.optim.AdamW.step, iter([False, False, True])

    def fail_afterwards(*args, **kwargs):
        step(*args, **kwargs)
        if next(calls):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim.AdamW, "step", fail_afterwards)
    assert fit(SIX) == 1
    assert not steps_saved()


def test_one_bad_gradient_is_skipped_and_counted(undisturbed, capsys):
    assert fit(f"{SIX} --checkpoint.every_n_steps 4 {with_accident('nan', 4, until=4)}") == 0
    assert "Step 4 gave a loss of" in capsys.readouterr().err
    assert list(metrics()["train/skipped_updates"].values()) == [0, 0, 0, 1, 0, 0]
    assert_same_state(state("run", 4), state(undisturbed, 3))
    assert all(weight.isfinite().all() for weight in state("run", 6)[0].values())


def test_too_many_bad_gradients_stop_the_run_with_its_last_good_weights(undisturbed, capsys):
    assert fit(f"--trainer.max_steps 20 {with_accident('nan', 4)}") == 1
    assert "has happened in step 4, 5, 6" in capsys.readouterr().err
    assert steps_saved() == [5]
    assert_same_state(state("run", 5), state(undisturbed, 3))
    assert fit(f"--trainer.max_steps 7 {with_accident('nan', 4)}") == 1  # repeating the command gets no further
    assert steps_saved() == [5]


def test_a_guard_removes_no_earlier_checkpoint_and_is_not_forgotten(monkeypatch, capsys):
    assert fit("--trainer.max_steps 1 --checkpoint.keep 1") == 0
    monkeypatch.setattr(Guard, "check_agreement", lambda *_: require(False, "they disagree"))
    assert fit("--trainer.max_steps 2 --checkpoint.keep 1 --trainer.limit_val_batches 0") == 1
    assert steps_saved() == [1, 2]
    assert [fit("--trainer.max_steps 2"), run(["export", "run", "out"])] == [0, 0]
    assert capsys.readouterr().err.count("The run failed at step 2: they disagree") == 2
    monkeypatch.setattr(GRPO, "on_train_batch_end", lambda *_: None)  # as in a subclass that does not call it
    assert fit("--trainer.max_steps 5") == 1


class Counting(Callback):
    def __init__(self) -> None:
        self.steps = []

    def on_train_batch_start(self, trainer, *_):
        self.steps.append(f"start {trainer.global_step + 1}")

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(f"end {trainer.global_step}")

    def state_dict(self):
        return {"steps": self.steps}

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["saves"] = self.saves = getattr(self, "saves", 0) + 1


@pytest.mark.parametrize("accident", [with_accident("outage", 4), with_accident("outage-in-validation", 3)])
def test_a_users_callback_is_saved_as_it_was_after_the_step(accident):
    assert fit(f"{SIX} {accident} --trainer.callbacks+ {__name__}.Counting") == 1
    checkpoint = torch.load("run/checkpoints/step-000003.ckpt")
    assert checkpoint["callbacks"]["Counting"]["steps"] == [f"{at} {n}" for n in (1, 2, 3) for at in ("start", "end")]
    assert checkpoint["saves"] == 1


def test_parked_tensors_are_saved_without_the_slab_that_they_lie_in():
    options = "--trainer.max_steps 2 --trainer.limit_val_batches 0 --model.sharding.offload_by_phase true"
    assert fit(f"{options} {with_accident('outage', 2)}") == 1
    moments = [moment for entry in state("run", 1)[1].values() for moment in entry.values()]
    assert moments
    assert all(moment.untyped_storage().nbytes() == moment.nbytes for moment in moments)


def test_a_bad_gradient_in_a_later_update_stops_the_run_once_the_step_is_whole():
    options = f"{SIX} {TWO_UPDATES} --model.optimizer.max_skipped_steps 0"
    assert fit(f"{options} {with_accident('nan', 2, update=1)}") == 1
    assert steps_saved() == [2]
    assert {float(entry["step"]) for entry in state("run", 2)[1].values()} == {3}


def test_the_limit_counts_the_latest_steps_and_never_lets_a_whole_run_be_skipped():
    skipped = SkippedUpdates(max_steps=2)
    skipped.by_step.update([1, 1, 10, 11])
    skipped.check(11, run_length=100, figures="NaN")
    with pytest.raises(OmniError, match="step 10, 11"):
        skipped.check(11, run_length=2, figures="NaN")
    skipped.by_step.update([19])
    with pytest.raises(OmniError, match="step 10, 11, 19"):
        skipped.check(19, run_length=100, figures="NaN")


@pytest.mark.parametrize(("offset", "is_finite"), [(1.0, True), (torch.inf, False), (torch.nan, False)])
def test_a_loss_that_is_not_finite_gives_no_finite_gradient(offset, is_finite):
    weight = torch.ones(1, requires_grad=True)
    spoiling_the_gradient(3 * weight.sum() + offset).backward()
    assert (weight.grad == 3).item() == is_finite == weight.grad.isfinite().item()


def test_memory_that_runs_out_in_generating_names_the_engines_options(monkeypatch, capsys):
    monkeypatch.setattr(TorchEngine, "generate", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert fit(SIX) == 1
    assert "Out of memory in generating" in capsys.readouterr().err
    assert out_of_memory(RuntimeError("the shapes differ")) is None


def test_one_failure_in_the_small_last_batch_of_a_validation_does_not_stop_the_run(monkeypatch):
    monkeypatch.setattr("omni.datamodules.datamodule.VAL_PROMPTS_PER_BATCH", 5)
    Path("reward.py").write_text("def judge(response, answer):\n    return 1 / (answer != '5')")
    assert fit("--trainer.max_steps 0") == 0
    assert metrics()["val/grader_error_fraction"][0] == pytest.approx(1 / 6)


def fit_behind_tee(options, both_streams):
    """In a process group of its own with `tee`, as a shell makes one for a pipeline."""
    os.setpgid(0, 0)
    tee = subprocess.Popen(["tee", "log"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    for descriptor in (1, 2) if both_streams else (1,):
        os.dup2(tee.stdin.fileno(), descriptor)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    return fit(options)


@pytest.mark.parametrize(
    ("name", "both_streams", "status"), [("SIGINT", True, 130), ("SIGINT", False, 130), ("SIGHUP", True, 129)]
)
def test_a_signal_that_also_ends_the_console_saves_the_step(name, both_streams, status):
    Path("reward.py").write_text("def judge(response, answer):\n    print(response)\n    return len(response) % 2")
    in_workers = "--data.rewards reward.py:judge" if name == "SIGHUP" else ""
    options = f"{SIX} {in_workers} {with_accident(name, 4)}"
    assert processes.finish(processes.start(fit_behind_tee, options, both_streams)) == status
    assert steps_saved() == [3]
    assert "step 2/6" in Path("log").read_text()


def fit_with_log(options, log="log"):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    return fit(f"{options} --trainer.devices 2 --trainer.limit_val_batches 0 --trainer.max_steps 4")


@pytest.mark.parametrize(
    ("strategy", "accident", "saved"),
    [
        ("fsdp", with_accident("memory", 3, rank=1), 2),
        (
            "ddp",
            f"{with_accident('mistake', 3, rank=1)} --checkpoint.every_n_steps 2",
            2,
        ),  # as the other begins to save
        ("deepspeed_stage_3", with_accident("outage", 3), 2),
        ("deepspeed_stage_2", with_accident("nan", 1, until=3, rank=0), 2),
    ],
    ids=["fsdp", "ddp", "zero 3", "zero 2"],
)
@pytest.mark.slow
def test_several_ranks_save_after_a_failure_of_one_or_of_all(strategy, accident, saved):
    options = f"--trainer.strategy {strategy}"
    log = Path("log")
    log.touch()
    ranks = processes.start(fit_with_log, f"{options} {accident}", ranks=2)
    try:
        wait_until(lambda: " is saved" in log.read_text() or any(rank.exitcode is not None for rank in ranks))
        Path("outage").unlink(missing_ok=True)
        if "nan" not in accident:  # within the seconds that the ranks let pass before they exit
            regular = f"{options} --trainer.default_root_dir regular --checkpoint.every_n_steps 2"
            assert processes.finish(processes.start(fit_with_log, regular, "regular.log", ranks=2)) == 0
    finally:
        status = processes.finish(ranks)
    text = log.read_text()
    assert status == 1 and f"Step {saved} is saved" in text and "Traceback" not in text, text
    weights, moments = state("run", saved)
    if "nan" in accident:
        assert not moments
        assert all(weight.isfinite().all() for weight in weights.values())
    else:
        assert_same_state((weights, moments), state("regular", saved))
    assert fit("--trainer.max_steps 3") == 0
