"""What a run leaves behind, and how it continues."""

import errno
import os
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.modules import GRPO, OmniError
from omni.modules.engines.server.client import ServerLost
from omni.modules.engines.torch_engine import TorchEngine
from tests.helpers import read_jsonl

SMALL = "--config tiny.yaml --data.prompts_per_step 4 --data.max_val_prompts 8 --model.optimizer.rollouts_per_update 16"
CONTRACT = {"reward", "accuracy", "loss", "grad_norm", "token_mult_prob_error", "gen_kl_error"}


def fit(options, folder="run"):
    return run(["fit", *SMALL.split(), *options.split(), *(["--trainer.default_root_dir", folder] if folder else [])])


def steps_saved(folder="run"):
    return list(RunFolder(Path(folder)).checkpoints())


def without_times(folder):
    return [
        {k: v for k, v in record.items() if not k.startswith("time/")}
        for record in read_jsonl(f"{folder}/metrics.jsonl")
    ]


def contents(folder="run"):
    """Every file's bytes, and when it and each folder inside was last written."""
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*")}


@pytest.fixture(scope="module")
def one_step(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-step")
    assert fit("--trainer.max_steps 1", str(folder)) == 0
    return folder


@pytest.fixture
def _after_one_step(one_step):
    shutil.copytree(one_step, "run")


def test_the_run_folder(capsys):
    assert fit("--trainer.max_steps 3 --trainer.val_check_interval 2 --checkpoint.every_n_steps 1") == 0
    output = capsys.readouterr().out
    assert "step 3/3" in output
    assert "left, reward" in output
    assert "Held-out accuracy" in output.splitlines()[-1]

    records = read_jsonl("run/metrics.jsonl")
    assert [(r["step"], "val/accuracy" in r) for r in records] == [(0, 1), (1, 0), (2, 0), (2, 1), (3, 0), (3, 1)]
    assert {record["format_version"] for record in records} == {1}
    assert {f"train/{name}" for name in CONTRACT} | {"time/step", "time/generate", "time/update"} <= set(records[1])
    assert {"val/reward", "val/colors/accuracy", "val/colors/reward/first_match"} <= set(records[0])
    assert f"no answer {records[-2]['train/no_answer_fraction']:.3f}" in output
    events = EventAccumulator("run/tensorboard").Reload().Scalars("train/reward")
    assert [(e.step, e.value) for e in events] == [(r["step"], r["train/reward"]) for r in records if "train/loss" in r]

    groups = read_jsonl("run/rollouts/train-000003.jsonl")
    rewards = [rollout["reward"] for group in groups for rollout in group["rollouts"]]
    assert sum(rewards) / 32 == pytest.approx(records[-2]["train/reward"])
    assert records[-2]["train/reward/first_match"] == records[-2]["train/reward"]
    extracted = [rollout["extracted"] for group in groups for rollout in group["rollouts"]]
    assert 0 < extracted.count("") / 32 == records[-2]["train/no_answer_fraction"]
    assert groups[0]["rollouts"][0]["text"].startswith("<think>")

    assert steps_saved() == [2, 3]
    stored = torch.load("run/checkpoints/step-000003.ckpt", weights_only=True)
    assert (stored["format_version"], stored["global_step"]) == (1, 3)
    assert all(name.startswith("policy.model.language_model.") for name in stored["state_dict"])
    assert yaml.safe_load(Path("run/config.yaml").read_text())["format_version"] == 1


def test_validate_reproduces_the_runs_figures(trained_run, capsys):
    before, *_, after = read_jsonl(trained_run / "metrics.jsonl")
    assert before["val/response_length"] != after["val/response_length"]
    files = {path: path.stat().st_mtime_ns for path in trained_run.rglob("*")}
    for options, expected in (([], before), (["--ckpt_path", f"{trained_run}/checkpoints/step-000001.ckpt"], after)):
        capsys.readouterr()
        assert run(["validate", "--config", f"{trained_run}/config.yaml", *options]) == 0
        (line,) = (line for line in capsys.readouterr().out.splitlines() if "val/response_length" in line)
        assert str(expected["val/response_length"]) in line
    assert {path: path.stat().st_mtime_ns for path in trained_run.rglob("*")} == files


@pytest.mark.parametrize("validation", ["--trainer.val_check_interval 2", "--data.val_fraction 0"])
@pytest.mark.slow
def test_a_run_that_crashes_resumes_to_the_same_weights(monkeypatch, validation):
    options = f"{validation} --trainer.max_steps 7 --checkpoint.every_n_steps 2 --model.loss.kl_coefficient 0.1"
    options += " --model.optimizer.warmup_steps 3 --model.optimizer.schedule cosine"
    assert fit(options, "whole") == 0
    step = GRPO.training_step

    def crash(module, *arguments):
        """First after the updates of step 4, which loses step 3, and then before those of step 5, which loses none."""
        outputs = step(module, *arguments) if module.global_step != 4 else None
        return 1 / 0 if outputs is None or module.global_step == fatal_step else outputs

    for fatal_step in (4, None):  # noqa: B007 (`crash` reads it)
        with monkeypatch.context() as patch:
            patch.setattr(GRPO, "training_step", crash)
            with pytest.raises(ZeroDivisionError):
                fit(options)
    assert fit(options) == 0
    weights = [torch.load(f"{name}/checkpoints/step-000007.ckpt")["state_dict"] for name in ("whole", "run")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert without_times("run") == without_times("whole")
    assert [record["step"] for record in read_jsonl("run/metrics.superseded.jsonl")] == [3, 4]


@pytest.mark.parametrize(
    "validation", ["--trainer.val_check_interval 2", pytest.param("--data.val_fraction 0", marks=pytest.mark.slow)]
)
def test_a_finished_run_stays_finished_and_can_be_extended(capsys, validation):
    assert fit(f"{validation} --trainer.max_steps 4", "whole") == 0
    for steps in (2, 2, 4):
        assert fit(f"{validation} --trainer.max_steps {steps}", folder=None) == 0
    (folder,) = Path("runs").iterdir()
    assert without_times(folder) == without_times("whole")
    errors = capsys.readouterr().err
    assert f"Resuming the run in {folder} from step 2" in errors
    assert "trainer.max_steps: 2 -> 4" in errors
    assert yaml.safe_load((folder / "config.1.yaml").read_text())["trainer"]["max_steps"] == 2

    assert fit(f"{validation} --trainer.max_steps 1 --seed_everything 1", folder=None) == 0
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.slow
def test_epochs_set_the_length_of_a_run():
    Path("rows.csv").write_text("question,answer\n" + "".join(f"{n}?,red\n" for n in range(9)))
    options = "--data.train rows.csv --trainer.max_steps -1"
    for epochs, steps in (("", 2), ("", 2), ("--trainer.max_epochs 3", 6), ("--trainer.max_epochs 3", 6)):
        assert fit(f"{options} {epochs}") == 0
        assert [record["step"] for record in read_jsonl("run/metrics.jsonl")] == list(range(1, steps + 1))


def test_the_best_checkpoints_and_the_latest_are_kept():
    options = "--trainer.max_steps 6 --checkpoint.every_n_steps 1 --checkpoint.keep 2 --data.val_fraction 0"
    assert fit(f"{options} --checkpoint.monitor train/learning_rate --model.optimizer.schedule cosine") == 0
    assert steps_saved() == [1, 2, 6]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--checkpoint.monitor val/acuracy", "the run reports: val/reward"),
        ("--checkpoint.monitor val/colours/reward --trainer.num_sanity_val_steps 0", "val/colors/reward"),
        ("--checkpoint.monitor reward", "the run reports: .*train/loss"),
        ("--checkpoint.monitor val/accuracy --data.val_fraction 0", "no validation"),
        ("--model.policy.context_length 20", "fill the context of 20"),
    ],
)
def test_a_run_that_cannot_work_stops_at_its_start(capsys, options, complaint):
    assert fit(options) == 1
    assert re.search(complaint, capsys.readouterr().err)
    assert not steps_saved()
    assert Path("run").exists() == (options == "--checkpoint.monitor reward")  # which only a finished step shows


