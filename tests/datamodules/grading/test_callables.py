"""Rewards that are given as Python objects, as in a script or a notebook."""

import asyncio
import copy
import os
import threading
from functools import partial

import pytest

from omni.datamodules import RewardSettings, rewards
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.settings import as_rewards
from omni.modules import OmniError
from omni.modules.rollout.grading import score_groups
from omni.modules.types.prompts import Prompt


class Scaled:
    def __init__(self, scale=1):
        self.scale = scale

    def __call__(self, response, answer):
        return self.scale * len(response)

    def twice(self, response, answer):
        return 2 * self(response, answer)


def power(response, answer, exponent):
    return len(response) ** exponent


def step(reward, groups):
    environment = WeightedRewards(as_rewards(reward))
    scores = score_groups([Prompt("row", "rows", (), "7", environment)] * len(groups), groups)
    return [score.error or score.reward for group in scores for score in group]


def test_each_kind_of_callable_grades_under_a_name_of_its_own():
    def format(response, answer):
        return 8

    given = [lambda response, answer: 1, lambda response, answer: 2, Scaled(2), Scaled(3).twice, Scaled]
    given += [{"name": Scaled, "options": {"scale": 5}}, partial(power, exponent=3), format, rewards.first_match]
    parts = as_rewards(given)
    assert WeightedRewards(parts).grade("ab", "7").parts == {
        **{"lambda": 1, "lambda_2": 2, "Scaled": 4, "twice": 12, "Scaled_5": 2, "Scaled_6": 10},
        **{"power": 8, "format": 8, "first_match": 0},
    }
    assert (parts[-2].name, parts[-1].name) == ("format()", "first_match")
    assert len({repr(part) for part in parts}) == len(parts)
    assert "0x" not in repr(parts)
    assert as_rewards(given) == as_rewards(parts) == copy.deepcopy(parts) == parts


def test_a_callable_keeps_its_name_when_an_earlier_one_is_gone():
    earlier = as_rewards(lambda response, answer: 1)
    parts = as_rewards(lambda response, answer: 2)
    del earlier
    assert as_rewards(parts[0].name.function) == parts


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (3, "3 is not a reward"),
        ([[power]], "is not a reward"),
        ({"nam": "format"}, "has the keys nam. It needs `name`"),
        ({"name": "format", "weight": "2"}, "`weight` is '2'. Give a number"),
        (RewardSettings(None), "`name` is None"),
    ],
)
def test_what_is_no_reward_is_refused(value, complaint):
    with pytest.raises(OmniError, match=complaint):
        as_rewards(value)


def test_a_function_stays_with_what_it_refers_to_unless_it_is_given_workers():
    seen = []
    unpicklable = threading.Lock()

    def noting(response, answer):
        with unpicklable:
            seen.append(response)
        return os.getpid()

    assert step(noting, [["a", "b"], ["c"]]) == [os.getpid()] * 3
    assert seen == ["a", "b", "c"]
    with pytest.raises(OmniError, match=r"cannot be sent to a worker process.*`workers` to 0"):
        step(RewardSettings(noting, timeout=5), [["a"]])
    assert step(RewardSettings(lambda response: os.getpid() != int(response), workers=1), [[str(os.getpid())]]) == [1]


@pytest.mark.parametrize("in_notebook", [False, True])
@pytest.mark.parametrize(("form", "calls"), [("ours", 32), ("trl", 8), ("partial", 32), ("lambda", 4)])
def test_async_calls_are_in_flight_together(form, calls, in_notebook):
    """The barrier opens only once that many wait. A lambda shows that it is `async` only by being called."""
    barrier = asyncio.Barrier(calls)

    async def ours(response, answer, value=1):
        await barrier.wait()
        return value

    async def trl(completions, **kwargs):
        return [await ours("", "")] * len(completions)

    reward = {"ours": ours, "trl": trl, "partial": partial(ours, value=1), "lambda": lambda a, b: ours(a, b)}[form]

    async def cell():
        return step(reward, [list("abcd")] * 8)

    assert (asyncio.run(cell()) if in_notebook else step(reward, [list("abcd")] * 8)) == [1] * 32


def test_workers_limit_the_async_calls_in_flight():
    running = []

    async def busiest(response, answer):
        running.append(response)
        for _ in range(20):
            await asyncio.sleep(0)
        count = len(running)
        running.remove(response)
        return count

    assert max(step(RewardSettings(busiest, workers=3), [list("abcd")] * 4)) == 3
