"""The statistics of `omni eval`."""

from itertools import combinations
from statistics import fmean

import numpy
import pytest

from omni.app.evaluation.estimates import pass_at, share, share_difference, sign_test
from omni.app.evaluation.summary import compare, summarize, summary_text
from omni.modules import OmniError


def row(number, verdicts, source="a", reward=None, error=None, answer="1"):
    rollouts = [
        {"correct": verdict, "reward": reward or float(bool(verdict)), "grader_error": error, "truncated": False}
        for verdict in verdicts
    ]
    return {"model": "m", "source": source, "id": f"row {number}", "answer": answer, "rollouts": rollouts}


def test_one_sample_per_prompt_gives_the_known_intervals():
    z = 1.959964
    center = (15 + z**2 / 2) / (50 + z**2)
    margin = z * (center * (1 - center) / (50 + z**2)) ** 0.5
    assert share([1] * 15 + [0] * 35) == pytest.approx({"value": 0.3, "low": center - margin, "high": center + margin})
    better, worse = 13 / 52, 4 / 52
    margin = z * ((better + worse - (better - worse) ** 2) / 52) ** 0.5
    assert share_difference([1] * 12 + [-1] * 3 + [0] * 35)["low"] == pytest.approx(better - worse - margin)
    assert share([1] * 10)["low"] < 0.75


@pytest.mark.parametrize("shape", [(0.2, 0.2), (0.1, 1), (4, 4)])
def test_the_interval_covers_the_truth_when_a_prompts_samples_go_together(shape):
    random, truth = numpy.random.default_rng(0), shape[0] / sum(shape)
    found = [share(trial) for trial in (random.binomial(16, random.beta(*shape, (1000, 40))) / 16).tolist()]
    assert fmean(estimate["low"] <= truth <= estimate["high"] for estimate in found) > 0.93
    assert max(estimate["high"] - estimate["low"] for estimate in found) < 0.3


@pytest.mark.parametrize("correct", range(7))
def test_pass_at_k_is_the_share_of_subsets_that_pass(correct):
    verdicts = [index < correct for index in range(6)]
    for k in range(1, 7):
        assert pass_at(k, 6, correct) == pytest.approx(fmean(map(any, combinations(verdicts, k))))


def test_the_sign_test():
    assert sign_test(9, 1) == sign_test(1, 9) == pytest.approx(22 / 1024)
    assert sign_test(0, 0) == sign_test(5, 5) == 1
    assert sign_test(35_000, 34_483) == pytest.approx(0.05, abs=0.002)


def test_format_credit_passes_nothing_and_losses_are_counted():
    rows = [row(1, [False] * 3, reward=0.2), row(2, [True, False, False]), row(3, [False] * 3, error="?"), row(4, [])]
    summary = summarize([*rows, row(1, [None] * 3, "b", reward=4.0), row(2, [False] * 3, "b", error="?")])
    a, b = summary["data_sets"].values()
    assert a["accuracy"] == summary["all"]["accuracy"] == share([0, 1 / 3, 0])
    assert {k: found["value"] for k, found in a["pass_at"].items()} == pytest.approx({"2": 2 / 9, "3": 1 / 3})
    assert (a["prompts"], a["dropped"], a["grader_errors"]) == (3, 1, 3)
    assert (b["accuracy"], b["pass_at"], b["reward"]["value"]) == (None, {}, 2.0)
    assert "1 of 6 prompts" in summary_text(summary)
    assert "6 of 15 samples" in summary_text(summary)


def test_a_comparison_pairs_rows_by_name():
    shared = [row(number, [number % 2 == 0]) for number in range(100)]
    ours = [*shared, *(row(number, [True]) for number in range(100, 109)), row(1, [None], "b", reward=3.0)]
    theirs = [row(1, [None], "b", reward=1.0), *(row(number, [False]) for number in range(100, 108)), row(108, [])]
    found = compare(ours, theirs + shared[::-1])
    a, b = found["data_sets"].values()
    assert (found["unpaired"], a["prompts"], a["better"], a["worse"]) == (1, 108, 8, 0)
    assert 0 < a["difference"]["low"] < a["difference"]["value"] == 8 / 108  # the models' own intervals overlap
    assert (b["metric"], b["difference"]["value"]) == ("reward", 2.0)
    with pytest.raises(OmniError, match="no row in common"):
        compare(shared, theirs)
    with pytest.raises(OmniError, match="row 0 has another answer"):
        compare(shared, [row(0, [True], answer="2")])
