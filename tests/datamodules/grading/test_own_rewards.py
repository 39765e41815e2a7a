"""Users' functions and classes, and the worker processes that run them."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from omni.datamodules import RewardSettings
from omni.datamodules.grading import pool
from omni.datamodules.grading.environment import WeightedRewards
from omni.modules import OmniError, Score
from omni.modules.types.prompts import Prompt
from tests.helpers import have_ended, question, wait_until

MINE = """
import math, os, signal, subprocess, sys, time
from pathlib import Path

def evaluate(response, answer, row, messages):
    return eval(response)

async def awaited(response, answer):
    return len(response)

class Counter:
    def __init__(self, start, pause=0):
        self.count = start + 0
        time.sleep(pause)

    def __call__(self, response, answer, *, row):
        self.count += row["step"]
        return self.count

class NotCallable:
    pass

def lonely(text):
    return 1

def meet(own, other):
    Path(own).touch()
    while not Path(other).exists():
        time.sleep(0.01)
    return 1

def interrupt(trainer):
    Path("pid").write_text(str(os.getpid()))
    time.sleep(0.2)
    os.kill(trainer, signal.SIGUSR2)
    time.sleep(600)
    return 1

def stick():
    child = subprocess.Popen(["sleep", "600"])
    Path("draft").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
    os.rename("draft", "stuck")
    return 9**9**9**9
"""

# Without a main guard, and with the reward in the script itself, as in a notebook.
SCRIPT = """
import os, signal, sys
from omni.datamodules import RewardSettings
from omni.datamodules.grading import pool
from omni.datamodules.grading.environment import WeightedRewards

print("started")
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
for number in STOPS:
    signal.signal(number, lambda *_: None)

def inline(response, answer):
    for number in STOPS:
        os.killpg(int(response), number)
    return 0.5 + ("torch" in sys.modules)

print(WeightedRewards([RewardSettings("__main__.inline")]).grade(str(os.getpgrp()), "").reward, flush=True)
if os.fork() == 0:  # as an engine's process might, this keeps every pipe open
    signal.pause()