@pytest.mark.usefixtures("_after_one_step")
@pytest.mark.parametrize(
    ("length", "remedy"),
    [
        ("--trainer.max_steps 1", "--trainer.max_steps"),
        ("--trainer.max_steps -1 --trainer.max_epochs 1 --data.prompts_per_step 1000000", "--trainer.max_epochs"),
    ],
)
def test_a_finished_run_is_not_relabelled_with_settings_that_it_never_used(capsys, length, remedy):
    before = contents()
    assert fit(f"{length} --model.optimizer.learning_rate 0.5") == 0
    assert contents() == before
    output = capsys.readouterr().out
    assert "already finished, at step 1. Nothing was trained" in output
    assert re.search(r"not applied:\n(.*\n)*  model.optimizer.learning_rate: 0.001 -> 0.5", output)
    assert f"raise {remedy}" in output


@pytest.mark.usefixtures("_after_one_step")
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_start_that_fails_before_its_first_step_leaves_a_run_as_it_was(monkeypatch, capsys, has_checkpoint):
    """Without a checkpoint the run starts over, and so has validated again by the time it fails."""
    if not has_checkpoint:
        shutil.rmtree("run/checkpoints")
    Path("run/.lock").unlink(missing_ok=True)
    before = contents()
    assert fit("--trainer.max_steps 2 --data.train ./missing.jsonl") == 1
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(GRPO, "update", lambda *_, **__: 1 / 0)
        fit("--trainer.max_steps 2 --model.optimizer.learning_rate 0.5")
    assert contents() == before
    assert capsys.readouterr().err.count("The run in run is as it was") == 2


