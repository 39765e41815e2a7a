"""`omni eval` on earlier results: what it explains, and how it grades them anew."""

import datetime
import shutil
from pathlib import Path

import pytest
import yaml

from omni.app.evaluation.predictions import write_predictions
from tests.app.evaluation.test_eval import omni, summary, texts
from tests.helpers import read_jsonl, write_jsonl
from tests.release.runs import STORED

ROWS = [{"question": f"What is {number} + 70?", "answer": str(number + 70), "level": number} for number in range(4)]
REPLIES = ["The answer is 70.", "#### 71", "\\boxed{5}", "<answer>73</answer>"]
BY_LEVEL = (
    "def by_level(response, answer, row, messages):\n    return row['level'] + ('70?' in messages[-1]['content'])\n"
)
THEIRS = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": extra_info["level"], "acc": ground_truth in solution_str}

def by_level(completions, level, **kwargs):
    return [level[0] + len(completion) for completion in completions]

def by_topic(completions, topic): ...

def by_tokens(completion_ids): ...
"""


@pytest.fixture
def released():
    """Results of a reward that wants tags, as the first release stored them: without the rows or what was extracted."""
    write_jsonl("sums.jsonl", ROWS)
    Path("mine.py").write_text(BY_LEVEL)
    Path("old").mkdir()
    config = yaml.safe_load((STORED / "evaluation/config.yaml").read_text())
    config["model"]["name_or_path"] = "no/such-model"
    config["data"]["val"] = {"sums": {"path": "sums.jsonl", "rewards": [{"name": "gone.py:reward"}]}}
    Path("old/config.yaml").write_text(yaml.safe_dump(config))
    head = {"format_version": 1, "model": "no/such-model", "source": "sums", "prompt": "", "dropped": None}
    wrong = {"tokens": 3, "truncated": False, "reward": 0.0, "reward_parts": {}, "correct": False, "grader_error": None}
    rows = [
        head | {"id": f"sums.jsonl line {line}", "answer": row["answer"], "rollouts": [wrong | {"text": reply}]}
        for line, (row, reply) in enumerate(zip(ROWS, REPLIES, strict=True), 1)
    ]
    write_jsonl("old/predictions.jsonl", [*rows, rows[0] | {"id": "long", "dropped": "too_long", "rollouts": []}])


def rollouts(folder, key):
    return [rollout[key] for row in read_jsonl(f"{folder}/predictions.jsonl") for rollout in row["rollouts"]]


def test_no_answer_is_told_from_wrong_and_the_advice_works(released, capsys):
    Path("sums.jsonl").unlink()
    before = {path: path.read_bytes() for path in Path("old").iterdir()}
    assert omni("eval old") == 0
    assert "none of 4 responses is right" in capsys.readouterr().out

    assert omni("eval old/predictions.jsonl --data.rewards exact_alnum --out strict") == 0
    printed = capsys.readouterr().out
    head, figures = printed.splitlines()[1:3]
    assert (head.endswith("no answer"), figures.split()[-1]) == (True, "3")
    assert all(words in printed for words in ("in 3 of 4 responses", '"#### 71"', "--data.rewards final_answer"))
    assert (summary("strict")["all"]["no_answer"], rollouts("strict", "extracted")) == (3, ["", "", "", "73"])

    assert omni("eval strict --data.rewards=final_answer") == 0
    (out,) = Path("evals").iterdir()
    found = summary(out)["all"]
    assert (found["accuracy"]["value"], found["no_answer"], found["dropped"]) == (0.75, 0, 1)
    assert rollouts(out, "extracted") == ["70", "71", "5", "73"]
    assert "Likely cause" not in capsys.readouterr().out
    assert {path: path.read_bytes() for path in Path("old").iterdir()} == before


def test_rows_that_were_not_stored_come_from_the_data_and_are_then_kept(released, capsys):
    reward = "--data.rewards '[{name: mine.py:by_level, workers: 0}]'"
    assert omni(f"eval old {reward} --out first") == 0
    assert rollouts("first", "reward") == [1, 2, 3, 4]

    write_jsonl("sums.jsonl", ROWS[::-1])
    assert omni(f"eval old {reward} --out changed") == 1
    assert "the data has changed" in capsys.readouterr().err
    Path("sums.jsonl").unlink()
    assert omni(f"eval old {reward} --out gone") == 1
    assert "`mine.py:by_level` reads the rows" in capsys.readouterr().err
    assert not Path("gone").exists()

    shutil.copy("first/predictions.jsonl", "alone.jsonl")
    assert omni(f"eval alone.jsonl {reward} --out again") == 0
    assert rollouts("again", "reward") == [1, 2, 3, 4]


def test_rewards_for_trl_and_verl_regrade(released, capsys):
    Path("theirs.py").write_text(THEIRS)
    regrade = "eval {} --data.rewards '[{{name: theirs.py:{}, workers: 0}}]' --out {}".format
    assert omni(regrade("old", "compute_score", "verl")) == 0
    assert rollouts("verl", "reward") == [0, 1, 2, 3]
    assert rollouts("verl", "correct") == [True, True, False, True]
    assert omni(regrade("verl", "by_level", "trl")) == 0
    assert rollouts("trl", "reward") == [level + len(reply) for level, reply in enumerate(REPLIES)]
    for name, complaint in (("by_topic", "`topic`, which is not a column of `sums`"), ("by_tokens", "Evaluate the")):
        assert omni(regrade("old", name, name)) == 1
        assert complaint in capsys.readouterr().err


def test_both_sides_of_a_released_comparison_are_regraded():
    shutil.copytree(STORED / "evaluation", "old")
    Path("mine.py").write_text("def length(response, answer, messages):\n    return len(response) * len(messages)\n")
    assert omni("eval old --against old/against --data.rewards '[{name: mine.py:length, workers: 0}]' --out new") == 0
    for folder in ("", "/against"):
        assert rollouts(f"new{folder}", "reward") == [len(text) for (text,) in texts(f"old{folder}/predictions.jsonl")]
    assert summary("new")["comparison"]["all"]["prompts"] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data.rewards final_answr", "neither a built-in reward"),
        ("--data.rewards final_answer --data.val other.jsonl", "--data.val other.jsonl has no effect"),
        ("--data.rewards final_answer --out old", "holds the predictions of an earlier evaluation"),
        ("--data.rewards bbox_giou", "Grading failed for 4 of 4 responses"),
    ],
)
def test_mistakes(released, capsys, arguments, message):
    assert omni(f"eval old {arguments}") == 1
    assert message in capsys.readouterr().err
    assert not Path("evals").exists()


def test_a_row_is_stored_exactly_or_not_at_all():
    rows = [{"tests": [1, "\ud83d"]}, {"day": datetime.date(2024, 2, 29)}, {"gap": float("nan")}, {"keys": {1: 2}}]
    write_predictions(Path("out"), [{"row": row} for row in rows])
    assert [record["row"] for record in read_jsonl("out/predictions.jsonl")] == [rows[0], None, None, None]
