"""Classes as environments, in TRL's convention and as games."""

import asyncio
import random
import re
import sqlite3
import threading
import time
from functools import partial
from pathlib import Path

import numpy
import pytest
from transformers.utils import get_json_schema

from omni.datamodules import ToolError
from omni.datamodules.tools.toolbox import open_toolbox
from omni.modules import OmniError, Score
from tests.datamodules.tools.playing import EPISODE, add, begun, call, names, results, sessions, start, step, texts
from tests.helpers import ROOT, picture, wait_until


class Counter:
    """In TRL's convention. Its database works on one thread only."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.events = []

    def reset(self, **row):
        self.row = row
        self.count = 0
        return row.get("opening")

    def increment(self, by: int) -> int:
        """Count on.

        Args:
            by: How far.
        """
        time.sleep(0.02 / by)
        self.count = self._sum(self.count, by)
        return self.count

    async def read(self) -> int:
        """Read the count."""
        return self._sum(self.count, 0)

    def get_reward(self):
        return self._sum(self.count, 0) / 10

    def close(self):
        self.database.close()
        self.events.append("closed")

    def _sum(self, a, b):
        return self.database.execute("select ? + ?", (a, b)).fetchone()[0]

    @property
    def unread(self):
        raise AssertionError


def game(outcome, opening="Begin."):
    class Game:
        def reset(self):
            return opening

        def step(self, action):
            self.action = action
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        def render(self) -> str:
            """Show the solution."""

    return Game


async def make_counter():
    return Counter()


@pytest.mark.parametrize("environment", [Counter, lambda: Counter(), partial(Counter), make_counter])
def test_each_rollout_has_an_instance_whose_calls_run_in_order_on_one_thread(environment):
    schemas = open_toolbox(add, environment).schemas()
    assert schemas == list(map(get_json_schema, [add, Counter().increment, Counter().read]))
    first, second = sessions(add, environment, seeds=(0, 0))
    results([first.reset(), second.reset()])
    calls = [call("increment", by=1), call("increment", by=4), call("read"), call("get_reward"), call("close")]
    feedback = step(first, *calls)
    assert (texts(feedback)[:3], feedback.mistakes) == (["1", "5", "5"], 2)
    assert [verdict.reward for verdict in results([first.finish(EPISODE), second.finish(EPISODE)])] == [0.5, 0]
    results([first.close(), second.close(), first.close()])
    assert first.environment.events == second.environment.events == ["closed"]


def test_reset_gets_copies_of_the_columns_that_it_takes_and_the_seed():
    class Named:
        def reset(self, items, seed, absent="default"):
            items.append(seed)
            return f"{items} {absent}"

    row = {"items": [1], "other": 2}
    assert [texts(each.reset()()) for each in sessions(None, Named, (7, 8), row)] == [
        ["[1, 7] default"],
        ["[1, 8] default"],
    ]
    assert texts(sessions(None, Named, row=row | {"seed": 3})[0].reset()()) == ["[1, 3] default"]
    everything = begun(None, Counter, row=row).environment.row
    assert everything == row | {"answer": "1", "prompt": [{"role": "user", "content": "What is it?"}]}


def test_reset_may_return_nothing_a_text_blocks_or_gymnasiums_pair():
    blocks = [{"type": "image", "image": picture().load()}, {"type": "text", "text": "Go."}]
    cases = [(None, []), ("", []), ("Go.", ["Go."]), (blocks, ["<image>Go."]), (tuple(blocks), ["<image>Go."])]
    infos = [{"type": "secret"}, {"type": "puzzle", "puzzle": 3}, {"type": "image", "solution": 3}]
    for opening, expected in [*cases, *((("Go.", info), ["Go."]) for info in infos), ((None, {}), [])]:
        assert texts(sessions(None, game(None, opening))[0].reset()()) == expected


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (("Higher.", 0, False, False, {}), (["Higher."], 0, False)),
        (("Out.", numpy.float32(0.5), numpy.False_, numpy.True_, {}), (["Out."], 0.5, True)),
        (("Higher.", -1, False, {"turn": 1}), (["Higher."], -1, False)),
        (("Higher.", 0, 0, {"type": "move", "move": "5"}), (["Higher."], 0, False)),
        (("Higher.", 0, False, "legal move"), (["Higher."], 0, False)),
        ((None, 1, True), ([""], 1, True)),
        ((["Now:", picture().load()], None, False), (["Now:<image>"], None, False)),
        (ValueError("No number."), (["Error: No number."], 0, False)),
    ],
)
def test_a_game_answers_the_reply_even_on_the_last_turn(outcome, expected):
    session = begun(None, game(outcome))
    feedback = step(session, text="<think>7?</think>\n5", is_last=True)
    assert (texts(feedback), feedback.reward, feedback.is_done) == expected
    assert feedback.messages[0].role == "user"
    assert (feedback.calls, feedback.mistakes) == (1, isinstance(outcome, ValueError))
    assert session.environment.action == "5"


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (("x", float("nan"), False), "reward nan, which is not a finite number"),
        (("x", "1", False), "reward '1', which is not a finite number"),
        (("x", False, 0.1), "returned 0.1 where True or False must say"),
        (("x", 0, False, {}, {}), "returned {} where True or False must say"),
        ("text", "must return (observation, reward, done)"),
        (KeyError("board"), "the step of `Game` raised KeyError: 'board'"),
    ],
)
def test_a_broken_move_is_a_fault(outcome, words):
    assert words in step(begun(None, game(outcome)), text="5").fault


@pytest.mark.parametrize(
    "reward",
    [lambda self: float("inf"), lambda self: int("x"), lambda self: Score(float("nan")), lambda self: {"points": 1}],
)
def test_a_broken_reward_masks_the_episode(reward):
    broken = type("Broken", (Counter,), {"get_reward": reward})
    assert "the reward of `Broken`" in begun(None, broken).finish(EPISODE)().error


def test_a_game_has_no_tools_of_its_own_but_may_be_given_some():
    outcome = ("Next.", 0, False)
    assert open_toolbox(None, game(outcome)).schemas() == []
    assert texts(step(begun(None, game(outcome)), call("render"), text="<tool_call>")) == ["Next."]
    session = begun(add, game(outcome))
    assert texts(step(session, call("add", a=1))) + texts(step(session, text="2")) == ["2", "Next."]


def stepping(result, has_reward=False, hint=str):
    def step(self, action):
        """Act.

        Args:
            action: How.
        """

    step.__annotations__ = {"action": hint} | ({"return": result} if result else {})
    return type(
        "Stepper",
        (),
        {"reset": lambda self: None, "step": step} | ({"get_reward": lambda self: 0} if has_reward else {}),
    )


@pytest.mark.parametrize(
    ("environment", "tools"),
    [
        (stepping(str), ["step"]),
        (stepping(None, has_reward=True), ["step"]),
        (stepping("tuple[str, float, bool]"), []),
        (stepping(tuple, has_reward=True), []),
    ],
)
def test_its_return_type_says_whether_step_is_a_move_or_a_tool(environment, tools):
    assert names(open_toolbox(None, environment).schemas()) == tools


SHARED = game(None)()


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        (stepping(None), "could be a game's move or a tool"),
        (stepping(tuple, hint=int), "a move is the model's text"),
        (type("Idle", (), {}), "`Idle` has no method `reset`"),
        (type("Open", (Counter,), {"helper": lambda self: 1}), "rename it to `_helper`"),
        ({"name": Counter, "options": {"size": 1}}, "unexpected keyword argument 'size'"),
        (type("Late", (Counter,), {"get_reward": lambda self, completion: 1}), "called without arguments"),
        (type("Plain", (Counter,), {"get_reward": property(lambda self: 1)}), "`def get_reward(self)`"),
        (type("Lazy", (Counter,), {"read": lambda self: (yield)}), "`read` uses `yield`"),
        (SHARED, "Give the class"),
        (lambda: SHARED, "the same instance each time"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        ({"a": Counter, "b": Counter}, "a data set of its own"),
        ("zoom", "Give it to data.tools"),
    ],
)
def test_an_environment_that_cannot_be_played_is_refused_at_the_start(environment, words):
    with pytest.raises(OmniError, match=re.escape(words)):
        open_toolbox(None, environment)


def test_a_file_alone_means_its_only_environment():
    Path("own.py").write_text("class Own:\n def __init__(self, n): self.n = n\n def reset(self): return self.n")
    assert texts(sessions(None, {"name": "own.py", "options": {"n": 3}})[0].reset()()) == ["3"]


def test_each_instance_has_its_own_copy_of_plain_options():
    class Cards:
        def __init__(self, piles):
            self.deck = piles["deck"]

        def reset(self):
            return str(self.deck.pop())

    group = sessions(None, {"name": Cards, "options": {"piles": {"deck": [1, 2]}}}, seeds=(0, 0))
    assert [texts(each.reset()()) for each in group] == [["2"], ["2"]]


def test_a_refusal_that_may_be_a_bug_is_logged_once_with_its_line(caplog):
    class Buggy:
        def reset(self): ...

        def step(self, text):
            if text == "illegal":
                raise ToolError("Not allowed.")
            return "No.", 1 / len(text), False

    session = begun(None, Buggy)
    assert [step(session, text=text).mistakes for text in ("illegal", "", "", "a")] == [1, 1, 1, 0]
    [message] = caplog.messages
    assert re.match(r"`step` raised ZeroDivisionError: .*test_environments.py line \d+", message)


def test_the_model_does_not_read_the_reward_in_verls_result():
    def run() -> tuple:
        """Run."""
        return "Done.", 0.5, {"hidden": 1}

    feedback = step(begun(run), call("run"))
    assert (texts(feedback), feedback.reward) == (["Done."], 0.5)


def test_the_global_generators_follow_the_groups_seed_and_are_put_back():
    class Dice:
        def __init__(self):
            self.first = random.random()

        def reset(self):
            time.sleep(0.01)
            return str([self.first, random.random(), numpy.random.rand()])

    def expected(seed):
        own = random.Random(seed)
        return [str([own.random(), own.random(), numpy.random.RandomState(seed % 2**32).rand()])]

    seeds = (5, 2**40 + 6, 5, 5)
    group = sessions(None, Dice, seeds)
    random.seed(1)
    numpy.random.seed(1)
    assert list(map(texts, results(each.reset() for each in group))) == list(map(expected, seeds))
    assert random.random() == random.Random(1).random()
    assert numpy.random.rand() == numpy.random.RandomState(1).rand()


def test_async_resets_overlap_even_if_they_block():
    barrier = threading.Barrier(3)

    class Slow:
        async def reset(self):
            barrier.wait()

    assert not any(feedback.fault for feedback in results(each.reset() for each in sessions(None, Slow, range(3))))


def test_starts_that_hang_do_not_hold_up_the_others_one_by_one():
    barrier = threading.Barrier(2)
    release = threading.Event()

    class Stuck:
        def reset(self, seed):
            (release if seed < 2 else barrier).wait()

    group = sessions(None, Stuck, range(4), timeout=0.3)
    assert [feedback.timed_out for feedback in results(each.reset() for each in group)] == [True, True, False, False]
    release.set()


def test_an_instance_is_closed_after_a_failed_reset_and_a_failing_close_warns_once(caplog):
    class Fragile(Counter):
        def reset(self):
            raise ValueError("no board")

        def close(self):
            super().close()
            raise OSError("gone")

    group = sessions(None, Fragile, seeds=(0, 1))
    for feedback in results(each.reset() for each in group):
        assert feedback.fault.startswith("the reset of `Fragile` raised ValueError: no board (")
    results(each.close() for each in group)
    assert [each.environment.events for each in group] == [["closed"]] * 2
    assert caplog.text.count("Closing `Fragile` raised OSError: gone") == 1


@pytest.mark.parametrize("method", ["__init__", "reset", "get_reward", "close"])
def test_every_method_has_a_time_limit_and_the_instance_is_closed_all_the_same(method, monkeypatch, caplog):
    monkeypatch.setattr("omni.datamodules.tools.environments._BUSY_SECONDS", 0.2)
    release = threading.Event()
    closed = []

    def hang(self):
        release.wait()

    methods = {"reset": lambda self: None, "get_reward": lambda self: 1, "close": lambda self: closed.append(1)}
    [session] = sessions(None, type(f"Hangs_{method}", (), methods | {method: hang}), timeout=0.3)
    fault = session.reset()().fault or session.finish(EPISODE)().error
    session.close()()
    assert "timed out after 0.3 s" in (caplog.text if method == "close" else fault)
    assert closed == ([1] if method in ("reset", "get_reward") else [])
    release.set()
    wait_until(lambda: closed or method == "close")


def test_closing_cancels_an_async_call_that_is_under_way():
    is_waiting = threading.Event()

    class Waiting(Counter):
        async def read(self) -> int:
            """Wait."""
            is_waiting.set()
            await asyncio.Event().wait()

    session = begun(None, Waiting)
    start(session, call("read"))
    is_waiting.wait()
    session.close()()
    assert session.environment.events == ["closed"]


def test_the_manuals_examples_play():
    page = {}
    exec("".join(re.findall("```python\n(.*?)```", (ROOT / "docs/tools.md").read_text(), re.DOTALL)), page)
    counter = begun(page["population"], page["Counter"], row={"target": 3})
    assert texts(step(counter, call("population", city="Oslo"), call("increment", by=3))) == ["693494", "3"]
    assert vars(counter.finish(EPISODE)()) == vars(Score(1, True))
    guessing = begun(None, page["Guessing"])
    assert texts(step(guessing, text="0")) == ["Higher."]
    assert step(guessing, text=str(guessing.environment.secret)).is_done