@pytest.mark.usefixtures("_after_one_step")
def test_a_run_that_starts_over_logs_what_it_held_back():
    for name in ("checkpoints", "rollouts", "tensorboard"):
        shutil.rmtree(f"run/{name}")
    assert fit("--trainer.max_steps 1 --model.optimizer.learning_rate 0.5") == 0
    assert [record["step"] for record in read_jsonl("run/metrics.jsonl")] == [0, 1, 1]
    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("val/reward")] == [0, 1]
    assert list(RunFolder(Path("run")).rollout_files("val")) == [0, 1]
    assert RunFolder(Path("run")).read().setting("model.optimizer.learning_rate") == 0.5


def test_a_new_run_can_be_read_from_its_start_and_leaves_nothing_if_that_fails(monkeypatch):
    def look_and_fail(*_, **__):
        (folder,) = Path("runs").iterdir()
        assert RunFolder(folder).read().values("val/reward")
        raise OmniError("out of luck")

    monkeypatch.setattr(GRPO, "update", look_and_fail)
    assert fit("", folder=None) == 1
    assert not Path("runs").exists()

    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert fit("--data.train ./missing.jsonl", "mine") == 1
    assert list(Path("mine").iterdir()) == [Path("mine/notes.txt")]


@pytest.mark.usefixtures("_after_one_step")
def test_a_full_disk_leaves_the_last_checkpoint(monkeypatch, capsys):
    def fill_disk(checkpoint, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_disk)
    assert fit("--trainer.max_steps 2 --checkpoint.keep 1") == 1
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001.ckpt"]


@pytest.mark.usefixtures("_after_one_step")
def test_a_folder_is_not_taken_over(capsys, checkpoint):
    config = Path("run/config.yaml").read_text()
    with RunFolder(Path("run")).locked():
        assert fit("--trainer.max_steps 2") == 1
    assert fit(f"--model.name_or_path {checkpoint('idefics')}") == 1
    assert fit("--model.policy.train_vision true") == 1
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("Another run is using", "run/.lock", "another model", "train_vision"))
    assert Path("run/config.yaml").read_text() == config


