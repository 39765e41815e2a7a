"""What the golden cases leave out."""

import pytest

from omni.datamodules import RewardSettings, rewards
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.rewards.answers import same_text
from omni.datamodules.rewards.catalog import BUILT_IN
from omni.modules import OmniError, Score
from omni.modules.types.prompts import Prompt


@pytest.mark.parametrize(
    ("given", "expected", "same"),
    [
        ("**-3**", "-3", True),
        ("\N{MINUS SIGN}3", "-3", True),
        ("- yes", "yes", True),
        ("1 / 2", "1/2", True),
        ("...5", "5", True),
        (".5", "5", False),
        ("-.5", ".5", False),
        ("1 2", "12", False),
        ("", "?", False),
    ],
)
def test_only_marks_that_change_a_number_count(given, expected, same):
    assert same_text(given, expected) == same


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("Cat.", 1),
        ("<think>a dog?</think> cat", 1),
        ("So \\boxed{cat}", 1),
        ("<answer>cat</answer> ok", 1),
        ("no cat", 0),
    ],
)
def test_final_answer(response, reward):
    assert rewards.final_answer(response, "cat") == reward


@pytest.mark.parametrize(
    ("response", "reward"), [(" 3.", 1), ("3 or 4", 1), ("4 or 3", 0), ("3.5", 0), ("-3", 0), ("", 0)]
)
def test_first_match(response, reward):
    assert rewards.first_match(response, "3") == reward


@pytest.mark.parametrize(
    ("given", "answer", "reward"),
    [
        ("x = -3", "x = 3", 0),
        ("2x+3", "2x-3", 0),
        ("x<5", "x>5", 0),
        ("1e-3", "1e3", 0),
        ("x = -3.", "x=-3", 1),
        ("light-blue", "light blue", 1),
    ],
)
def test_final_answer_minds_operators(given, answer, reward):
    assert rewards.final_answer(given, answer) == reward


def test_the_catalog_lists_every_public_reward():
    assert {name: entry.function for name, entry in BUILT_IN.items()} == {
        n: getattr(rewards, n) for n in rewards.__all__
    }


def test_accuracy_has_no_format_credit():
    clevr = WeightedRewards([RewardSettings("format", 0.2), RewardSettings("exact_alnum", 0.8)])
    tidy, untidy = clevr.grade("<think></think><answer>4</answer>", "3"), clevr.grade("<answer>3</answer>", "3")
    assert (tidy.reward, tidy.correct, tidy.parts) == (0.2, False, {"format": 1, "exact_alnum": 0})
    assert untidy.correct
    assert WeightedRewards([RewardSettings("geo3k")]).grade("\\boxed{3}", "3").correct
    assert WeightedRewards([RewardSettings("format")]).grade("<answer>3</answer>", "3").correct is None


@pytest.mark.parametrize(
    ("name", "response", "answer", "reward"),
    [
        ("math_verify", "So \\boxed{tea}", "eat", 0),
        ("math_verify", "So \\boxed{\\text{Yes}}", "yes", 1),
        ("math_expr", "<answer>\\boxed{tea}</answer>", "eat", 0),
        ("math_expr", "<answer>0.5</answer>", "\\boxed{1/2}", 1),
    ],
)
def test_words_and_boxes_in_mathematics(name, response, answer, reward):
    score = WeightedRewards([RewardSettings(name)]).grade(response, answer)
    assert score == Score(reward, reward, {name: reward})
    assert score.extracted in response


def choose(response, column, answer="B", **given):
    environment = WeightedRewards([RewardSettings("multiple_choice", options=given)])
    return environment.score(Prompt("row", "test", (), answer, environment, {"options": column}), [response])[0]


@pytest.mark.parametrize(
    "options",
    [
        [{"A": "milk"}, {"B": "water"}],
        [{"A": "milk", "B": None, "C": None}, {"A": None, "B": "water", "C": None}],
        {"a": "milk", "b": "water"},
        ["milk", 2.5],
        '["milk", "water"]',
        "A, B",
    ],
)
def test_options_come_from_the_row(options):
    assert [choose(f"\\boxed{{{letter}}}", options).reward for letter in "AB"] == [0, 1]
    assert "not one of the letters A, B" in choose("\\boxed{C}", options, "C").error
    assert choose("\\boxed{C}", options, "C", options="ABC").correct


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("\\boxed{B: Vitamin C.}", 1),
        ("\\boxed{B. A vitamin}", 1),
        ("\\boxed{B) or C}", 0),
        ("\\boxed{B-C}", 0),
        ("\\boxed{B: vitamin C, A: iron}", 0),
        ("\\boxed{\\text{B}\\text{C}}", 0),
        ("<think>\\boxed{B}</think>No idea.", 0),
        ("<think>Perhaps \\boxed{B}", 0),
    ],
)
def test_a_choice_is_one_letter_after_the_thinking(response, reward):
    score = choose(response, ["iron", "vitamin C", "salt"])
    assert (score.reward, score.error) == (reward, None)


def test_a_row_that_cannot_be_graded_is_an_error():
    assert "Add an `options` column" in choose("\\boxed{B}", None).error
    assert "is not a box" in WeightedRewards([RewardSettings("bbox_giou")]).grade("", "[0, 0, 0, 1]").error


def test_a_box_is_correct_from_half_overlap_and_malformed_ones_can_rank_last():
    boxes = WeightedRewards([RewardSettings("bbox_giou", options={"malformed_score": -1})])
    scores = [boxes.grade(f"<answer>{box}</answer>", '["0", "0", "4.0", "1"]') for box in ("0,0,2,1", "0,0,1,1", "?")]
    assert [(score.reward, score.correct) for score in scores] == [(0.5, True), (0.25, False), (-1, False)]


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ([RewardSettings("exact")], "neither a built-in reward .*exact_alnum"),
        ([RewardSettings("geo3k", options={"format": 1})], "Its options are: format_score"),
        ([RewardSettings("format", 0)], "weight above 0"),
        ([RewardSettings("format", float("inf"))], "infinite weight"),
        ([RewardSettings("geo3k", timeout=0)], "timeout above 0"),
        ([RewardSettings("geo3k", timeout=1, workers=0)], "no timeout with 0 workers"),
        ([RewardSettings("geo3k", workers=-1)], "negative number of workers"),
        ([], "at least one reward"),
    ],
)
def test_bad_settings_are_refused(parts, complaint):
    with pytest.raises(OmniError, match=complaint):
        WeightedRewards(parts)
