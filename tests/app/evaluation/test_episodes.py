"""Episodes in a run's log and in `omni eval`: how they are stored, summed up and graded anew."""

import json
import shlex
from pathlib import Path

import pytest

from omni.app.commands import run
from omni.app.evaluation.summary import compare, summarize
from omni.app.run.logs.episodes import read_episode
from omni.app.run.rollout_log import rollout_record
from omni.datamodules.grading.episodes.transcript import without_media
from omni.modules import GRPO
from tests.app.episodes import TOOLS, call, rollouts
from tests.helpers import picture, read_jsonl, write_jsonl
from tests.modules.rollout.episodes.scripts import ScriptedEngine

SCRIPTS = [
    [call("zoom", bbox_2d=[0, 0, 500, 500]), "1"],
    [call("shout", text="1"), "2"],
    [call("shout", text="crash")],
    [call("whisper")],
]


def omni(line):
    return run(shlex.split(line))


def figures(folder):
    return json.loads(Path(folder, "summary.json").read_text())["all"]


def test_a_stored_episode_reads_back_as_rewards_saw_it():
    for rollout in rollouts():
        stored = json.loads(json.dumps(rollout_record(rollout)))
        assert without_media(read_episode(stored["episode"])) == without_media(rollout.episode)


def test_a_masked_episode_is_neither_right_nor_wrong():
    right, wrong, masked = map(rollout_record, rollouts())
    rows, others = (
        [{"model": "m", "source": "a", "id": str(n), "answer": "", "rollouts": each} for n, each in enumerate(groups)]
        for groups in ([[right, masked], [masked, masked], [wrong, wrong]], [[wrong]] * 3)
    )
    found = summarize(rows)["all"]
    assert (found["prompts"], found["rollouts"], found["dropped"], found["grader_errors"]) == (2, 3, 0, 0)
    assert (found["accuracy"]["value"], found["reward"]["value"], found["pass_at"]["2"]["value"]) == (0.5, 0.5, 0)
    assert found["episodes"]["masked"] == found["episodes"]["ended"]["fault"] == 3
    comparison = compare(rows, others)
    assert (comparison["unpaired"], comparison["all"]["difference"]["value"]) == (1, 0.5)


def test_a_run_with_tools_is_logged_evaluated_and_regraded(monkeypatch, capsys):
    monkeypatch.setattr(GRPO, "start_engine", lambda module: ScriptedEngine(module.policy, SCRIPTS))
    Path("tools.py").write_text(TOOLS)
    picture().load().save("a.png")
    write_jsonl("rows.jsonl", [{"question": f"Row {n}?", "answer": "1", "image": "a.png"} for n in range(2)])
    options = "--data.train '{rows: {path: rows.jsonl, tools: [zoom, tools.py:shout]}}' --data.val_fraction 0.5"
    options += " --model.rollout.max_new_tokens 300 --model.rollout.max_turns 3 --model.rollout.group_size 4"
    options += " --model.policy.chat_template_kwargs '{enable_thinking: false}'"
    options += " --data.prompts_per_step 1 --trainer.max_steps 1"
    assert omni(f"fit --config tiny.yaml {options} --trainer.default_root_dir run") == 0
    assert "Show a region of an image" in capsys.readouterr().err  # in the example of a prompt
    (group,) = read_jsonl("run/rollouts/train-000001.jsonl")
    episodes = [rollout["episode"] for rollout in group["rollouts"]]
    assert [episode["ending"] for episode in episodes] == ["answer", "answer", "fault", "max_turns"]
    (crop,) = episodes[0]["turns"][0]["results"][0]["parts"]
    assert Path("run/previews", crop["preview"]).is_file()

    assert omni("eval run --samples 4 --max-turns 2 --out out") == 0
    assert figures("out")["accuracy"]["value"] == 1 / 3
    ended = {"answer": 2, "fault": 1, "max_turns": 1}
    means = {"turns": 2, "tool_calls": 1, "tool_mistake_fraction": 1 / 3}
    assert figures("out")["episodes"] == {"masked": 1, "ended": ended, **means}
    printed = capsys.readouterr().out
    assert "300 tokens in 2 turns" in printed and "1 of 4 samples, whose tools failed" in printed

    rewards = "'[{name: final_answer}, {name: tool_use}]'"
    assert omni(f"eval out --data.rewards {rewards} --out again") == 0
    (row,) = read_jsonl("again/predictions.jsonl")
    assert [rollout["reward_parts"].get("tool_use") for rollout in row["rollouts"]] == [1, 0, None, 0]
    assert Path("again/previews", crop["preview"]).is_file()
    assert omni("eval out --data.rewards tools.py:counted --out own") == 0
    assert [rollout["reward"] for rollout in read_jsonl("own/predictions.jsonl")[0]["rollouts"]] == [11, 1, 0, 1]
    for reward, message in (("tools.py:live", "exist only while"), ("environment", "No environment has rewarded")):
        assert omni(f"eval out --data.rewards {reward}") == 1
        assert message in capsys.readouterr().err

    assert omni("eval run --data.tools '[]' --out bare") == 0
    (row,) = read_jsonl("bare/predictions.jsonl")
    assert "Show a region" not in row["prompt"] and "episode" not in row["rollouts"][0]
    assert "max_turns" not in row["sampling"]
    assert omni(f"eval bare --data.rewards {rewards}") == 1
    assert "`tool_use` grades episodes" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["fit", "validate", "eval"])
def test_a_tool_whose_results_the_model_cannot_take_is_refused_before_the_weights(checkpoint, capsys, command):
    model = Path("model")
    model.mkdir()
    for file in Path(checkpoint("llama")).iterdir():
        (model / file.name).write_bytes(file.read_bytes()[: 1 << 12 if file.suffix == ".safetensors" else None])
    write_jsonl("rows.jsonl", [{"question": "Why?", "answer": "1"}])
    options = "--model.name_or_path model --data.train rows.jsonl --data.val rows.jsonl --data.tools listen"
    assert omni(f"{command} --config tiny.yaml {options}") == 1
    assert "the audio that `listen` returns cannot be shown to the model" in capsys.readouterr().err
