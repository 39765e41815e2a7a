"""Order, limits and failures of calls."""

import asyncio
import multiprocessing
import signal
import subprocess
import sys
import threading
import time

import pytest

from omni.datamodules import ToolError, ToolLimits
from omni.datamodules.tools import threads
from omni.modules import OmniError
from omni.modules.types.episodes import Feedback
from omni.modules.types.prompts import ToolCall
from tests.datamodules.tools.playing import add, begun, call, results, sessions, start, step, texts
from tests.helpers import picture

HANGS_AT_EXIT = """
import asyncio, sys, threading
from omni.datamodules import ToolError
assert "torch" not in sys.modules
from omni.datamodules.tools import threads
from omni.datamodules.tools.clock import limited, Overdue
from omni.datamodules.grading.loop import background

forever = threading.Event().wait
async def blocks(): forever()
async def delegates(): await asyncio.to_thread(forever)

for work in (threads.in_new_thread(forever), threads.on_shared_loop(delegates()), threads.on_shared_loop(blocks())):
    try:
        background().run(limited(0.05, work))
    except Overdue:
        print("overdue")
"""


def tool(function):
    function.__doc__ = "Do."
    return function


def raising(error, is_async):
    def plain():
        raise error

    async def awaited():
        raise error

    function = tool(awaited if is_async else plain)
    function.__name__ = "fail"
    return function


@pytest.fixture
def release():
    """What a hanging tool waits for."""
    event = threading.Event()
    yield event
    event.set()


def test_each_call_gets_one_message_in_order_and_mistakes_are_counted():
    calls = [call("add", a=1), call("nope"), call("add"), ToolCall("", fault="No closing tag."), call("add", a=5)]
    feedback = step(begun(add, calls_per_turn=5), *calls, call("add", a=9))
    assert texts(feedback) == [
        "2",
        "Error: There is no tool `nope`. The tools are: add.",
        "Error: Wrong arguments. 'a' is a required property. `add` takes a, b.",
        "Error: No closing tag.",
        "6",
        "Error: This call was not run. A turn may make at most 5.",
    ]
    assert {message.role for message in feedback.messages} == {"tool"}
    assert (feedback.calls, feedback.mistakes, feedback.fault) == (6, 4, None)


def test_an_answer_ends_the_episode_and_the_last_turns_calls_are_not_run():
    runs = []

    @tool
    def note():
        runs.append(1)

    session = begun(note)
    assert step(session, text="4") == step(session, call("note"), is_last=True) == Feedback()
    assert not runs


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", [ToolError, ValueError, ZeroDivisionError])
def test_a_refusal_is_an_observation(kind, is_async):
    feedback = step(begun(raising(kind("Too far."), is_async)), call("fail"))
    assert (texts(feedback), feedback.mistakes, feedback.fault) == (["Error: Too far."], 1, None)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", [KeyError, TimeoutError, SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_any_other_exception_is_a_fault_with_its_place_unless_it_is_to_be_shown(kind, is_async):
    function = raising(kind(7), is_async)
    feedback = step(begun([function, add]), call("fail"), call("add", a=1))
    line = function.__code__.co_firstlineno + 1
    assert feedback.fault == f"the tool `fail` raised {kind.__name__}: 7 ({__file__} line {line})"
    assert not feedback.messages and not feedback.timed_out
    shown = step(begun(function, on_error="show"), call("fail"))
    assert texts(shown) == ([f"Error: {kind.__name__}: 7"] if issubclass(kind, Exception) else [])


def test_what_the_model_cannot_help_is_no_refusal():
    @tool
    def alarm():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    @tool
    def exhausted():
        next(iter(()))

    session = begun([alarm, exhausted])
    assert "main thread" in step(session, call("alarm")).fault
    assert "StopIteration" in step(session, call("exhausted")).fault


