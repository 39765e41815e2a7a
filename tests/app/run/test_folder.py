"""`RunFolder` and its helpers, without a run."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from omni.app.run.folder import RunFolder
from omni.app.run.records import flatten, leaves, write_whole
from omni.modules import OmniError
from tests.app.stored_runs import stored_run


def test_reading_a_run_imports_no_torch():
    stored_run(config={"acceptance": [{"metric": "train/loss", "below": 1}]}, train__reward=[0.5])
    script = "import sys; from omni.app.commands import run; print(run(['accept', 'run']), 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("0 False\n")


def test_what_is_written_is_read_back():
    folder = RunFolder(Path("run"))
    for text in ("method: sft", "method: sft", "method: grpo"):
        folder.save_config(text)
    for step, loss in enumerate([1.0, math.nan, 3.0], 1):
        folder.append_metrics(step, {"train/loss": loss})
    folder.rewind_metrics(2)
    folder.write_rollouts("val", 2, [{"id": "a\u2028b"}])
    assert sorted(path.name for path in folder.path.glob("*.yaml")) == ["config.1.yaml", "config.yaml"]
    assert folder.first_config_file().read_text() == "method: sft"
    assert folder.read().metrics == {"train/loss": {1: 1.0, 2: None}}
    assert (list(folder.rollout_files("val")), list(folder.rollout_files("train"))) == ([2], [])
    assert folder.read_rollouts("val", 2) == [{"format_version": 1, "step": 2, "id": "a\u2028b"}]


def test_a_step_is_chosen_among_the_checkpoints():
    folder = RunFolder(Path("run"))
    with pytest.raises(OmniError, match=r"no checkpoint yet\. `--step 0`"):
        folder.choose_step(None, initial_flag="--step")
    write_whole(folder.checkpoint_path(10), b"torn")
    torch.save({}, folder.checkpoint_path(9))
    torch.save({}, folder.checkpoint_path(11, ".partial"))
    assert [folder.choose_step(None), folder.choose_step(10), folder.choose_step(0, "--step")] == [9, 10, 0]
    with pytest.raises(OmniError, match=r"no checkpoint of step 0\. It has: 9, 10\."):
        folder.choose_step(0)


def test_an_option_is_one_value_whatever_it_holds():
    config = {"data": {"train": {"a": "b"}}, "model": {"vllm": {"engine_kwargs": {"c": 1}}}, "acceptance": [{"d": 2}]}
    assert flatten(config) == {"data.train": {"a": "b"}, "model.vllm.engine_kwargs": {"c": 1}, "acceptance": [{"d": 2}]}
    assert [key[-2:] for key, _ in leaves(config)] == [("train", "a"), ("engine_kwargs", "c"), (0, "d")]
