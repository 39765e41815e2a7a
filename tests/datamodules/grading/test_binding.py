"""Signatures that could mean several things, and what a reward is told when it cannot work."""

import asyncio
from functools import cache, partial, wraps

import numpy
import pytest

from omni.datamodules import DatasetSettings, RewardSettings
from omni.datamodules.grading import functions
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.settings import as_rewards
from omni.datamodules.rewards import exact_alnum
from omni.datamodules.sources import open_source
from omni.modules import OmniError
from tests.datamodules.grading.test_forms import PLAIN, VERL, score, values

TAGGED = ["<answer>7</answer>", "<answer>8</answer>"]
ASKED = {"prompt": "Why?"}
ANSWERED = ASKED | {"answer": "7"}


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    functions._warn_once.cache_clear()


def opened(reward, rows, **settings):
    return open_source("rows", DatasetSettings(rows, rewards=as_rewards(reward), **settings), "train")


def graded(reward, rows, responses=("a",), **settings):
    """The last of these rows, graded as its data set hands it out."""
    prompt = opened(reward, rows, **settings).draw(len(rows) - 1)
    return [result.error or result.reward for result in prompt.environment.score(prompt, responses)]


@pytest.mark.parametrize(
    "reward",
    [
        lambda response, answer, **options: options == {},
        lambda response, answer, **o: o.get("level", 1),
        lambda response, answer, level=1, **kwargs: level,
        RewardSettings(lambda response, answer, **kwargs: kwargs == {"size": 2}, options={"size": 2}),
        lambda response, answer, **kwargs: kwargs.get("level") == 3,
        lambda solution_str, ground_truth, level=1: level,
    ],
)
def test_options_are_not_mixed_with_columns(reward):
    assert values(reward, ["a"]) == [1]


@pytest.mark.parametrize(
    "reward",
    [
        lambda response, answer, level=1, **kwargs: level,
        RewardSettings(lambda response, answer, **kwargs: kwargs.get("level", 1), options={"size": 2}),
    ],
)
def test_a_column_that_counts_as_an_option_is_named(reward, caplog):
    assert values(reward) == values(reward) == [1, 1]
    assert caplog.text.count("does not get the column `level`") == 1


def test_a_function_that_hands_its_keywords_on_gets_no_columns():
    seen = []

    def plain(response, answer, **kwargs):
        seen.append(kwargs)
        return exact_alnum(response, answer, **kwargs)

    async def awaited(response, answer, row, **kwargs):
        return exact_alnum(response, answer, **kwargs) and row["level"] == 3

    def verls(solution_str, ground_truth, **kwargs):
        return exact_alnum(solution_str, ground_truth, **kwargs)

    in_worker = RewardSettings(lambda text, gold, **kwargs: exact_alnum(text, gold, **kwargs), workers=1)
    for reward in (plain, awaited, verls, in_worker):
        assert values(reward, TAGGED) == [1, 0]
    assert seen == [PLAIN, {}, {}]
    assert "'tug'" in values(lambda response, answer, **kwargs: exact_alnum(response, answer, tug=1))[0]


@pytest.mark.parametrize(
    ("reward", "row", "remark"),
    [
        (lambda response, keyword: keyword == "cat", ASKED | {"keyword": "cat"}, None),
        (lambda response, word="cat": word == "dog", ASKED | {"Word": "dog"}, None),
        (lambda response, word="cat": word == "cat", ASKED, None),
        (lambda response, unused: 1, ASKED, None),
        (lambda response, answer: answer == "", ASKED, None),
        (lambda text, gold: gold == "7", ANSWERED, None),
        (lambda text, right=None: right == "7", ANSWERED, None),
        (lambda text, gold: gold == "7", ASKED | {"gold": 7}, None),
        (lambda text, solution: solution == "7", ASKED | {"solution": 7}, None),
        (lambda text, gold: gold == "7", ANSWERED | {"gold": "8"}, "gets the answer as `gold`"),
        (lambda response, keyword: keyword == "cat", ANSWERED | {"keyword": "cat"}, "gets the column of that name"),
        (lambda response, word="cat": word == "cat", ANSWERED, "gets its default as `word`"),
    ],
)
def test_the_rows_decide_what_the_second_parameter_gets(reward, row, remark, caplog):
    assert graded(reward, [row], "ab") == graded(reward, [row], "ab") == [1, 1]
    said = [record.getMessage() for record in caplog.records if record.name == functions.__name__]
    assert [remark in text for text in said] == ([True] if remark else [])


def test_the_second_parameter_keeps_an_answer_that_is_renamed_or_blank():
    assert graded(lambda text, total: total == "7", [ASKED | {"total": 7}], columns={"answer": "total"}) == [1]
    assert graded(lambda text, gold: gold == "", [ANSWERED, ASKED | {"answer": ""}]) == [1]
    assert graded(lambda text, gold: gold == "", [ANSWERED, ASKED]) == [1]


def test_a_second_parameter_that_nothing_fills_is_refused():
    with pytest.raises(OmniError, match="takes `keyword`, which is not a column of `rows`"):
        opened(lambda response, keyword: keyword in response, [ASKED | {"word": "cat"}])


@pytest.mark.parametrize(
    ("reward", "is_read"),
    [
        (lambda response, keyword: keyword, True),
        (lambda response, answer, keyword=None: keyword, True),
        (lambda text, gold, pattern=None: gold, False),
    ],
)
def test_a_column_counts_as_used_if_a_parameter_names_it(reward, is_read):
    assert opened(reward, [ANSWERED | {"keyword": "cat"}]).reward_reads_row == is_read


