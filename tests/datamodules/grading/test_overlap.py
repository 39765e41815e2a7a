"""What is graded at the same time, and what never is. Barriers show it, so no test depends on the machine's speed."""

import asyncio
import os
import sys
import threading
from pathlib import Path

import pytest

from omni.datamodules import RewardSettings
from omni.datamodules.grading.environment import WeightedRewards
from omni.modules import Score
from omni.modules.rollout.grading import score_groups
from omni.modules.types.prompts import Prompt
from tests.datamodules.samples import serving
from tests.helpers import have_ended, wait_until

MINE = """
import asyncio, os, signal, sys, threading, time
from pathlib import Path

class Together:
    '''Answers only once `count` calls are in flight. Its barrier would refuse a second loop.'''

    def __init__(self, count):
        self.barrier = asyncio.Barrier(count)

    async def __call__(self, response, answer):
        async with asyncio.timeout(30):
            await self.barrier.wait()
        return float(response)

class Busiest:
    def __init__(self):
        self.running = 0

    async def __call__(self, response, answer):
        self.running += 1
        await asyncio.sleep(0.01)
        self.running -= 1
        return self.running + 1

async def leave():
    sys.exit()

async def start_a_program():
    program = await asyncio.create_subprocess_exec("sleep", "600")
    Path("program").write_text(str(program.pid))
    await program.wait()

async def await_a_cancelled_task():
    task = asyncio.create_task(asyncio.sleep(600))
    task.cancel()
    await task

async def block_then_wait(seconds):
    time.sleep(seconds)
    await asyncio.sleep(0.01)
    await asyncio.sleep(0.01)
    return 1

async def evaluate(response, answer):
    with open("calls", "a") as calls:
        print(response, file=calls)
    result = eval(response)
    return await result if hasattr(result, "__await__") else result

def meet(response, answer):
    Path(response).touch()
    while not Path(answer).exists():
        time.sleep(0.01)
    return 1

def thread(response, answer):
    return {"reward": threading.current_thread() is threading.main_thread()}
"""


@pytest.fixture(autouse=True)
def _mine(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)


def own(name, **settings):
    return WeightedRewards([RewardSettings(f"mine.py:{name}", **settings)])


def prompt(environment, answer="7"):
    return Prompt("row", "test", (), answer, environment)


def step(environment, *groups):
    return score_groups([prompt(environment)] * len(groups), groups)


def rewards(groups):
    assert [score.error for group in groups for score in group if score.error] == []
    return [[score.reward for score in group] for group in groups]


@pytest.mark.parametrize("workers", [None, 0, 8])
def test_async_calls_overlap_within_and_across_groups_on_one_lasting_loop(workers):
    environment = own("Together", options={"count": 8}, workers=workers)

    async def notebook_cell():
        return step(environment, list("12345678"))

    assert rewards(asyncio.run(notebook_cell())) == [[1, 2, 3, 4, 5, 6, 7, 8]]
    assert rewards(step(environment, list("8767"), list("54"), list("321"))) == [[8, 7, 6, 7], [5, 4], [3, 2, 1]]


def test_data_sets_with_one_reward_share_its_limit():
    prompts = [prompt(own("Busiest", workers=2)) for _ in range(3)]
    assert max(map(max, rewards(score_groups(prompts, [list("abcd")] * 3)))) <= 2


def test_a_slow_async_call_is_cancelled_alone_and_its_worker_replaced():
    responses = ["os.getpid()", "asyncio.sleep(600)", "asyncio.wait_for(asyncio.sleep(600), 0)"]
    environment = own("evaluate", timeout=1)
    ((before, slow, own_limit),) = step(environment, responses)
    assert slow.error == "reward `evaluate` timed out after 1 s"
    assert "raised TimeoutError" in own_limit.error
    assert environment.grade("os.getpid()", "").reward not in (0, before.reward)
    assert sorted(Path("calls").read_text().splitlines()) == sorted([*responses, "os.getpid()"])


def test_what_a_cancelled_async_call_has_started_ends_with_its_worker():
    environment = own("evaluate", timeout=1)
    stuck = [f"asyncio.to_thread(time.sleep, {600 + index})" for index in range(31)]  # they fill the loop's threads
    (scores,) = step(environment, ["start_a_program()", *stuck])
    assert all("timed out" in score.error for score in scores)
    wait_until(lambda: have_ended([Path("program").read_text()]))
    assert environment.grade("asyncio.to_thread(int, 1)", "").correct


