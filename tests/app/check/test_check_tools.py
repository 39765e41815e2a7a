"""What `omni check` proves about tools and environments."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from omni.app.check import command, engine
from omni.app.check.answers import AnswerCheck
from omni.app.check.findings import Findings
from omni.app.check.rows import CheckedRow
from omni.datamodules import RewardSettings
from omni.datamodules.grading.grader import Task
from omni.modules import GRPO
from omni.modules.engines.torch_engine import TorchEngine
from tests.app.check.test_check import checked
from tests.app.check.test_check_engine import verdicts
from tests.app.episodes import TOOLS
from tests.helpers import picture, write_jsonl


@pytest.fixture(autouse=True)
def _rows():
    Path("tools.py").write_text(TOOLS)
    picture().load().save("a.png")
    write_jsonl("rows.jsonl", [{"question": f"Row {n}?", "answer": "1", "image": "a.png"} for n in range(2)])


def datasets(**settings):
    entries = {name: {"path": "rows.jsonl", **own} for name, own in settings.items()}
    return "--data.val_fraction", "0", "--data.train", json.dumps(entries)


def test_sound_tools_and_environments_are_proven_and_counted(capsys):
    looks = {
        "tools": ["zoom"],
        "rewards": [{"name": name} for name in ("final_answer", "tool_use", "tools.py:counted")],
    }
    game = {"environment": "tools.py:Guess", "rewards": [{"name": name} for name in ("exact_alnum", "tools.py:live")]}
    out, error = checked(capsys, "", *datasets(plain={}, looks=looks, game=game))
    assert error is None and "No errors, 0 warnings" in out, out
    _, looked, played = out.split("Episodes of ")
    assert looked.startswith("looks (train). Tools: zoom. Environment: none.")
    assert played.startswith("game (train). Tools: none. Environment: tools.py:Guess.")
    kinds = [f"{kind} results" for kind in ("text", "image", "video", "audio")]
    assert re.findall(r"  ([a-z ]+): +ok", looked) == ["between turns", "calls", *kinds, "session"]
    assert Path("closed.txt").exists()
    plain, with_tools, _ = map(int, re.findall(r"^ +(\d+) +2 #", out, re.M))
    assert f"descriptions are {with_tools - plain} of that prompt's {with_tools} tokens" in looked


def test_what_cannot_be_played_is_named(capsys, checkpoint):
    settings = datasets(deaf={"tools": ["listen"]}, broken={"environment": "tools.py:Broken"})
    out, error = checked(capsys, f"--model.name_or_path {checkpoint('qwen3-vl')}", *settings)
    assert error == "The check found 2 errors and 1 warning."
    assert "deaf (train): the audio that `listen` returns cannot be shown to the model" in out
    assert "no row has any audio, so every call of `listen` fails" in out
    assert "rows.jsonl line 1: the reset of `Broken` raised KeyError" in out


def test_rows_that_set_up_an_environment_are_told_apart_by_their_columns(capsys):
    write_jsonl("train.jsonl", [{"question": "Play.", "answer": n} for n in "123"])
    write_jsonl("val.jsonl", [{"question": "Play.", "answer": n} for n in "34"])
    out, error = checked(capsys, "--data.train train.jsonl --data.val val.jsonl --data.environment tools.py:Guess")
    assert error is None
    assert re.findall(r"line (\d): it has the prompt of val.jsonl line (\d)", out) == [("3", "1")]


def pays_for_calls(completions, answer, **_):
    return [
        float(len(turns) > 1 and turns[-1]["content"] == right)
        for turns, right in zip(completions, answer, strict=True)
    ]


def counts_on_calls(completions, answer, **_):
    return [float(turns[1]["content"] == right) for turns, right in zip(completions, answer, strict=True)]


@pytest.mark.parametrize(("reward", "warnings"), [(pays_for_calls, 0), (counts_on_calls, 1)])
def test_a_reward_that_needs_calls_is_not_blamed_for_a_response_without_any(reward, warnings):
    findings = Findings(20)
    task = Task("1", {"answer": "1"}, [{"role": "user", "content": "Why?"}], has_tools=True)
    AnswerCheck(findings).check(CheckedRow("row", task=task, rewards=[RewardSettings(reward)]))
    assert (findings.count(errors=True), findings.count(errors=False)) == (0, warnings)


def test_the_engine_is_compared_in_every_turn_of_an_episode(capsys, monkeypatch):
    """A random model never ends its turn, so each is ended after four tokens."""

    contexts = []

    class Brief(TorchEngine):
        def generate(self, requests, temperature, seed):
            contexts.extend(
                (each.max_new_tokens, self.policy.family.tokenizer.decode(each.prompt.ids)) for each in requests
            )
            short = [replace(each, max_new_tokens=min(each.max_new_tokens, 4)) for each in requests]
            return [[replace(one, truncated=False)] for (one,) in super().generate(short, temperature, seed)]

    monkeypatch.setattr(GRPO, "start_engine", lambda module: Brief(module.policy))
    monkeypatch.setattr(engine, "_PROMPTS", 1)
    write_jsonl("rows.jsonl", [{"question": "Which?", "answer": "unsaid", "image": "a.png"}])
    options = "--config tiny.yaml --model.rollout.max_turns 3 --model.engine torch --engine --workers 1"
    command.main([*options.split(), *datasets(game={"environment": "tools.py:Guess"})])
    assert verdicts(capsys.readouterr().out) == ["agree"] * 3
    assert max(text.count("No.") for limit, text in contexts if limit == 1) == 2  # a prefill in the third turn
