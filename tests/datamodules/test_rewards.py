"""What the golden cases leave out."""

import math

import pytest

from omni.datamodules import RewardSettings, rewards
from omni.datamodules.grading.answers import same_text
from omni.datamodules.grading.environment import WeightedRewards
from omni.modules import OmniError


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


def test_accuracy_has_no_format_credit():
    clevr = WeightedRewards([RewardSettings("format", 0.2), RewardSettings("exact_alnum", 0.8)])
    tidy, untidy = clevr.grade("<think></think><answer>4</answer>", "3"), clevr.grade("<answer>3</answer>", "3")
    assert (tidy.reward, tidy.correct, tidy.parts) == (0.2, False, {"format": 1, "exact_alnum": 0})
    assert untidy.correct
    assert WeightedRewards([RewardSettings("geo3k")]).grade("\\boxed{3}", "3").correct
    assert WeightedRewards([RewardSettings("format")]).grade("<answer>3</answer>", "3").correct is None


def not_a_number(response, answer):
    return math.nan


def test_a_failure_is_not_a_silent_zero():
    assert "nan" in WeightedRewards([RewardSettings(f"{__name__}.not_a_number")]).grade("", "").error
    assert "Timeout" in WeightedRewards([RewardSettings("geo3k")]).grade("\\boxed{9^{9^{9^9}}}", "1").error


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ([RewardSettings("exact")], "neither a built-in reward .*exact_alnum"),
        ([RewardSettings("geo3k", options={"format": 1})], "Its options are: format_score"),
        ([RewardSettings("format", 0)], "weight above 0"),
        ([], "at least one reward"),
    ],
)
def test_bad_settings_are_refused(parts, complaint):
    with pytest.raises(OmniError, match=complaint):
        WeightedRewards(parts)
