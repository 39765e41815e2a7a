"""What rewards see of episodes, and what `environment` and `tool_use` pay."""

import logging
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from omni.datamodules import PromptDataModule, RewardSettings
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.episodes.rewards import as_verdict
from omni.datamodules.grading.forms import batches
from omni.datamodules.grading.grader import Task
from omni.datamodules.grading.gym import read_verdict
from omni.datamodules.grading.settings import as_rewards
from omni.datamodules.rewards.catalog import BUILT_IN
from omni.modules import OmniError, Score
from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import Message, Prompt, SampledTexts, ToolCall
from tests.datamodules.grading.test_gym import server  # noqa: F401
from tests.datamodules.grading.test_reward_model import alone, decoder
from tests.helpers import picture, question

ZOOM = ToolCall("zoom", {"place": 1})


def called(*result, call=ZOOM, **fields):
    return Turn(
        "Look.CALL", Message("assistant", ("Look.",), (call,)), 5, (Message("tool", result),), calls=1, **fields
    )


def said(text, reward=None):
    return Turn(text, Message("assistant", (text,)), 1, reward=reward)


def episode(*turns, ending="answer", **fields):
    return Episode(turns, ending, **fields)


def score(rewards, *episodes, instances=None, row=None, answer="7"):
    environment = WeightedRewards(as_rewards(rewards))
    sessions = instances and [SimpleNamespace(environment=instance) for instance in instances]
    texts = SampledTexts([each.turns[-1].text for each in episodes], None, episodes=episodes, sessions=sessions)
    return environment.score(Prompt("row", "test", question(), answer, environment, row or {}), texts)


@pytest.mark.parametrize(
    ("rewards", "ending", "verdict", "reward", "correct", "parts"),
    [
        ([0.25, None, 1], "environment", None, 1.25, True, {"turns": 1.25}),
        ([0.75, 0.75, 0], "environment", None, 1.5, False, {"turns": 1.5}),
        ([-1, -1, 1], "environment", None, -1, True, {"turns": -1}),
        ([1, 1], "max_turns", None, 2, False, {"turns": 2}),
        ([1, None], "answer", None, 1, None, {"turns": 1}),
        ([None], "answer", Score(1, True, {"speed": 2}), 1, True, {"verdict": 1, "speed": 2}),
        ([1], "environment", Score(0.5, False), 1.5, False, {"turns": 1, "verdict": 0.5}),
        ([1], "environment", Score(0.5), 1.5, True, {"turns": 1, "verdict": 0.5}),
        ([None], "answer", Score(0.5), 0.5, None, {"verdict": 0.5}),
    ],
)
def test_the_environments_reward_is_the_sum_and_a_game_is_won_at_its_end(
    rewards, ending, verdict, reward, correct, parts
):
    (result,) = score("environment", episode(*(said("x", each) for each in rewards), ending=ending, verdict=verdict))
    logged = {"environment": reward} | {f"environment/{name}": value for name, value in parts.items()}
    assert result == Score(reward, correct, logged)


def accuracy(completions, answer, **kwargs):
    return [float(completion[-1]["content"] == right) for completion, right in zip(completions, answer, strict=True)]


@pytest.mark.parametrize(
    ("value", "last_move", "others", "correct"),
    [
        (1.0, None, ["tool_use"], True),
        (0.0, None, ["final_answer"], False),
        (0.2, None, [], False),
        (0.2, None, ["final_answer"], True),
        (-0.1, None, [accuracy], True),
        ({"reward": 0}, None, ["final_answer"], True),
        (1, 0, [], True),
        (0, 1, [], True),
        (0.2, 0, ["final_answer"], False),
        (False, 1, [], False),
        ({"reward": 0, "correct": True}, 0, [], True),
        (Score(5, False), 1, [], False),
    ],
)
def test_get_reward_judges_unless_it_may_only_shape(value, last_move, others, correct):
    played = episode(called("7"), said("7", last_move), ending="answer" if last_move is None else "environment")
    (result,) = score(["environment", *others], replace(played, verdict=as_verdict(value, played)))
    assert (result.correct, result.error) == (correct, None)


@pytest.mark.parametrize("ending", ["max_turns", "max_tokens", "context"])
def test_a_game_in_which_a_limit_came_before_any_move_is_lost(ending):
    last = called("7") if ending == "max_turns" else said("cut o")
    (result,) = score("environment", episode(called("7"), replace(last, results=(), calls=0), ending=ending))
    assert (result.reward, result.correct, result.error) == (0, False, None)


def test_a_move_is_no_use_of_a_tool():
    played = episode(replace(said("7", 1), calls=1), ending="environment")

    def verls(solution_str, ground_truth, extra_info):
        return extra_info["turn_scores"] == [1] and not extra_info["tool_rewards"]

    parts = score(["environment", "tool_use", verls], played)[0].parts
    assert (parts["tool_use"], parts["verls"]) == (0, 1)


