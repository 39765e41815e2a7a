"""Rewards of every form in a real run of a tiny model."""

import json
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest

from omni.app.commands import run
from omni.datamodules import RewardSettings
from omni.datamodules.grading.environment import WeightedRewards
from omni.modules.types.prompts import NO_REWARD_APPLIES
from tests.datamodules.samples import serving
from tests.helpers import ROOT, read_jsonl, write_jsonl

REWARDS = """
def only_completions(completions, **kwargs):
    return [len(completion[0]["content"]) for completion in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return len(solution_str) + int(ground_truth)

def with_prompts(prompts, completions, **kwargs):
    return [len(reply["content"]) + int(turn["content"][-1]) for (turn,), (reply,) in zip(prompts, completions)]

def with_column(completions, solution, **kwargs):
    return [len(completion[-1]["content"]) + int(gold) for completion, gold in zip(completions, solution)]

def with_dict(response, answer):
    return {"score": len(response) + int(answer), "acc": True}

def with_kwargs(response, answer, **kwargs):
    return len(response) + int(kwargs["solution"])
"""


def fit(model, rewards, *more):
    options = "--config tiny.yaml --data.train rows.jsonl --data.val rows.jsonl --trainer.default_root_dir run"
    options += " --data.prompts_per_step 2 --model.rollout.group_size 4 --model.rollout.max_new_tokens 4"
    return run(["fit", *options.split(), "--model.name_or_path", model, "--data.rewards", rewards, *more])


def test_functions_of_every_form_train_unchanged(checkpoint):
    Path("rw.py").write_text(REWARDS)
    write_jsonl("rows.jsonl", [{"prompt": [{"role": "user", "content": f"Say {n}"}], "solution": n} for n in "123"])
    names = re.findall(r"def (\w+)", REWARDS)
    rewards = json.dumps([{"name": f"rw.py:{name}", "workers": 0} for name in names])
    assert fit(checkpoint("llama"), rewards, "--trainer.max_steps", "1") == 0
    (log,) = Path("run/rollouts").glob("train*")
    rollouts = [(int(group["answer"]), rollout) for group in read_jsonl(log) for rollout in group["rollouts"]]
    for gold, rollout in rollouts:
        length = len(rollout["text"])
        assert rollout["reward_parts"] == dict.fromkeys(names, length + gold) | {"only_completions": length}
    (metrics,) = (line for line in read_jsonl("run/metrics.jsonl") if "train/reward" in line)
    assert metrics["train/reward/with_column"] == pytest.approx(fmean(len(r["text"]) + gold for gold, r in rollouts))
    assert metrics["train/grad_norm"] > 0


def test_the_manuals_judge_grades():
    code = re.search(r"### An LLM judge.*?```python\n(.*?)```", (ROOT / "docs/rewards.md").read_text(), re.DOTALL)[1]
    Path("judge.py").write_text(code)

    def respond(request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        verdict = "Yes." if "Reference: 7\nResponse: seven" in body["messages"][0]["content"] else "No."
        reply = json.dumps({"choices": [{"message": {"content": verdict}}]})
        request.reply(reply.encode(), headers={"Content-Type": "application/json"})

    with serving(respond) as address:
        judge = WeightedRewards([RewardSettings("judge.py:judge", options={"url": address, "model": "m"}, workers=0)])
        scores = [judge.grade(response, "7") for response in ("seven", "six")]
    assert [score.error or score.correct for score in scores] == [True, False]


def test_a_missing_column_is_refused_before_the_model_loads(checkpoint, capsys):
    Path("rw.py").write_text(REWARDS)
    write_jsonl("rows.jsonl", [{"question": "Say 1", "answer": "1"}])
    shutil.copytree(checkpoint("llama"), "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    assert fit("no-weights", "rw.py:with_column") == 1
    assert "`with_column` takes `solution`, which is not a column of `rows`" in capsys.readouterr().err


def test_a_run_gives_tokens_and_progress_and_an_evaluation_keeps_them_for_regrading(checkpoint):
    Path("rw.py").write_text(
        "def late(completion_ids, Level, trainer_state, log_metric, **kwargs):\n"
        "    log_metric('progress', trainer_state.global_step / trainer_state.max_steps)\n"
        "    return [len(ids) + level for ids, level in zip(completion_ids, Level)]\n"
    )
    write_jsonl("rows.jsonl", [{"question": f"Say {n}", "Level": 10} for n in range(2)])
    rewards = "[{name: rw.py:late, workers: 0}]"
    assert fit(checkpoint("llama"), rewards, "--trainer.max_steps", "2") == 0
    steps = [line for line in read_jsonl("run/metrics.jsonl") if "train/reward" in line]
    assert [step["train/reward/late/progress"] for step in steps] == [0, 0.5]
    assert [step["train/reward"] - step["train/response_length"] for step in steps] == [10, 10]

    assert run(["eval", "run", "--out", "first"]) == 0
    Path("rows.jsonl").unlink()
    assert run(["eval", "first", "--data.rewards", rewards, "--out", "again"]) == 0
    rollouts = [rollout for row in read_jsonl("again/predictions.jsonl") for rollout in row["rollouts"]]
    assert {rollout["reward"] - rollout["tokens"] for rollout in rollouts} == {10}


def test_notes_are_stored_and_neither_none_nor_partial_scores_count_as_wrong(checkpoint, capsys):
    Path("rw.py").write_text(
        "def judge(completions, level, log_extra):\n"
        "    log_extra('why', ['so'] * len(level))\n"
        "    return [each or None for each in level]\n"
    )
    write_jsonl("rows.jsonl", [{"question": f"Say {n}", "level": 0.5 * (n > 1)} for n in range(4)])
    more = "--trainer.max_steps 2 --data.shuffle false --data.max_val_prompts 4"
    assert fit(checkpoint("llama"), "[{name: rw.py:judge, workers: 0}]", *more.split()) == 0
    first, last = (read_jsonl(log)[0]["rollouts"] for log in sorted(Path("run/rollouts").glob("train*")))
    assert {rollout["grader_error"] for rollout in first} == {NO_REWARD_APPLIES}
    assert [rollout["notes"] for rollout in last] == [{"judge/why": "so"}] * 4
    assert run(["eval", "run", "--out", "results"]) == 0
    assert json.loads(Path("results/summary.json").read_text())["all"]["accuracy"] is None
    assert not re.search(r"accuracy \d|responses is right", capsys.readouterr().out)
