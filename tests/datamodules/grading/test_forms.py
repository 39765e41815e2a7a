"""Rewards that were written for TRL or verl, and how parameters are bound."""

import asyncio
import math
import sys
from functools import partial, wraps
from pathlib import Path

import numpy
import pytest
import torch
import trl.rewards

from omni.datamodules import RewardSettings
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.settings import as_rewards
from omni.modules import OmniError, Score
from omni.modules.types.prompts import NO_REWARD_APPLIES, Message, Prompt, SampledTexts, TrainerState

CHAT = [{"role": "user", "content": "Why?"}]
PLAIN = {"question": "Why?", "level": 3}
CONVERSATION = {"prompt": CHAT, "level": 3}
VERL = {"prompt": CHAT, "data_source": "sums", "reward_model": {"ground_truth": [7, 8]}, "extra_info": {"index": 4}}
TRL_FACTORIES = {
    "get_cosine_scaled_reward": {"max_len": 8},
    "get_repetition_penalty_reward": {"ngram_size": 2},
    "get_soft_overlong_punishment": {"max_completion_len": 6, "soft_punish_cache": 4},
}


def score(rewards, responses=("a", "bb"), row=PLAIN, **fields):
    environment = WeightedRewards(as_rewards(rewards))
    prompt = Prompt("row", "rows", (Message("user", ("Why?",)),), "7", environment, row, **fields)
    return environment.score(prompt, responses)


def values(*arguments, **keywords):
    return [result.error or result.reward for result in score(*arguments, **keywords)]


@pytest.mark.parametrize("name", [name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))])
def test_every_reward_of_trl_gives_what_a_direct_call_gives(name):
    function = getattr(trl.rewards, name)
    options = TRL_FACTORIES.get(name, {})
    function = function(**options) if options else function
    texts = ["<think>So.</think> \\boxed{\\frac{1}{2}}", "\\boxed{3}", "", "\\boxed{3}"]
    token_ids = [[1, 2, 3], [4, 4, 4, 4, 4], [0], [5, 6, 5, 6, 5, 6, 7]]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    for solution in ("", "$0.5$"):
        direct = function(completions=completions, completion_ids=token_ids, solution=[solution] * len(texts))
        expected = [NO_REWARD_APPLIES if value is None else value for value in direct]
        for reward in (function, RewardSettings(f"trl.rewards.{name}", options=options, workers=0)):
            for row in (CONVERSATION, PLAIN):
                assert values(reward, SampledTexts(texts, token_ids), row | {"solution": solution}) == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [(PLAIN, "Why?", "a"), (CONVERSATION, CHAT, [{"role": "assistant", "content": "a"}])],
)
def test_a_batch_function_gets_what_trl_passes(row, prompt, completion):
    seen = {}

    def reward(prompts, completions, log_metric, log_extra, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions)
        log_metric("mood", 2)
        log_extra("place", ["first", "second", numpy.float32(3)])
        return [1, 2, 3]

    state = TrainerState(global_step=5, max_steps=9)
    results = score(reward, SampledTexts("aba", [[1], [2], [1, 0]], state), row, other_columns={"Gold": 7})
    assert seen.pop("completions")[::2] == [completion] * 2
    columns = {name: [cell] * 3 for name, cell in (row | {"Gold": 7, "answer": "7"}).items() if name != "prompt"}
    assert seen == columns | {"prompts": [prompt] * 3, "completion_ids": [[1], [2], [1, 0]], "trainer_state": state}
    assert [result.parts for result in results] == [{"reward": value, "reward/mood": 2} for value in (1, 2, 3)]
    assert [result.notes["reward/place"] for result in results] == ["first", "second", 3]


@pytest.mark.parametrize("row", [PLAIN, CONVERSATION])
def test_a_function_gets_the_kind_of_completions_that_it_was_written_for(row):
    def for_conversations(completions, **kwargs):
        return [len(completion[0]["content"]) for completion in completions]

    async def for_texts(completions, **kwargs):
        return [len(completion.strip()) for completion in completions]

    def annotated(completions: list[str], **kwargs):
        return map(len, completions)

    def broken(completions, **kwargs):
        return [completion[0]["content"] + 1 for completion in completions]

    for reward in (for_conversations, for_texts, annotated):
        assert values(reward, row=row) == [1, 2]
    assert "can only concatenate str" in values(broken, row=row)[0]