def test_a_component_that_is_not_finite_does_not_spoil_gyms_verdict():
    assert read_verdict('{"reward": 1, "reward_components": {"a": NaN, "b": 2}}').parts == {"b": 2}


@pytest.mark.parametrize(
    "reward",
    [
        lambda environments, **kwargs: environments,
        lambda environments: environments,
        lambda environments, target, **kwargs: [environments[0] * target[0] / 2],
        lambda episode: 3 * episode.calls,
        lambda episode, answer: int(answer) - 4 * episode.calls,
    ],
)
def test_a_reward_may_take_the_instances_or_the_episode_in_place_of_the_response(reward):
    assert score(reward, episode(called("a"), said("7")), instances=[3], row={"target": 2})[0].reward == 3


def test_an_environment_that_gave_nothing_is_no_silent_zero():
    silent, cut, broken = score(
        ["environment", "format"],
        episode(said("a"), said("b"), ending="max_turns"),
        episode(said("a"), ending="max_tokens"),
        episode(said("a", 1), verdict=Score(0, error="it crashed")),
    )
    assert "neither a reward for a turn nor a verdict" in silent.error
    assert (cut.reward, cut.error, cut.correct, cut.extracted) == (0, None, False, None)
    assert "it crashed" in broken.error
    assert (
        "Set data.tools or data.environment" in WeightedRewards([RewardSettings("environment")]).grade("7", "7").error
    )


def test_tool_use_pays_only_a_correct_answer_after_a_call_that_worked():
    rewards = ["tool_use", RewardSettings("final_answer", 3)]
    results = score(
        rewards,
        episode(called("7"), said("7")),
        episode(said("7")),
        episode(called("Error", mistakes=1), said("7")),
        episode(called("7"), said("8")),
    )
    assert [(each.reward, each.correct, each.parts["tool_use"]) for each in results] == [
        *[(1, True, 1), (0.75, True, 0), (0.75, True, 0), (0, False, 0)]
    ]
    assert "no other reward judges" in score(["tool_use", "format"], episode(called("7"), said("7")))[0].error


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"format", "code_jaccard"}))
def test_report_51_a_tools_text_is_never_the_answer(name):
    answers = {"multiple_choice": ("A", "B"), "bbox_giou": ("[0, 0, 1, 1]", "[5, 5, 6, 6]")}.get(name, ("14", "16"))
    right, wrong = (f"<answer>\\boxed{{{text}}}</answer>" for text in answers)
    episodes = [episode(called(right), said(last)) for last in (right, wrong, "")]
    results = score(RewardSettings(name, workers=0), *episodes, row={"options": "AB"}, answer=answers[0])
    assert [(each.correct, each.reward > 0) for each in results] == [(True, True), (False, False), (False, False)]


def test_report_51_gym_gets_the_opening_and_the_last_turn_alone(server):  # noqa: F811
    played = episode(called("SECRET 7"), said("8"), opening=(" Round 1.",))
    assert score(RewardSettings("gym", options={"url": server.url}), played)[0].reward == 0
    assert server.requests[0]["responses_create_params"]["input"][0]["content"] == "What is shown? Round 1."
    assert "SECRET" not in str(server.requests)


def test_report_51_a_reward_model_gets_the_opening_and_the_last_turn_alone(tmp_path):
    path = decoder(tmp_path)
    played = episode(called("7"), said("8"), opening=(" Go.",))
    (result,) = score(RewardSettings("reward_model", options={"name_or_path": path}), played)
    expected = alone(path, "user: What is shown? Go.<end>assistant: 8<end>")
    assert result.reward == pytest.approx(float(expected), abs=1e-5)


def test_a_reward_for_trl_gets_the_turns_and_the_instances():
    seen = {}

    def reward(completions, prompts, **kwargs):
        seen.update(completions=completions, prompts=prompts, environments=kwargs["environments"])
        return [float(completion[-1]["content"] == "7") for completion in completions]

    broken = called("Error", call=ToolCall("zoom", fault="Broken."))
    episodes = [episode(called("It is ", picture()), said("7"), opening=(" Go.",)), episode(broken, said("8"))]
    instances = [threading.Lock(), threading.Lock()]  # which can be neither copied nor pickled
    assert [(each.reward, each.correct) for each in score(reward, *episodes, instances=instances)] == [(1, 1), (0, 0)]
    call = {"type": "function", "function": {"name": "zoom", "arguments": {"place": 1}}}
    assert seen["completions"][0] == [
        {"role": "assistant", "content": "Look.", "tool_calls": [call]},
        {"role": "tool", "name": "zoom", "content": "It is <image>"},
        {"role": "assistant", "content": "7"},
    ]
    assert seen["completions"][1][0] == {"role": "assistant", "content": "Look.CALL"}
    assert [prompt[-1]["content"] for prompt in seen["prompts"]] == ["What is shown? Go.", "What is shown?"]
    assert seen["environments"] == instances


