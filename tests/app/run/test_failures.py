"""When one of two ranks fails, both end within seconds.

NCCL cannot run here, so its ways of blocking are put in: the healthy rank never learns of the failure from a
collective, and closing the engine and exiting both wait for ever.
"""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import chdir
from pathlib import Path

import pytest

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.modules import GRPO, OmniError
from omni.modules.common import tensor_files
from omni.modules.engines.server.client import ServerLost
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.sharding.strategy import PlainCheckpointIO
from tests import processes
from tests.helpers import ROOT, have_ended, wait_until

FIT = "fit --config tiny.yaml --trainer.devices 2 --trainer.default_root_dir run --data.val_fraction 0"
FIT += " --data.prompts_per_step 2 --model.rollout.group_size 2 --model.rollout.max_new_tokens 2"
SECONDS = 20  # 6 on an idle machine


class Job:
    """Ranks in a folder of their own. They make the file `waiting` at their fault, after which they mostly wait."""

    def __init__(self, folder, function, *arguments, ranks):
        self.folder = folder
        self.waiting_since = self.ended = None
        with chdir(folder):
            self.ranks = processes.start(with_log, function, *arguments, ranks=ranks)

    def pids(self):
        return [int(path.name.removeprefix("pid-")) for path in self.folder.glob("pid-*")]

    def look(self):
        """Note the times of what has happened."""
        now = time.monotonic()
        if not (self.ended or any(rank.is_alive() for rank in self.ranks)) and have_ended(self.pids()):
            self.ended = now
        if not self.waiting_since and (self.ended or (self.folder / "waiting").exists()):
            self.waiting_since = now

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        for pid in () if self.ended else self.pids():
            if not have_ended([pid]):
                os.kill(pid, signal.SIGKILL)

    @property
    def statuses(self):
        return [rank.exitcode for rank in self.ranks]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def assert_ended_soon(self):
        assert self.ended and self.ended - self.waiting_since < SECONDS, self.log


def with_log(function, *arguments):
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    return function(*arguments)


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """The job of each test that is to run, by its `start`. Each begins once the one before only waits."""
    started = {}

    def watch_until(condition):
        def look():
            for job in started.values():
                job.look()
            return condition()

        wait_until(look)

    try:
        for item in request.session.items:
            if item.path == request.path:
                start = item.callspec.params["start"]
                job = started[start] = start(tmp_path_factory.mktemp("job"))
                watch_until(lambda job=job: job.waiting_since)
        deadline = time.monotonic() + 6 * SECONDS
        watch_until(lambda: all(job.ended for job in started.values()) or time.monotonic() > deadline)
    finally:
        for job in started.values():
            job.kill()
    return started


@pytest.fixture
def job(jobs, start):
    return jobs[start]


def starting(function, *arguments, ranks=2):
    return lambda folder: Job(folder, function, *arguments, ranks=ranks)


def block(*_):
    threading.Event().wait()


def raise_(error):
    raise error


FAULTS = {
    "exception": lambda module: raise_(RuntimeError("out of luck")),
    "mistake": lambda module: raise_(OmniError("out of luck")),
    "mistake in shared work": lambda module: module.ranks.gather(lambda: raise_(OmniError("out of luck"))),
    "kill": lambda module: os.kill(os.getpid(), signal.SIGKILL),
}


def fit_with_fault(fault, failing_rank, teardown_blocks):
    def update(module, *args, **kwargs):
        Path(f"pid-{os.getpid()}").touch()
        module.trainer.strategy.barrier()
        if module.global_rank != failing_rank:
            block()
        Path("waiting").touch()
        FAULTS[fault](module)

    GRPO.update = update
    if teardown_blocks:
        TorchEngine.close = block
    atexit.register(block)
    try:
        return run(FIT.split())
    except Exception:  # before the ranks have met, and so not the planted one
        traceback.print_exc()
        Path("waiting").touch()
    finally:
        block()  # multiprocessing runs no exit handlers


def case(fault, failing_rank, teardown_blocks, statuses, told, marks=pytest.mark.slow):
    start = starting(fit_with_fault, fault, failing_rank, teardown_blocks)
    return pytest.param(start, fault, statuses, told, id=fault, marks=marks)


