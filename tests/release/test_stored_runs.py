"""What the release stored still opens: every kind of run resumes, reports and exports, and an evaluation compares."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.app.report import page
from omni.app.run.folder import RunFolder
from omni.modules.sharding.store import StoredCheckpoint
from tests import processes
from tests.helpers import read_jsonl
from tests.release.runs import EVALUATION, RUNS, STORED, fingerprints

EXPECTED = json.loads((STORED / "expected.json").read_text())
# One more step then leaves the weights and Adam's moments as they were, so what was restored can be read from it.
STANDSTILL = "--model.optimizer.learning_rate 0 --model.optimizer.betas [0.999999999999,0.999999999999]"
WITHOUT_SERVERS = "--model.engine torch --model.rollout.max_age 0"


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def assert_exports_the_released_weights(name):
    assert run(["export", EXPECTED[name]["folder"], "export", "--float32"]) == 0
    assert fingerprints(Path("export")) == pytest.approx(EXPECTED[name]["weights"], abs=1e-5)


def adam_state(folder, step):
    checkpoint = StoredCheckpoint(folder / "checkpoints" / f"step-{step:06d}.ckpt").whole()
    return checkpoint["optimizer_states"][0]["state"]


def prompts(folder):
    return [(group["id"], group["prompt"]) for group in read_jsonl(folder / "rollouts" / "train-000003.jsonl")]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_exports_the_same_weights(name):
    assert_exports_the_released_weights(name)


def test_an_export_can_be_overwritten():
    Path("export").mkdir()
    Path("export/omni_export.json").write_text(json.dumps(EXPECTED["lora"]["export_record"]))
    assert run(["export", EXPECTED["lora"]["folder"], "export", "--overwrite"]) == 0


@pytest.mark.parametrize("name", RUNS)
def test_a_run_reports(name):
    folder = Path(EXPECTED[name]["folder"])
    assert page.main([str(folder)]) == 0
    report = (folder / "report.html").read_text()
    assert RunFolder(folder).read().step == 3
    assert "train/grad_norm" in report
    if name != "sft":  # which has no rollouts
        assert json.dumps(prompts(folder)[0][0]) in report


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_its_weights_optimizer_and_place_in_the_data(name):
    folder = Path(EXPECTED[name]["folder"])
    shutil.rmtree(folder / "rollouts", ignore_errors=True)
    more = WITHOUT_SERVERS if name == "asynchronous" else ""
    command = f"fit {RUNS[name].options} {more} {STANDSTILL} --trainer.default_root_dir {folder}"
    ranks = RUNS[name].ranks
    assert (processes.omni(command, ranks=ranks) if ranks > 1 else run(command.split())) == 0

    assert {record["step"] for record in read_jsonl(folder / "metrics.superseded.jsonl")} == {3}
    assert_exports_the_released_weights(name)
    before = adam_state(folder, 2)
    after = adam_state(folder, 3)
    assert any(state["exp_avg"].any() for state in before.values())
    for index, state in before.items():
        assert after[index]["step"] == state["step"] * 3 / 2
        for moment in ("exp_avg", "exp_avg_sq"):
            torch.testing.assert_close(after[index][moment], state[moment], rtol=1e-6, atol=1e-10)

    released = RunFolder(STORED / folder).read().metrics
    resumed = RunFolder(folder).read().metrics
    only_with_servers = {"train/rollout_age", "time/trainer_idle", "time/engine_idle"}
    assert {metric for metric in released if 3 not in resumed[metric]} <= only_with_servers
    if name == "sft":  # at the weights of step 2, on the rows that it held out
        assert resumed["train/response_length"][3] == released["train/response_length"][3]
    else:
        assert prompts(folder) == prompts(STORED / folder)


def test_an_evaluation_is_read_and_made_again_with_the_same_result():
    stored = json.loads(Path("evaluation/summary.json").read_text())
    assert run(["eval", "evaluation", "--against", "evaluation/against", "--out", "read"]) == 0
    assert run(["eval", EXPECTED["single-file"]["folder"], *EVALUATION.split(), "--out", "again"]) == 0
    for folder in ("read", "again"):
        summary = json.loads(Path(folder, "summary.json").read_text())
        assert summary["all"]["accuracy"] == stored["all"]["accuracy"]
        assert summary["all"]["reward"] == stored["all"]["reward"]
    for file in ("predictions.jsonl", "against/predictions.jsonl"):
        assert responses(Path("again", file)) == responses(Path("evaluation", file))


def responses(path):
    return {row["id"]: [rollout["text"] for rollout in row["rollouts"]] for row in read_jsonl(path)}