def test_a_reward_for_texts_gets_the_last_turn_and_one_that_reads_the_first_is_warned(caplog):
    def texts(completions):
        return [float(completion.strip() == "7") for completion in completions]

    def last(completions):
        return [float(completion[0]["role"] == completion[-1]["role"]) for completion in completions]

    def first(completions):
        return [float(completion[0]["content"] == "7") for completion in completions]

    batches._warn_of_first_turn.cache_clear()
    played = episode(called("8"), said("7"))
    with caplog.at_level(logging.WARNING):
        assert (score([texts, last], played)[0].reward, caplog.text) == (1, "")
        assert score(first, played)[0].reward == 0
    assert "The answer is in `completion[-1]`" in caplog.text


REWARDS = """
import os

def ours(response, episode):
    return {"reward": episode.calls, "notes": {"result": episode.messages[1].parts[0], "process": os.getpid()}}

def verls(data_source, solution_str, ground_truth, extra_info):
    return {"score": extra_info["num_turns"], "info": [extra_info[key] for key in ("tool_rewards", "turn_scores", "a")]}

def trls(completions, **kwargs):
    return [len(completion) for completion in completions]

def of_instances(completions, environments):
    return [environment.locked() for environment in environments]

def _instances(extra):
    return extra.get("environments") or [0]

def by_helper(completions, **kwargs):
    return _instances(kwargs)
"""


def test_each_form_tells_equal_responses_apart_in_workers_which_get_no_media():
    Path("mine.py").write_text(REWARDS)
    rewards = [f"mine.py:{name}" for name in ("ours", "verls", "trls", "of_instances")]
    image = picture()
    image.lock = threading.Lock()  # so that it cannot be sent
    once = episode(called(image, reward=0.5), said("7", 2))
    twice = episode(called("a"), called("b"), said("7"))
    instances = [threading.Lock(), threading.Lock()]
    instances[1].acquire()
    first, second = score(rewards, once, twice, instances=instances, row={"extra_info": {"a": "kept"}})
    assert first.parts == {"ours": 1, "verls": 4, "trls": 3, "of_instances": 0}
    assert second.parts == {"ours": 2, "verls": 6, "trls": 5, "of_instances": 1}
    assert (first.notes["ours/result"], first.notes["verls/info"]) == ("<image>", "[[0.5], [2], 'kept']")


def test_a_helper_finds_the_instances_in_the_keywords():
    Path("mine.py").write_text(REWARDS)
    assert score("mine.py:by_helper", episode(said("7")), instances=[3])[0].reward == 3


def test_equal_episodes_are_graded_once():
    seen = []
    played = episode(called("a"), said("7"))
    score(lambda response, episode: seen.append(episode) or 0, played, replace(played, ending="context"), played)
    assert [each.ending for each in seen] == ["answer", "context"]


def test_without_episodes_a_column_keeps_its_name_and_a_response_is_one_turn():
    def grade(reward, row):
        return WeightedRewards(as_rewards(reward)).grade("x", "7", row).reward

    assert grade(lambda response, answer, episode: episode, {"episode": 3}) == 3
    assert grade(lambda response, answer, episode: len(episode.turns), {}) == 1
    assert grade(lambda response, answer, episode=None: episode is None, {}) == 1
    assert grade(lambda completions, environments: environments, {"environments": 4}) == 4
    assert grade(lambda completions, **kwargs: kwargs["environments"], {"environments": 5}) == 5


def test_a_prompts_own_calls_and_results_are_in_its_messages():
    messages = (*question(), *episode(called("seen")).messages)
    task = Task.of(Prompt("row", "test", messages, "", None))
    assert (task.question, task.messages[1]["tool_calls"][0]["function"]["name"]) == ("What is shown?", "zoom")
    assert task.messages[2] == {"role": "tool", "name": "zoom", "content": "seen"}


class Game:
    def reset(self, **row):
        return None

    def get_reward(self):
        return 1.0


def of_instances(completions, environments):
    return [1] * len(environments)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"rewards": "environment", "tools": "calculator"}, "Set data.environment"),
        ({"rewards": "tool_use", "tools": "calculator"}, "Add a reward that says which are correct"),
        ({"rewards": ["final_answer", "tool_use"]}, "has no tools"),
        ({"rewards": RewardSettings("environment", timeout=1), "environment": Game}, "takes only a `weight`"),
        ({"rewards": of_instances, "tools": "calculator"}, "has no environment class and no such column"),
        ({"rewards": lambda completions, **more: more["environments"], "environment": ""}, "no environment class"),
        ({"rewards": lambda response, environment: environment.won, "environment": Game}, "write it as in TRL"),
        ({"rewards": RewardSettings(of_instances, workers=2), "environment": Game}, "only in the trainer's process"),
    ],
)
def test_a_reward_that_cannot_be_earned_is_refused_before_the_model_loads(options, complaint):
    with pytest.raises(OmniError, match=complaint):
        PromptDataModule([{"question": "?", "answer": "7"}], val_fraction=0, **options).setup("fit")
