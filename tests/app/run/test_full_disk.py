"""A full disk gives a short message and harms nothing, and damaged records do not keep a run from going on."""

import contextlib
import errno
import io
import os
import resource
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.modules.common import files, tensor_files
from omni.modules.errors import CannotWrite
from tests import processes
from tests.app.run.accidents import assert_same_state, fit, state
from tests.helpers import read_jsonl

TWO = "--trainer.max_steps 2 --trainer.num_sanity_val_steps 0 --checkpoint.every_n_steps 1 --checkpoint.keep 1"

pytestmark = pytest.mark.usefixtures("inputs")


class Disk:
    """Fails each opening for writing below a folder, from the chosen one on. Its hook stays in the process."""

    def __init__(self, folder):
        self.folder, self.writes_left, self.refused = Path(folder).absolute(), None, []
        sys.addaudithook(self.watch)

    def watch(self, event, arguments):
        if event != "open" or self.writes_left is None or isinstance(arguments[0], int):
            return
        path, _, flags = arguments
        is_write = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_EXCL  # an empty file takes no space
        if is_write and Path(os.fsdecode(path)).absolute().is_relative_to(self.folder):
            self.writes_left -= 1
            if self.writes_left < 0:
                self.refused.append(path)
                raise OSError(errno.ENOSPC, "No space left on device", path)

    def fails(self, command, writes):
        """Whether the command needs more writes than that. If so, it must say so in a few lines."""
        self.writes_left, self.refused = writes, []
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            status = command()
        self.writes_left = None
        assert status == bool(self.refused)
        assert not status or "No space left on device" in errors.getvalue().splitlines()[-1]
        assert "Traceback" not in errors.getvalue()
        assert not [path for path in self.folder.rglob("*") if "unfinished" in path.name or "partial" in path.name]
        return bool(status)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def in_a_process(function, *arguments):
    assert processes.finish(processes.start(function, *arguments)) == 0


def fail_each_write_of_a_run(undisturbed):
    disk = Disk("run")
    failed = []
    for writes in count():
        shutil.rmtree("run", ignore_errors=True)
        if not disk.fails(lambda: fit(TWO), writes):
            break
        failed.append(str(disk.refused[0]))
        assert fit(TWO) == 0
        assert_same_state(state("run", 2), state(undisturbed, 2))
        assert [record["step"] for record in read_jsonl("run/metrics.jsonl")] == [1, 2, 2], failed[-1]
    for name in ("config.yaml", "origin.jsonl", "metrics.jsonl", "tfevents", "train-000002", "val-", "step-000002"):
        assert any(name in path for path in failed), name


@pytest.mark.slow
def test_whichever_write_fails_the_same_command_ends_on_the_same_weights(undisturbed):
    in_a_process(fail_each_write_of_a_run, undisturbed)


def use_a_run_on_a_full_disk():
    assert run(["export", "run", "out"]) == 0
    Path("run/.lock").touch()
    disk = Disk(".")
    before = contents(".")
    for writes in (1, 2):  # the lock, and then the new configuration
        assert disk.fails(lambda: fit("--trainer.max_steps 7"), writes)
        assert contents(".") == before
    assert disk.fails(lambda: run(["report", "run"]), 0)
    assert contents(".") == before
    for writes in count():
        if not disk.fails(lambda: run(["export", "run", "out", "--overwrite", "--step", "1"]), writes):
            break
        assert contents(".") == before
    assert writes > 3


def test_resuming_reporting_and_exporting_leave_everything_as_it_was(undisturbed):
    shutil.copytree(undisturbed, "run")
    in_a_process(use_a_run_on_a_full_disk)


def write_beyond_a_size_limit():
    """The kernel then takes the first bytes and refuses the rest, as it does on a disk that fills up."""
    path = Path("folder/file")
    files.write_whole(path, "before\n")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    tensors = {"weight": torch.ones(10_000)}
    for write in (
        lambda: files.write_whole(path, bytes(20_000)),
        lambda: files.append(path, bytes(20_000)),
        lambda: tensor_files.write_safetensors(tensors, path),
        lambda: tensor_files.write_torch_file(tensors, path),
    ):
        with pytest.raises(CannotWrite, match=r"Cannot write folder/file \(.*File too large"):
            write()
        assert contents("folder") == {path: b"before\n"}


def test_a_write_that_fails_halfway_leaves_the_file_as_it_was():
    in_a_process(write_beyond_a_size_limit)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: content.rstrip(), id="no last line end"),
        pytest.param(lambda content: content + b'{"step": 6, "a": "\xff"}\n', id="not UTF-8"),
        pytest.param(lambda content: content + b'{"step": "six"}\n{"a": 1}\n[]\n\0\0{"st', id="odd lines"),
    ],
)
def test_damaged_metrics_do_not_keep_a_run_from_resuming(undisturbed, damage):
    shutil.copytree(undisturbed, "run")
    folder = RunFolder(Path("run"))
    folder.metrics_file.write_bytes(damage(folder.metrics_file.read_bytes()))
    assert fit("--trainer.max_steps 7") == 0
    read = folder.read()
    assert read.damaged_lines == 0
    assert list(read.metrics["train/loss"]) == [1, 2, 3, 4, 5, 6, 7]
    assert list(read.metrics["val/reward"]) == [0, 3, 6, 7]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda content: b"", "is empty or cut off"),
        (lambda content: content[: len(content) // 2].rpartition(b"\n")[0], "is empty or cut off"),
        (lambda content: content + b"a: [", "is not valid YAML"),
        (lambda content: content + b"\xff", "is not valid YAML"),
    ],
)
def test_a_damaged_configuration_is_named_by_every_command(undisturbed, capsys, damage, complaint):
    shutil.copytree(undisturbed, "run")
    config = Path("run/config.yaml")
    config.write_bytes(damage(config.read_bytes()))
    assert [fit("--trainer.max_steps 7"), run(["export", "run", "out"]), run(["eval", "run"])] == [1, 1, 1]
    assert capsys.readouterr().err.count(f"run/config.yaml {complaint}") == 3