@pytest.mark.parametrize("kind", [list, tuple, iter, numpy.array, torch.tensor])
def test_results_may_be_any_sequence_and_nan_is_none(kind):
    assert values(lambda completions: kind([0.5, math.nan])) == [0.5, NO_REWARD_APPLIES]


@pytest.mark.parametrize(
    ("result", "complaint"),
    [([1], "a list of 1 for 2 completions"), (1.0, "Return a list"), (None, "Return a list"), ("ab", "Return a list")],
)
def test_a_result_of_the_wrong_shape_fails_the_group(result, complaint):
    assert [complaint in error for error in values(lambda completions: result)] == [True, True]


def test_a_part_that_does_not_apply_is_left_out_of_the_mean():
    def maths(completions, level):
        return [1, None, None]

    def code(completions, level):
        return [0.5, 0.5, None]

    logged = RewardSettings(lambda response: 9, weight=0)
    both, one, neither = score([RewardSettings(maths, weight=3), code, logged], "abc")
    assert (both.reward, both.parts) == (0.875, {"maths": 1, "code": 0.5, "lambda": 9})
    assert (one.reward, one.parts) == (0.5, {"code": 0.5, "lambda": 9})
    assert neither.error == NO_REWARD_APPLIES


def test_only_a_batch_function_that_sees_the_row_judges_correctness():
    def by_keyword(completions, **kwargs):
        return [int(level == len(text)) for text, level in zip(completions, kwargs["level"], strict=True)]

    def tidy(completions, **kwargs):
        return [0, 1]

    assert [result.correct for result in score([by_keyword, tidy], ["abc", "a"])] == [True, False]
    assert [result.correct for result in score(tidy)] == [None, None]


def test_a_partial_score_does_not_overrule_a_verdict():
    def judge(response, answer):
        return 0.7

    assert [result.correct for result in score(["final_answer", judge], ["7", "8"])] == [True, False]
    assert [result.correct for result in score([lambda response, answer: 1, judge])] == [False, False]


@pytest.mark.parametrize(
    ("row", "expected"),
    [(VERL, ("sums", "a", [7, 8], {"index": 4})), (PLAIN, ("rows", "a", "7", PLAIN | {"answer": "7"}))],
)
def test_verls_functions_get_what_verl_passes(row, expected):
    seen = []

    def single(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        seen.append((data_source, solution_str, ground_truth, extra_info))
        return kwargs["scale"]

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        seen.extend(zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True))
        return [{"score": 1}, 0]

    assert values([RewardSettings(single, options={"scale": 3}), batch], ["a", "a"], row) == [2, 1.5]
    assert seen == [expected] * 3


def test_verls_dict_is_read():
    results = {
        "right": {"score": 0.9, "acc": numpy.True_, "pred": 7, "format": 1, "why": "fine", "spread": math.nan},
        "none": {"score": -1, "acc": False, "pred": "[INVALID]"},
        "some": {"score": 2, "acc": 0.5},
    }
    right, none, some = score(lambda response: results[response], list(results))
    assert right == Score(0.9, True, {"lambda": 0.9, "lambda/format": 1})
    assert (right.extracted, right.notes) == ("7", {"lambda/why": "fine", "lambda/spread": "nan"})
    assert (none.correct, none.has_no_answer) == (False, True)
    assert some == Score(2, False, {"lambda": 2, "lambda/acc": 0.5})