def test_long_texts_and_too_many_media_give_way_to_a_note():
    @tool
    def look():
        return ["abc", picture().load(), "defgh\ud83d"]

    session = begun(look, result_characters=5, media_per_episode=1)
    first, second = (step(session, call("look")) for _ in range(2))
    assert texts(first) == ["abc<image>de\n[4 more characters are left out.]"]
    assert texts(second) == [
        f"{texts(first)[0].replace('<image>', '')}[Media are left out. An episode may fetch at most 1.]"
    ]
    assert (first.mistakes, second.mistakes) == (0, 1)
    assert texts(step(begun(look), call("look"))) == ["abc<image>defgh?"]


def test_calls_of_all_sessions_overlap_and_results_keep_their_order():
    barrier = threading.Barrier(3)
    passed = threading.Event()

    @tool
    def meet():
        barrier.wait()
        passed.set()
        return "met"

    @tool
    async def last():
        while not passed.is_set():
            await asyncio.sleep(0.01)
        return "last"

    group = sessions([meet, last], seeds=range(3))
    results(session.reset() for session in group)
    answers = results(start(session, call("last"), call("meet")) for session in group)
    assert list(map(texts, answers)) == [["last", "met"]] * 3


@pytest.mark.parametrize("is_async", [False, True])
def test_waiting_behind_others_does_not_count(is_async):
    """Together the calls take longer than the limit. The `async` ones block the loop that they share."""
    running = []
    seen = []

    def work():
        running.append(1)
        time.sleep(0.04)
        seen.append(len(running))
        running.pop()

    async def blocking():
        await asyncio.sleep(0)
        work()

    function = tool(blocking if is_async else work)
    session = begun(function, timeout=0.5, calls_per_turn=20, calls_at_once=20 if is_async else 1)
    assert step(session, *[call(function.__name__)] * 20).fault is None
    assert seen == [1] * 20


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_hangs_times_out_once_and_holds_up_no_later_call(is_async, release):
    runs = []

    def hang():
        runs.append(1)
        release.wait()

    async def block():
        hang()

    @tool
    async def quick():
        return "done"

    function = tool(block if is_async else hang)
    name = function.__name__
    masked = step(begun(function, timeout=0.2), call(name))
    assert (masked.fault, masked.timed_out) == (f"the tool `{name}` timed out after 0.2 s", True)
    shown = step(begun([function, quick], timeout=0.3, on_timeout="show", calls_at_once=1), call(name), call("quick"))
    assert (texts(shown), shown.mistakes) == ([f"Error: `{name}` timed out after 0.3 s.", "done"], 1)
    assert runs == [1, 1]


@pytest.mark.parametrize("is_freed", [True, False])
def test_a_call_that_is_caught_behind_a_blocking_one_does_not_time_out(is_freed, release, monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE_SECONDS", 60 if is_freed else 0.1)
    monkeypatch.setattr(threads, "_shared", {})
    blocked = asyncio.Event()
    is_waiting = threading.Event()

    @tool
    async def wait():
        is_waiting.set()
        await blocked.wait()
        return "done"

    @tool
    async def block():
        blocked.set()
        release.wait()

    blocker = begun(block, timeout=0.6)
    caught = start(begun(wait, timeout=0.4), call("wait"))
    is_waiting.wait()
    assert step(blocker, call("block")).timed_out
    if is_freed:
        release.set()
        assert texts(caught()) == ["done"]
    else:
        assert "another `async` tool blocks the event loop" in caught().fault


def test_tools_that_hang_let_the_process_end():
    done = subprocess.run([sys.executable, "-c", HANGS_AT_EXIT], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["overdue"] * 3, "")


def test_async_tools_share_a_loop_and_work_under_a_running_one_and_after_a_fork():
    @tool
    async def where():
        return id(asyncio.get_running_loop())

    def ask():
        [place] = texts(step(begun(where), call("where")))
        return place

    async def cell():
        return ask()

    assert asyncio.run(cell()) == ask()
    child = multiprocessing.get_context("fork").Process(target=ask, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "wrong", [{"timeout": float("nan")}, {"calls_at_once": 0}, {"calls_per_turn": 1.5}, {"on_error": 1}]
)
def test_limits_are_checked(wrong):
    with pytest.raises(OmniError, match=f"data.tool_limits.{next(iter(wrong))} is"):
        ToolLimits(**wrong)
