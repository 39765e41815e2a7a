"""The recipes for other data sets run under tiny.yaml, with their own `data:` section, on a hub of small copies."""

import json
from pathlib import Path

import pytest

from omni.app.commands import run
from omni.app.options.parser import parse_options
from tests.datamodules.samples import (
    preference,
    reward,
    turn,
    write,
    write_clevr,
    write_geometry3k,
    write_helpsteer3,
    write_mmpr,
    write_parquet,
)
from tests.helpers import read_jsonl, write_jsonl

SMALL = "--model.engine torch --model.rollout.group_size 2 --model.rollout.max_new_tokens 4 --data.prompts_per_step 4"


@pytest.mark.parametrize(
    ("recipe", "metrics"),
    [
        pytest.param("geometry3k", ["val/accuracy"], marks=pytest.mark.slow),
        pytest.param("helpsteer3", ["val/reward"], marks=pytest.mark.slow),
        pytest.param("zoom", ["train/turns", "val/turns", "val/accuracy"], marks=pytest.mark.slow),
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
    if recipe == "zoom":  # whose own fraction holds out none of 20 rows
        options += " --data.val_fraction 0.1"
    assert run(["fit", *options.split()]) == 0
    records = read_jsonl("run/metrics.jsonl")
    steps = [record for record in records if "train/loss" in record]
    assert [(record["step"], record["train/dropped_prompts"]) for record in steps] == [(1, 0), (2, 0)]
    assert max(record["train/token_mult_prob_error"] for record in steps) < 1.001
    assert set(metrics) <= {name for record in records if record["step"] == 2 for name in record}
    assert Path("run/checkpoints/step-000002.ckpt").exists()


GSM8K_CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: socratic
  data_files: [{split: train, path: socratic/train-*}, {split: test, path: socratic/test-*}]
---
"""


def word_problem(weeks):
    total = 120 * weeks
    return {
        "question": f"Tom saves $120 a week. How much does he save in {weeks} weeks?",
        "answer": f"He saves 120*{weeks}=$<<120*{weeks}={total}>>{total}.\n#### {total:,}",
    }


@pytest.mark.parametrize("overlay", ["", "--config lora.yaml"])
@pytest.mark.parametrize("local", ["", "--data.train train.jsonl"])
def test_gsm8k_reads_the_hubs_training_rows_or_a_file_alone(hub, capsys, overlay, local):
    rows = list(map(word_problem, range(2, 42)))
    write_jsonl("train.jsonl", rows)
    write("hub/openai/gsm8k/README.md", GSM8K_CARD)
    for name in ("main/train", "main/test", "socratic/train", "socratic/test"):
        write_parquet(f"hub/openai/gsm8k/{name}-00000-of-00001.parquet", rows)
    assert run(f"check --config gsm8k.yaml {overlay} --config tiny.yaml {local} --workers 1".split()) == 0
    out = capsys.readouterr().out
    assert "40 rows" in out and "held out for validation" in out and "No errors, 0 warnings." in out
    assert hub == ([] if local else ["README.md", "main/train-00000-of-00001.parquet"])
    assert bool(hub.requests) != bool(local)


def test_gsm8k_pays_for_the_final_number_in_the_forms_that_small_models_write():
    write_jsonl("train.jsonl", [word_problem(10)])
    (prompt,) = parse_options(["--config", "gsm8k.yaml", "--data.train", "train.jsonl"]).data.prompts()
    assert 'end with "The answer is"' in prompt.messages[0].parts[0]
    steps = "Step 1: Tom saves $120 a week.\nStep 2: 120 * 10 = 1200.\n\n"
    right = ["", "So Tom saves $1,200.", "The answer is 1200.", "#### 1200", "\\boxed{1200}", "**$1200.00**"]
    right += ["So, the answer is: $1200.", "The answer is $1200 in 10 weeks.", "The answer is 1200. It took 10 weeks."]
    wrong = ["So Tom saves $120.", "The answer is 12000.", "#### 10", "Half of that is 1200 / 2 = 600."]
    paid = {ending: reward(prompt, steps + ending) for ending in (*right, *wrong)}
    assert paid == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