@pytest.mark.parametrize(
    ("start", "fault", "statuses", "told"),
    [
        case("exception", 1, True, [1, 1], ["in update", "error: rank 1 failed: RuntimeError: out of luck"], marks=()),
        case("mistake", 0, False, [1, 1], ["error: out of luck"]),
        case("mistake in shared work", 1, False, [1, 1], ["error: out of luck", "error: rank 1 failed: out of luck"]),
        case("kill", 0, False, [-signal.SIGKILL, 1], ["rank 1 stops, because it has lost its connection to rank 0"]),
    ],
)
def test_ranks_that_a_cluster_started(job, fault, statuses, told):
    job.assert_ended_soon()
    assert job.statuses == statuses, job.log
    assert all(text in job.log for text in told), job.log
    assert job.log.count("Traceback") == (fault == "exception"), job.log
    assert (job.folder / "run").exists() == (fault == "kill")  # no step was finished


def as_first_rank(failing_rank):
    """Lightning starts the second rank by running the first one's script again."""
    script = f"from {__name__} import fit_with_fault\nfit_with_fault('exception', {failing_rank}, True)"
    Path("fit.py").write_text(script)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    sys.argv = ["fit.py"]
    sys.modules["__main__"].__spec__ = None
    exec(script, {})


@pytest.mark.parametrize("start", [starting(as_first_rank, rank, ranks=1) for rank in (0, 1)], ids=["first", "second"])
@pytest.mark.slow
def test_ranks_that_lightning_started(job):
    job.assert_ended_soon()
    assert (len(job.pids()), job.statuses) == (2, [1]), job.log
    assert job.log.count("Traceback") == 1 and "RuntimeError: out of luck" in job.log


def pause(seconds):
    Path("waiting").touch()
    time.sleep(seconds)


def fit_until_signalled():
    """The second rank alone gets the signal, and outlives the first by more than a failure would allow."""
    update = GRPO.update

    def update_and_signal(module, *args, **kwargs):
        if module.global_rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return update(module, *args, **kwargs)

    os.environ["OMNI_STATUS_MARKER"] = "status"
    GRPO.update = update_and_signal
    if os.environ["LOCAL_RANK"] == "1":
        TorchEngine.close = lambda engine: pause(8)
    return run(FIT.split())


@pytest.mark.parametrize("start", [starting(fit_until_signalled)], ids=["signal"])
def test_a_shared_stop_saves_and_keeps_its_statuses(job):
    assert job.statuses == [75, 0], job.log
    assert RunFolder(job.folder / "run").latest_whole_step() == 1
    assert (job.folder / "status.75").exists()


def fit_until_the_servers_are_lost():
    """The save that follows takes longer than a failure would allow."""
    update = GRPO.update
    save = PlainCheckpointIO.save_checkpoint

    def update_and_lose_servers(module, *args, **kwargs):
        TorchEngine.generate = lambda *_: raise_(ServerLost("the server is gone"))
        return update(module, *args, **kwargs)

    def save_slowly(*args, **kwargs):
        pause(7)
        save(*args, **kwargs)

    GRPO.update = update_and_lose_servers
    PlainCheckpointIO.save_checkpoint = save_slowly
    return run(FIT.split())


@pytest.mark.parametrize("start", [starting(fit_until_the_servers_are_lost)], ids=["slow save"])
@pytest.mark.slow
def test_ranks_that_lose_their_servers_are_left_to_save(job):
    assert job.ended and job.statuses == [1, 1], job.log
    assert RunFolder(job.folder / "run").latest_whole_step() == 1


def fit_until_the_disk_is_full():
    """One rank fails at once, while the other writes for longer than a failure would allow."""
    save = tensor_files.save_file

    def save_or_fail(*args):
        if os.environ["LOCAL_RANK"] == "1":
            raise OSError("No space left on device")
        save(*args)
        pause(10)

    tensor_files.save_file = save_or_fail
    return run(f"{FIT} --trainer.strategy fsdp --trainer.max_steps 1".split())


@pytest.mark.parametrize("start", [starting(fit_until_the_disk_is_full)], ids=["full disk"])
@pytest.mark.slow
def test_a_save_that_fails_on_one_rank_is_cleaned_up(job):
    assert job.ended and job.statuses == [1, 1], job.log
    assert "Earlier checkpoints are intact" in job.log
    assert not list((job.folder / "run/checkpoints").iterdir())
