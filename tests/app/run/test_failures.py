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
from pathlib import Path

import psutil
import pytest

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.modules import GRPO, OmniError
from omni.modules.common import tensor_files
from omni.modules.engines.server.client import ServerLost
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.sharding.strategy import PlainCheckpointIO
from tests import processes
from tests.helpers import ROOT

FIT = "fit --config tiny.yaml --trainer.devices 2 --trainer.default_root_dir run --data.val_fraction 0"
FIT += " --data.prompts_per_step 2 --model.rollout.group_size 2 --model.rollout.max_new_tokens 2"
SECONDS = 20  # 6 on an idle machine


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
        Path(f"pid-{module.global_rank}").write_text(str(os.getpid()))
        module.trainer.strategy.barrier()
        if module.global_rank != failing_rank:
            block()
        Path("failed").touch()
        FAULTS[fault](module)

    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    GRPO.update = update
    if teardown_blocks:
        TorchEngine.close = block
    atexit.register(block)
    try:
        return run(FIT.split())
    except Exception:  # before the ranks have met, and so not the planted one
        traceback.print_exc()
        Path("failed").touch()
    finally:
        block()  # multiprocessing runs no exit handlers


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("fault", "failing_rank", "teardown_blocks", "statuses", "told"),
    [
        ("exception", 1, True, [1, 1], ["in update", "error: rank 1 failed: RuntimeError: out of luck"]),
        pytest.param("mistake", 0, False, [1, 1], ["error: out of luck"], marks=pytest.mark.slow),
        pytest.param(
            "mistake in shared work",
            1,
            False,
            [1, 1],
            ["error: out of luck", "error: rank 1 failed: out of luck"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "kill",
            0,
            False,
            [-signal.SIGKILL, 1],
            ["rank 1 stops, because it has lost its connection to rank 0"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ranks_that_a_cluster_started(fault, failing_rank, teardown_blocks, statuses, told):
    ranks = processes.start(fit_with_fault, fault, failing_rank, teardown_blocks, ranks=2)
    try:
        wait_until(lambda: Path("failed").exists() or not ranks[0].is_alive(), 300)
        wait_until(lambda: not any(rank.is_alive() for rank in ranks), SECONDS)
    finally:
        for rank in ranks:
            rank.kill()
    log = Path("log").read_text()
    assert [rank.exitcode for rank in ranks] == statuses, log
    assert all(text in log for text in told), log
    assert log.count("Traceback") == (fault == "exception"), log
    assert Path("run").exists() == (fault == "kill")  # no step was finished


def as_first_rank(script):
    """Lightning starts the second rank by running the first one's script again."""
    sys.argv = [script]
    sys.modules["__main__"].__spec__ = None
    exec(Path(script).read_text(), {})


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("failing_rank", [0, 1])
@pytest.mark.slow
def test_ranks_that_lightning_started(monkeypatch, failing_rank):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path("fit.py").write_text(
        f"from {__name__} import fit_with_fault\nfit_with_fault('exception', {failing_rank}, True)"
    )
    (first,) = processes.start(as_first_rank, "fit.py")
    started = []
    try:
        wait_until(lambda: Path("failed").exists() or not first.is_alive(), 300)
        started = [int(path.read_text()) for path in Path().glob("pid-*")]
        wait_until(lambda: not first.is_alive() and all(map(has_ended, started)), SECONDS)
    finally:
        first.kill()
        for pid in started:
            if not has_ended(pid):
                os.kill(pid, signal.SIGKILL)
    log = Path("log").read_text()
    assert (len(started), first.exitcode) == (2, 1), log
    assert log.count("Traceback") == 1 and "RuntimeError: out of luck" in log


def fit_until_signalled():
    """The second rank alone gets the signal, and outlives the first by more than a failure would allow."""
    update = GRPO.update

    def update_and_signal(module, *args, **kwargs):
        if module.global_rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return update(module, *args, **kwargs)

    GRPO.update = update_and_signal
    if os.environ["LOCAL_RANK"] == "1":
        TorchEngine.close = lambda engine: time.sleep(8)
    return run(FIT.split())


def test_a_shared_stop_saves_and_keeps_its_statuses(monkeypatch):
    monkeypatch.setenv("OMNI_STATUS_MARKER", "status")
    ranks = processes.start(fit_until_signalled, ranks=2)
    ranks[1].join(300)
    assert processes.finish(ranks) == 75
    assert ranks[1].exitcode == 0
    assert RunFolder(Path("run")).latest_whole_step() == 1
    assert Path("status.75").exists()


def fit_until_the_servers_are_lost():
    """The save that follows takes longer than a failure would allow."""
    update = GRPO.update
    save = PlainCheckpointIO.save_checkpoint

    def update_and_lose_servers(module, *args, **kwargs):
        TorchEngine.generate = lambda *_: raise_(ServerLost("the server is gone"))
        return update(module, *args, **kwargs)

    def save_slowly(*args, **kwargs):
        time.sleep(7)
        save(*args, **kwargs)

    GRPO.update = update_and_lose_servers
    PlainCheckpointIO.save_checkpoint = save_slowly
    return run(FIT.split())


@pytest.mark.slow
def test_ranks_that_lose_their_servers_are_left_to_save():
    assert processes.finish(processes.start(fit_until_the_servers_are_lost, ranks=2)) == 1
    assert RunFolder(Path("run")).latest_whole_step() == 1


def fit_until_the_disk_is_full():
    """One rank fails at once, while the other writes for longer than a failure would allow."""
    save = tensor_files.save_file

    def save_or_fail(*args):
        if os.environ["LOCAL_RANK"] == "1":
            raise OSError("No space left on device")
        save(*args)
        time.sleep(10)

    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    tensor_files.save_file = save_or_fail
    return run(f"{FIT} --trainer.strategy fsdp --trainer.max_steps 1".split())


@pytest.mark.slow
def test_a_save_that_fails_on_one_rank_is_cleaned_up():
    assert processes.finish(processes.start(fit_until_the_disk_is_full, ranks=2)) == 1
    assert "Earlier checkpoints are intact" in Path("log").read_text()
    assert not list(Path("run/checkpoints").iterdir())