WeightedRewards([RewardSettings("mine.py:evaluate")]).grade("stick()", "")
"""


@pytest.fixture(autouse=True)
def _mine(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(MINE)


def score(responses, name="mine.py:evaluate", **settings):
    environment = WeightedRewards([RewardSettings(name, **settings)])
    return environment.score(Prompt("row", "test", question(1), "7", environment, {"step": 0.25}), responses)


def test_a_hanging_answer_is_killed_and_counted_from_a_thread():
    """One answer must not hang the run."""
    maths = WeightedRewards([RewardSettings("math_verify", timeout=3)])
    responses = ["\\boxed{1/2}", "\\boxed{9^{9^{9^9}}}", "\\boxed{1/2}"]
    with ThreadPoolExecutor(1) as thread:
        before, hanging, after = thread.map(maths.grade, responses, ["0.5"] * 3)
    assert before == after == Score(1, True, {"math_verify": 1})
    assert after.extracted == "1/2"
    assert hanging == Score(0, False, error="reward `math_verify` timed out after 3 s")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failure_is_not_a_silent_zero(workers):
    """A broken grader would otherwise score everything 0."""
    failures = {
        "row['level']": r"raised KeyError: 'level' \(.*mine.py line 6\)",
        "sys.exit()": "raised SystemExit",
        "math.nan": "returned nan",
        "{'reward': -math.inf}": "returned -inf",
        "None": "returned None, not a number",
        "{'points': 1}": "not a number or a dict with `reward`",
        "{'error': 'no judge'}": "reported: no judge",
        "{'reward': 0, 'correct': 'no'}": "returned 'no' as `correct`. Give True or False",
        "{'reward': 0, 'correct': math.nan}": "returned nan as `correct`",
        "{'reward': 1, 'corect': True}": "the key `corect`. Write `correct`",
    }
    *failed, fine = score([*failures, "1"], workers=workers)
    for result, complaint in zip(failed, failures.values(), strict=True):
        assert re.match(f"reward `evaluate` .*{complaint}", result.error)
    assert fine == Score(1, True, {"evaluate": 1})


@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_sees_the_row_and_the_messages(workers):
    seen = "messages == [{'role': 'user', 'content': 'Picture 0:<image>What is shown?'}]"
    detailed = "{'reward': row.pop('step'), 'correct': answer == '7', 'parts': {'style': 2}}"
    assert score([seen, detailed, "row['step']"], workers=workers) == [
        Score(1, True, {"evaluate": 1}),
        Score(0.25, True, {"evaluate": 0.25, "evaluate/style": 2}),
        Score(0.25, False, {"evaluate": 0.25}),
    ]


def test_a_reward_tells_the_answer_that_it_read():
    results = ["{'reward': 1, 'extracted': 7}", "{'reward': 0, 'extracted': None}", "{'reward': 0}"]
    results.append("sys.modules['omni.datamodules.rewards'].final_answer('Answer: 8', answer)")
    assert [result.extracted for result in score(results)] == ["7", "", None, "8"]


def test_a_value_that_is_not_used_is_named_and_fails_nothing(caplog):
    results = score(["{'reward': 0.5, 'error': 0.02}", "{'reward': 0.5, 'correct': 1, 'why': 'close'}"], workers=0)
    assert results == [Score(0.5, None, {"evaluate": 0.5}), Score(0.5, True, {"evaluate": 0.5})]
    assert "under `error`" in caplog.text
    assert "under `why`" in caplog.text


def test_a_worker_that_leaks_memory_is_renewed(monkeypatch):
    monkeypatch.setattr(pool, "_LEAKED_BYTES", 0)
    leak = "setattr(os, 'kept', b'1' * 100_000_000) or os.getpid()"
    first, same, leaked, fresh = score(["os.getpid()", "+os.getpid()", leak, "0 + os.getpid()"], workers=1)
    assert first.reward == same.reward == leaked.reward != fresh.reward
    wait_until(lambda: have_ended([int(first.reward)]))


def test_a_score_a_coroutine_and_a_module_on_the_path(tmp_path):
    assert score(["sys.modules['omni.modules'].Score(2.0)"], workers=0) == [Score(2, None, {"evaluate": 2})]
    sys.path.insert(0, str(tmp_path))
    Path("mine.py").rename("rewards_of_mine.py")
    assert score(["abc"], "rewards_of_mine.awaited")[0].parts == {"awaited": 3}


def test_a_class_is_built_once_and_outside_the_time_limit():
    settings = {"options": {"start": 1, "pause": 2.5}, "timeout": 2, "workers": 1}
    assert [result.reward for result in score(["a", "b", "a"], "mine.py:Counter", **settings)] == [1.25, 1.5, 1.25]
    assert score(["a"], "mine.py:Counter", **settings)[0].reward == 1.75


def test_an_edited_file_takes_effect():
    assert score(["abc"], "mine.py:awaited")[0].reward == 3
    Path("mine.py").write_text(MINE.replace("len(response)", "-len(response)"))
    assert score(["abc"], "mine.py:awaited")[0].reward == -3


def test_workers_grade_at_once_and_without_torch():
    responses = ["meet('a', 'b')", "meet('b', 'a')", "not {'torch', 'lightning'} & set(sys.modules)"]
    assert [result.reward for result in score(responses, workers=2)] == [1, 1, 1]


def test_a_worker_returns_the_public_score_without_loading_torch():
    code = "import sys\nfrom omni.modules import Score\n\ndef light(response, answer):\n"
    Path("typed.py").write_text(code + "    return Score(0.5, 'torch' not in sys.modules, {'style': 2})\n")
    assert score(["a"], "typed.py:light") == [Score(0.5, True, {"light": 0.5, "light/style": 2})]


def test_a_worker_that_crashes_or_hangs_is_replaced_and_leaves_nothing_behind():
    crashed, stuck, fine = score(["os._exit(3)", "stick()", "1"], workers=1, timeout=2)
    assert "ended its process with status 3" in crashed.error
    assert "timed out after 2 s" in stuck.error
    assert fine.correct
    wait_until(lambda: have_ended(Path("stuck").read_text().split()))
    idle = int(score(["os.getpid()"])[0].reward)
    os.kill(idle, signal.SIGKILL)
    wait_until(lambda: have_ended([idle]))
    assert score(["1"])[0].correct


def test_stop_signals_spare_a_worker_from_its_first_moment(monkeypatch):
    """SLURM signals every process of a job, whatever its group."""
    stops = [int(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]

    class Signalled(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            for number in stops:
                self.send_signal(number)

    monkeypatch.setattr(subprocess, "Popen", Signalled)
    to_both = f"len([os.kill(process, number) for process in (os.getppid(), os.getpid()) for number in {stops}])"
    own_child = "(child := subprocess.Popen(['sleep', '600'])).terminate() or child.wait()"
    assert [result.reward for result in score([to_both, own_child], workers=1)] == [6, -signal.SIGTERM]


def test_a_second_ctrl_c_does_not_wait_for_the_limit():
    previous = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            score([f"interrupt({os.getpid()})"], timeout=600)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    wait_until(lambda: have_ended([Path("pid").read_text()]))  # long before the limit or its sleep would end it


def test_workers_serve_a_bare_script_and_die_with_it():
    Path("script.py").write_text(SCRIPT)
    with Path("out").open("w") as out:
        trainer = subprocess.Popen([sys.executable, "script.py"], stdout=out, start_new_session=True)
    try:
        wait_until(lambda: Path("stuck").exists() or trainer.poll() is not None)
        assert Path("out").read_text().split() == ["started", "0.5"]
        trainer.kill()
        wait_until(lambda: have_ended(Path("stuck").read_text().split()))
    finally:
        os.killpg(trainer.pid, signal.SIGKILL)
        trainer.wait()


@pytest.mark.parametrize(
    ("name", "settings", "complaint"),
    [
        ("mine.py", {}, "Write `mine.py:FUNCTION`"),
        ("yours.py:f", {}, "there is no file /.*yours.py"),
        ("mine.py:absent", {}, "has no attribute 'absent'"),
        ("broken.py:f", {}, r"ZeroDivisionError.*broken.py line 2"),
        ("no_such_module.f", {}, "No module named 'no_such_module'"),
        ("mine.py:math", {}, "nor a function or class"),
        ("mine.py:lonely", {}, "must take `response` and `answer`"),
        ("mine.py:NotCallable", {}, "the `__call__` method"),
        ("mine.py:Counter", {}, "missing a required argument: 'start'.*start, pause"),
        ("mine.py:evaluate", {"options": {"row": 1}}, "cannot be options"),
        ("mine.py:Counter", {"options": {"start": "one"}}, "cannot start in a worker.*TypeError.*mine.py line 13"),
        ("mine.py:Counter", {"options": {"start": "one"}, "workers": 0}, "cannot start.*TypeError"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(name, settings, complaint):
    Path("broken.py").write_text("\n1 / 0\n")
    with pytest.raises(OmniError, match=complaint):
        score(["1"], name, **settings)
