"""The recipes for other data sets run under tiny.yaml, with their own `data:` section, on a hub of small copies."""

import json
from pathlib import Path

import pytest

from omni.app.commands import run
from tests.datamodules.samples import (
    preference,
    turn,
    write,
    write_clevr,
    write_geometry3k,
    write_helpsteer3,
    write_mmpr,
)
from tests.helpers import read_jsonl

SMALL = "--model.engine torch --model.rollout.group_size 2 --model.rollout.max_new_tokens 4 --data.prompts_per_step 4"


@pytest.mark.parametrize(
    ("recipe", "metrics"),
    [
        pytest.param("geometry3k", ["val/accuracy"], marks=pytest.mark.slow),
        pytest.param("helpsteer3", ["val/reward"], marks=pytest.mark.slow),
        ("mixture", [f"{stage}/{name}/accuracy" for stage in ("train", "val") for name in ("clevr", "mmpr", "maths")]),
    ],
)
def test_two_steps(hub, recipe, metrics):
    write_geometry3k("hub/hiyouga/geometry3k", train=8, validation=2, test=1)
    write_helpsteer3("hub/nvidia/HelpSteer3", [preference([turn("user", f"Sort {n}.")], n) for n in range(-3, 4)])
    write_clevr("hub/MMInstruction/Clevr_CoGenT_TrainA_70K_Complex", 20)
    write_mmpr("hub/OpenGVLab/MMPR-Tiny", ["images/0.png"] * 20, ["images/0.png"])
    maths = [{"problem": f"{n} + 1?", "answer": str(n + 1), "solution": ""} for n in range(20)]
    write("hub/agentica-org/DeepScaleR-Preview-Dataset/deepscaler.json", json.dumps(maths))

    options = f"--config {recipe}.yaml --config tiny.yaml {SMALL} --trainer.max_steps 2 --trainer.default_root_dir run"
    assert run(["fit", *options.split()]) == 0
    records = read_jsonl("run/metrics.jsonl")
    steps = [record for record in records if "train/loss" in record]
    assert [(record["step"], record["train/dropped_prompts"]) for record in steps] == [(1, 0), (2, 0)]
    assert max(record["train/token_mult_prob_error"] for record in steps) < 1.001
    assert set(metrics) <= {name for record in records if record["step"] == 2 for name in record}
    assert Path("run/checkpoints/step-000002.ckpt").exists()