def test_the_forms_run_in_workers_and_a_file_alone_means_compute_score(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("theirs.py").write_text(
        "import sys\n"
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': len(solution_str), 'acc': 'torch' not in sys.modules}\n"
        "def get_share(scale):\n"
        "    async def share(completions, **kwargs):\n"
        "        return [scale * completions.count(each) + len(each[0]['content']) for each in completions]\n"
        "    return share\n"
    )
    results = score(["theirs.py", {"name": "theirs.py:get_share", "options": {"scale": 10}}], ["a", "bb", "a"])
    assert [tuple(result.parts.values()) for result in results] == [(1, 21), (2, 12), (1, 21)]
    assert (list(results[0].parts), results[0].correct) == (["compute_score", "get_share"], True)


def renaming(function):
    return wraps(function)(lambda first, second: function(first, second))


@pytest.mark.parametrize(
    "reward",
    [
        lambda text, gold: (text, gold) == ("a", "7"),
        lambda answer, reference, /: (answer, reference) == ("a", "7"),
        lambda answer, response: (response, answer) == ("a", "7"),
        lambda *, ground_truth, completion: (completion, ground_truth) == ("a", "7"),
        lambda solution_str, ground_truth, method="strict": (solution_str, ground_truth) == ("a", "7"),
        lambda prompt, response: (prompt, response) == ("Why?", "a"),
        lambda response, row: (response, row) == ("a", PLAIN),
        lambda text, gold, row, messages: (text, row, messages) == ("a", PLAIN, CHAT),
        lambda response, answer, Level: Level == 3,
        lambda response, answer, level=0: level == 0,
        lambda response, answer, **kwargs: kwargs == PLAIN,
        partial(lambda response, answer, **kwargs: kwargs["level"] == 0, level=0),
        renaming(lambda response, answer: (response, answer) == ("a", "7")),
    ],
)
def test_parameters_are_bound_by_name_and_otherwise_by_position(reward):
    assert values(reward, ["a"]) == [1]


def test_a_named_wrapper_is_still_called_by_position():
    Path("wrapped.py").write_text("def reward(*args, **kwargs):\n    return (args, kwargs) == (('a', '7'), {})\n")
    assert values(RewardSettings("wrapped.py:reward", workers=0), ["a"]) == [1]


@pytest.mark.parametrize(
    ("reward", "complaint"),
    [
        (lambda text: 1, r"takes \(text\), which does not say what gets the response.*as in TRL.*as in verl"),
        (lambda texts, **kwargs: 1, "does not say"),
        (lambda **kwargs: 1, "does not say"),
        (lambda *args, **kwargs: 1, "does not say"),
        (lambda responses, answers: 1, "does not say"),
        (lambda gold, prediction: 1, "does not say"),
        (lambda data_source, text, ground_truth: 1, "does not say"),
        (lambda response, completions: 1, "does not say"),
        (lambda prompts: 1, "does not say"),
        (lambda: 1, "takes no response"),
        (trl.rewards.get_soft_overlong_punishment, "missing a required argument: 'max_completion_len'"),
        (RewardSettings(lambda completions, size=1: 1, options={"sise": 2}), "'sise'. Its options are: size"),
    ],
)
def test_an_unclear_signature_is_refused_at_once(reward, complaint):
    with pytest.raises(OmniError, match=complaint):
        WeightedRewards(as_rewards(reward))


def test_what_the_rows_lack_is_named():
    environment = WeightedRewards(as_rewards(lambda completions, Solution, hint=None: [1]))
    environment.check_columns(["prompt", "solution"], "rows")
    with pytest.raises(OmniError, match=r"takes `Solution`, which is not a column of `rows` \(question, answer\)"):
        environment.check_columns(["question", "answer"], "rows")
    assert "takes `Solution`, which is neither a column" in environment.grade("a", "7").error
    assert "without their tokens" in values(lambda completion_ids: [1, 1])[0]


@pytest.mark.parametrize(
    ("reward", "reads_row"),
    [
        (lambda completions, solution: 1, True),
        (lambda completions, **kwargs: [kwargs["level"] for _ in completions], True),
        (lambda completions, **kwargs: 1, False),
        (lambda response, answer, **kwargs: kwargs, True),
        (lambda response, answer, **kwargs: 1, False),
        (lambda data_source, solution_str, ground_truth, extra_info: extra_info, True),
        (lambda data_source, solution_str, ground_truth, extra_info: ground_truth, False),
    ],
)
def test_columns_count_as_used_if_the_reward_reads_them(reward, reads_row):
    assert WeightedRewards(as_rewards(reward)).reads_row == reads_row


def test_an_async_batch_function_has_a_time_limit_for_each_completion():
    async def stuck(completions):
        await asyncio.Event().wait()

    assert values(RewardSettings(stuck, timeout=0.05)) == ["reward `stuck` timed out after 0.1 s"] * 2