def test_an_async_call_is_not_charged_for_the_time_that_others_block():
    responses = [f"block_then_wait({0.25 + index / 1000})" for index in range(8)]
    assert rewards(step(own("evaluate", timeout=1), responses)) == [[1] * 8]


def test_an_async_reward_that_blocks_the_trainer_holds_up_no_other_reward():
    """It blocks until the other's worker has been called, which takes a loop that is still running."""
    blocking = own("evaluate", workers=0)
    prompts = [prompt(blocking), prompt(own("meet", workers=1), answer="waiting")]
    assert rewards(score_groups(prompts, [["meet('waiting', 'called')"], ["called"]])) == [[1], [1]]


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_an_async_reward_may_set_signal_handlers_as_math_verify_does(workers):
    response = "signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM)) is not None"
    assert own("evaluate", workers=workers).grade(response, "").correct


@pytest.mark.parametrize(
    ("culprit", "complaint"), [("time.sleep(600)", "timed out after 1 s"), ("os._exit(3)", "with status 3")]
)
def test_an_async_call_that_takes_its_worker_down_is_the_only_one_to_fail(culprit, complaint):
    ((first, failed), (last,)) = step(own("evaluate", timeout=1), ["asyncio.sleep(0.2, 1)", culprit], ["2"])
    assert complaint in failed.error
    assert rewards([[first, last]]) == [[1, 2]]


@pytest.mark.parametrize("workers", [None, 0])
def test_the_loop_outlives_a_failing_call(workers):
    environment = own("evaluate", workers=workers)
    assert "raised ZeroDivisionError" in environment.grade("1 / 0", "").error
    assert "raised SystemExit" in environment.grade("asyncio.create_task(leave())", "").error
    assert "raised CancelledError" in environment.grade("await_a_cancelled_task()", "").error
    assert environment.grade("1", "").correct


def test_a_forked_process_gets_a_loop_and_workers_of_its_own():
    environments = [own("evaluate", workers=workers) for workers in (0, None)]
    before = [environment.grade("os.getpid()", "").reward for environment in environments]
    if not (child := os.fork()):
        try:
            after = [environment.grade("os.getpid()", "").reward for environment in environments]
            os._exit(int(not all(after) or bool(set(before) & set(after))))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_workers_take_the_groups_of_different_data_sets_at_once():
    prompts = [prompt(own("meet", workers=2), answer) for answer in "ba"]
    assert rewards(score_groups(prompts, [["a"], ["b"]])) == [[1], [1]]


def gym(address, **settings):
    return WeightedRewards([RewardSettings("gym", options={"url": address, "retries": 0}, **settings)])


def test_gym_gets_several_groups_at_once():
    together = threading.Barrier(3, timeout=30)

    def respond(request):
        request.rfile.read(int(request.headers["Content-Length"]))
        together.wait()
        request.reply(b'{"reward": 1}')

    with serving(respond) as address:
        assert rewards(step(gym(address), ["a"], ["b"], ["c"])) == [[1]] * 3


def test_stalls_count_in_the_order_of_the_prompts_and_end_a_long_wait():
    environment = own("evaluate", timeout=0.5)
    slow = ["asyncio.sleep(600)"]
    scattered = step(environment, *[slow, ["1"]] * 6)  # the slow ones end in a row
    assert rewards(scattered[1::2]) == [[1]] * 6
    Path("calls").unlink()
    errors = [score.error for (score,) in step(environment, *[slow] * 200)]
    assert errors[:5] == ["reward `evaluate` timed out after 0.5 s"] * 5
    assert set(errors[5:]) == {"reward `evaluate` was skipped after 5 stalled prompts: timed out after 0.5 s"}
    assert len(Path("calls").read_text().splitlines()) < 200


def test_plain_functions_and_users_environments_stay_in_the_calling_thread():
    seen = []

    class Mine:
        def score(self, prompt, responses):
            seen.append((threading.current_thread(), responses))
            return [Score(len(response)) for response in responses]

    environments = [Mine(), own("thread", workers=0), own("Together", options={"count": 2})] * 2
    responses = [["a"], ["a", "b"], ["3"], ["bb"], ["c"], ["4"]]
    assert rewards(score_groups(list(map(prompt, environments)), responses)) == [[1], [1, 1], [3], [2], [1], [4]]
    assert seen == [(threading.main_thread(), ["a"]), (threading.main_thread(), ["bb"])]