@pytest.mark.parametrize(
    "reward",
    [
        lambda prompt, response, answer=None: answer == "7",
        lambda response, *, answer="": answer == "7",
        lambda response, level, answer=None: (level, answer) == (3, "7"),
        lambda response, answer, prompt=None: prompt == "Why?",
        lambda response, answer, prompt="Be fair.": prompt == "Be fair.",
        lambda prompt, response, ground_truth=None: ground_truth == "7",
        lambda response, answer, ground_truth=None: ground_truth == "7",
        lambda response, answer, level=None, absent=None: (level, absent) == (3, None),
        RewardSettings(lambda response, answer, level=None: level == 5, options={"level": 5}),
        lambda solution_str, ground_truth, row, prompt=None: (row, prompt) == (PLAIN, "Why?"),
    ],
)
def test_a_parameter_with_a_default_is_filled(reward):
    assert values(reward, ["a"]) == [1]


def test_a_grader_of_one_of_verls_tasks_gets_the_ground_truth_as_it_is():
    def compute_score(solution_str, ground_truth, method="strict"):
        return solution_str in ground_truth

    truth = ["cat", "dog"]
    for row in (VERL | {"reward_model": {"ground_truth": truth}}, ASKED | {"answer": truth}):
        assert graded(compute_score, [row], ["a", "cat"]) == [0, 1]


def test_one_of_trls_rewards_judges_correctness():
    def accuracy(completions, answer, **kwargs):
        return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]

    def shaping(completions, level, **kwargs):
        return [0.0] * len(completions)

    def elsewhere(completions, level):
        return [None] * len(completions)

    def stated(response, answer):
        return {"reward": 0, "correct": response == answer}

    for rewards in (
        [accuracy, shaping],
        [shaping, RewardSettings(accuracy, weight=2)],
        [elsewhere, accuracy, shaping],
        [RewardSettings(shaping, weight=2), "final_answer"],
        [shaping, stated],
        ["format", accuracy, shaping, lambda response: 1],
    ):
        assert [result.correct for result in score(rewards, ["7", "8"])] == [True, False]


def test_an_object_of_another_event_loop_is_to_be_created_again():
    limit = asyncio.Semaphore(1)

    async def judge(response, answer):
        async with limit:
            await asyncio.sleep(0)
        return 1

    async def cell():
        await asyncio.gather(judge("a", "7"), judge("b", "7"))

    asyncio.run(cell())
    assert "Create that object again" in values(judge)[1]
    limit = asyncio.Semaphore(1)
    assert values(judge) == [1, 1]


def for_each(function):
    @wraps(function)
    def wrapper(completions, **kwargs):
        return [function(completion) for completion in completions]

    return wrapper


def handing_on(function):
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def test_a_decorator_that_changes_the_signature_is_believed():
    def length(completion):
        return len(completion)

    def with_row(response, answer, row):
        return len(response) * (row == PLAIN)

    def with_client(response, answer, client):
        return client(response)

    class Length:
        @handing_on
        def __call__(self, response, answer, row):
            return with_row(response, answer, row)

    for reward in (
        for_each(length),
        handing_on(for_each(length)),
        partial(for_each(length)),
        cache(length),
        Length,
        Length(),
        wraps(with_row)(lambda response, answer, **kwargs: with_row(response, answer, **kwargs)),
        wraps(with_row)(lambda *args, retries=3, **kwargs: with_row(*args, **kwargs)),
        wraps(with_client)(lambda response, answer: with_client(response, answer, len)),
    ):
        assert values(reward) == [1, 2]


@pytest.mark.parametrize("kind", [list, numpy.array])
def test_a_list_for_one_response_asks_for_the_name_completions(kind):
    assert "`completions`" in values(lambda comps, answer, **kwargs: kind([1.0] * len(comps)), ["ab"])[0]


def test_an_empty_completion_does_not_hide_which_kind_is_wanted():
    def for_conversations(completions, **kwargs):
        return [len(completion[0]["content"]) for completion in completions]

    async def awaited(completions):
        return for_conversations(completions)

    for reward in (for_conversations, awaited):
        assert values(reward, ["", "72"]) == [0, 2]
        assert values(reward, ["", ""]) == [0, 0]
    assert "IndexError" in values(lambda completions: [text[0] == "7" for text in completions], ["", "72"])[0]


def test_a_factory_without_options_is_told_what_to_do():
    def get_code_format_reward(language="python"):
        return lambda completions, **kwargs: [language == "python"] * len(completions)

    def get_other_reward(language="python", style="plain"):
        return get_code_format_reward(language)

    advice = "call it and give the result, or give its arguments as the reward's `options`"
    with pytest.raises(OmniError, match=advice):
        WeightedRewards(as_rewards(get_code_format_reward))
    assert advice in values(get_other_reward)[0]
    assert values(RewardSettings(get_code_format_reward, options={"language": "python"})) == [1, 1]


@pytest.mark.parametrize("name", ["Qwen/Qwen2-0.5B-RM", "owner/model", "./models/judge"])
def test_the_name_of_a_model_points_to_reward_model(name):
    with pytest.raises(OmniError, match=f"name: reward_model, options: {{name_or_path: {name}}}"):
        WeightedRewards(as_rewards(name))