@pytest.mark.usefixtures("_after_one_step")
def test_changed_optimizer_settings_take_effect_on_resume():
    assert fit("--trainer.max_steps 2 --model.optimizer.weight_decay 0.25") == 0
    (group,) = torch.load("run/checkpoints/step-000002.ckpt")["optimizer_states"][0]["param_groups"]
    assert group["weight_decay"] == 0.25


@pytest.mark.usefixtures("_after_one_step")
def test_a_torn_checkpoint_is_passed_over(capsys):
    options = "--trainer.max_steps 2"
    assert fit(options) == 0
    last = Path("run/checkpoints/step-000002.ckpt")
    expected = torch.load(last)["state_dict"]
    last.write_bytes(last.read_bytes()[:100_000])
    assert fit(options) == 0
    assert "step-000002.ckpt is not a usable checkpoint" in capsys.readouterr().err
    torch.testing.assert_close(torch.load(last)["state_dict"], expected, atol=0, rtol=0)

    for path in RunFolder(Path("run")).checkpoints().values():
        path.write_bytes(b"")
    assert fit(options) == 1
    assert "None of the checkpoints" in capsys.readouterr().err


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_loading_runs_no_pickled_code(capsys):
    torch.save({"format_version": 1, "state_dict": Planted()}, "foreign.ckpt")
    assert fit("--ckpt_path foreign.ckpt") == 1
    assert "pickled objects" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_weights_only_checkpoints_do_not_resume(capsys):
    assert fit("--trainer.max_steps 1 --checkpoint.weights_only true") == 0
    assert "optimizer_states" not in torch.load("run/checkpoints/step-000001.ckpt")
    assert fit("--trainer.max_steps 2") == 1
    assert "holds weights only" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("SIGUSR1", 75),
        pytest.param("SIGTERM", 143, marks=pytest.mark.slow),
        pytest.param("SIGINT", 130, marks=pytest.mark.slow),
    ],
)
def test_a_signal_in_mid_step_saves_at_its_end(monkeypatch, name, status):
    update, handler = GRPO.update, signal.getsignal(signal.SIGINT)

    def signalled(module, *args):
        if module.global_step == 1 and not args[1]:  # between the step's two updates
            os.kill(os.getpid(), signal.Signals[name])
        return update(module, *args)

    monkeypatch.setattr(GRPO, "update", signalled)
    assert fit("--trainer.max_steps 5") == status
    assert steps_saved() == [2]
    assert read_jsonl("run/metrics.jsonl")[-1]["step"] == 2
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.usefixtures("_after_one_step")
def test_servers_that_are_lost_after_a_signal_make_a_stop_and_not_a_failure(monkeypatch, capsys):
    """Preemption ends the servers too. The module learns of the signal, so that it does not wait for them."""
    modules = []
    monkeypatch.setattr(GRPO, "on_train_start", lambda module: modules.append(module))

    def preempted(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        assert modules[0].stop_requested
        raise ServerLost("the server is gone")

    monkeypatch.setattr(TorchEngine, "generate", preempted)
    assert fit("--trainer.max_steps 2") == 143
    assert "Stopped at step 1 for SIGTERM" in capsys.readouterr().out


def test_the_deadline_counts_start_up_and_allows_for_a_step_and_a_save(monkeypatch):
    clock, update = [1000.0], GRPO.update

    def slow(module, *args):
        clock[0] += 50  # so 100 s a step
        return update(module, *args)

    monkeypatch.setenv("SLURM_JOB_START_TIME", "600")
    monkeypatch.setattr("omni.app.run.stops.stopping.time", SimpleNamespace(time=lambda: clock[0]))
    monkeypatch.setattr(GRPO, "update", slow)
    assert fit("--checkpoint.must_save_by 14m") == 75  # 400 s of start-up and 300 s of steps leave 140 s
    assert steps_saved() == [3]
