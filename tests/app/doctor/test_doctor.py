"""`omni doctor` passes here, and names the remedy for each fault that is planted."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from omni.app.doctor import command, engine, isolation, kernels, resources, tools
from omni.app.doctor.checks import CHECKS, Check, Status, Verdict
from omni.modules.engines.vllm_engine import VLLMEngine
from omni.modules.training.startup import backward as backward_checks
from tests import processes

TINY = ("--config", "tiny.yaml")


@pytest.fixture(autouse=True)
def _quick_workers(monkeypatch):
    monkeypatch.setattr(isolation, "_CONTEXT", processes.FORKED)
    resources._parse.cache_clear()


@pytest.fixture
def program(monkeypatch, tmp_path):
    """Puts a shell script first on PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def install(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def doctor(capsys, *arguments):
    """The exit status, and each check's status and text."""
    status = command.main(arguments)
    lines = re.findall(r"^(?:.*task \d+: )?(\S.*?)  +(\S.*?)  +(.*)", capsys.readouterr().out, re.MULTILINE)
    return status, {name: Verdict(Status(word), text) for word, name, text in lines}


def assert_verdict(verdict, status, *texts):
    assert verdict.status == status and all(text in verdict.text for text in texts), verdict


@pytest.mark.vllm
@pytest.mark.slow
def test_this_machine_can_train_and_is_told_what_was_not_checked(capsys):
    status, verdicts = doctor(capsys, *TINY)
    assert status == 0, verdicts
    assert list(verdicts) == [check.name for check in CHECKS]
    for name in ("collective", "recipe", "host memory", "forward", "backward", "vLLM"):
        assert_verdict(verdicts[name], Status.OK)
    assert "Sleep and wake were not checked" in verdicts["vLLM"].text
    assert "NCCL was not checked" in verdicts["collective"].text
    assert verdicts["fused kernels"].status == Status.NOT_CHECKED
    assert not list(Path().iterdir())


def test_the_command_needs_no_working_torch(monkeypatch):
    Path("torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    arguments = [sys.executable, "-m", "omni.app.main", "doctor", "--only", "driver"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert re.match(r"FAILED +driver +It raised OSError: libcudnn.* run `make setup`", result.stdout)


def crash(fit_options):
    print("an illegal instruction", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hang(fit_options):
    Path("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)


def succeed(fit_options):
    return Verdict(Status.OK, os.environ["HF_HUB_OFFLINE"])


def test_a_check_that_crashes_or_hangs_leaves_the_others():
    limits = [("crash", 300), ("succeed", 300), ("hang", 3), ("succeed", 300)]
    checks = [Check(name, f"{__name__}:{name}", "Do this.", seconds) for name, seconds in limits]
    assert list(isolation.examine(checks, ())) == [
        Verdict(Status.FAILED, "Its process was killed by SIGKILL after printing `an illegal instruction`. Do this."),
        Verdict(Status.OK, "1"),
        Verdict(Status.FAILED, "It did not finish within 3 seconds. Do this."),
        Verdict(Status.OK, "1"),
    ]
    child = int(Path("child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("script", "visible", "status", "remedy"),
    [
        ("echo 550.54.15", "0", Status.FAILED, "550.54.15, and torch's CUDA 13 needs 580 or later. Upgrade the driver"),
        ("echo Driver/library version mismatch; exit 18", "0", Status.FAILED, "mismatch). Restart the machine"),
        ("echo 580.65.06", "0", Status.FAILED, "nvidia-fabricmanager"),
        ("echo 580.65.06", "", Status.WARNING, "CUDA_VISIBLE_DEVICES hides the GPUs"),
        ("echo No devices were found; exit 6", "0", Status.NOT_CHECKED, "no NVIDIA GPU"),
    ],
)
def test_a_driver_that_torch_cannot_use(program, monkeypatch, script, visible, status, remedy):
    program("nvidia-smi", script)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert_verdict(tools.driver(()), status, remedy)


@pytest.mark.parametrize(
    ("script", "remedy"),
    [
        (None, "my-cc is not installed. Install gcc"),
        ("echo cannot find crti.o >&2; exit 1", "cannot build a library (cannot find crti.o). Install gcc"),
        ("! grep Python.h probe.c >&2", f"Install python3.{sys.version_info.minor}-dev"),
    ],
)
def test_a_c_compiler_that_triton_cannot_use(program, monkeypatch, script, remedy):
    monkeypatch.setenv("CC", "my-cc")
    if script:
        program("my-cc", script)
    assert_verdict(tools.c_compiler(()), Status.WARNING, remedy)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert_verdict(tools.c_compiler(()), Status.FAILED, remedy)


def test_build_tools_that_are_missing_or_of_another_cuda(program, monkeypatch, as_if_on_a_gpu):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(Path.cwd()))
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    assert_verdict(tools.ninja(()), Status.OK)  # beside Python, where a run finds it too
    monkeypatch.setattr(tools.sysconfig, "get_path", lambda name: str(Path.cwd()))
    assert_verdict(tools.ninja(()), Status.WARNING, "pip install ninja")
    assert_verdict(tools.nvcc(()), Status.WARNING, "no working nvcc", "`make kernels`")
    program("nvcc", "echo Cuda compilation tools, release 12.8, V12.8.93")
    assert_verdict(tools.nvcc(()), Status.WARNING, "is of CUDA 12.8", "Install the CUDA 13 toolkit")
    program("nvcc", "echo Cuda compilation tools, release 13.1, V13.1.80")
    assert_verdict(tools.nvcc(()), Status.OK)
    assert_verdict(kernels.recurrent_kernels(()), Status.WARNING, "mamba-ssm", "fla-core", "Run `make kernels`")


@pytest.mark.slow
def test_ranks_on_an_interface_that_does_not_exist(capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    status, verdicts = doctor(capsys, "--only", "collective")
    assert status == 1
    assert_verdict(verdicts["collective"], Status.FAILED, "nowhere0", "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME")


@pytest.mark.slow
def test_a_task_whose_peer_never_comes(capsys, monkeypatch):
    """The second task of a node runs this check alone."""
    task = {"STEP_NUM_TASKS": "2", "STEP_NUM_NODES": "1", "PROCID": "1", "LOCALID": "1"}
    for name, value in task.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MASTER_PORT", str(silent.getsockname()[1]))
        status, verdicts = doctor(capsys, "--timeout", "6")
    assert (status, list(verdicts)) == (1, ["collective"])
    assert_verdict(verdicts["collective"], Status.FAILED, "did not finish within 6 seconds", "NCCL_DEBUG=INFO")


def test_a_wrong_forward_kernel(monkeypatch):
    attention = torch.nn.functional.scaled_dot_product_attention

    def wrong_when_fused(*arguments, **options):
        return attention(*arguments, **options) * (2 if torch.backends.cuda.flash_sdp_enabled() else 1)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", wrong_when_fused)
    assert_verdict(kernels.forward(()), Status.FAILED, "Set model.policy.fused_attention to false")


def test_a_wrong_backward_kernel(monkeypatch):
    grouped_linear = backward_checks.grouped_linear

    def with_twice_the_gradient(*arguments):
        output = grouped_linear(*arguments)
        return 2 * output - output.detach()

    monkeypatch.setattr(backward_checks, "grouped_linear", with_twice_the_gradient)
    assert_verdict(kernels.backward(()), Status.FAILED, "Set model.policy.grouped_experts to false")


def vllm_that_takes_weights_only_once(fit_options):
    refit = VLLMEngine.refit

    def first_refit(self):
        refit(self)
        VLLMEngine.refit = lambda self: None

    VLLMEngine.refit = first_refit
    return engine.vllm(fit_options)


@pytest.mark.slow
@pytest.mark.vllm
def test_an_engine_that_keeps_stale_weights():
    (usual,) = [check for check in CHECKS if check.name == "vLLM"]
    (verdict,) = isolation.examine([replace(usual, function=f"{__name__}:vllm_that_takes_weights_only_once")], ())
    assert_verdict(verdict, Status.FAILED, "in a refit after an update: its log-probs differ", "--model.engine torch")


def test_a_recipe_that_needs_a_missing_vllm(monkeypatch):
    monkeypatch.setattr(engine, "is_vllm_installed", lambda device: False)
    assert_verdict(engine.vllm(()), Status.NOT_CHECKED)
    assert_verdict(engine.vllm((*TINY, "--model.engine", "vllm")), Status.FAILED, "or --model.engine torch")


@pytest.mark.parametrize(
    ("threads", "status", "text"),
    [(1, Status.WARNING, "Set OMP_NUM_THREADS to 16"), (8, Status.OK, ": 8"), (64, Status.WARNING, "THREADS to 16")],
)
def test_threads_that_do_not_suit_the_cores(monkeypatch, threads, status, text):
    monkeypatch.setattr(resources, "core_share", lambda ranks: 16)
    monkeypatch.setattr(resources, "take_core_share", lambda ranks: threads)
    assert_verdict(resources.threads(()), status, text)


@pytest.mark.parametrize(
    ("options", "status", "text"),
    [
        ("--config clevr.yaml", Status.FAILED, "needs 8 GPUs"),
        ("--config tiny.yaml --model.rollout.grup_size 2", Status.FAILED, "Did you mean"),
        ("--config tiny.yaml --model.name_or_path someone/uncached", Status.NOT_CHECKED, "`omni plan`"),
    ],
)
def test_a_recipe_that_cannot_be_planned_here(options, status, text):
    assert_verdict(resources.recipe(options.split()), status, text)


@pytest.mark.parametrize(("capacity", "status"), [(85e9, Status.OK), (70e9, Status.WARNING), (24e9, Status.FAILED)])
def test_gpus_that_are_too_small_for_the_recipe(monkeypatch, capacity, status):
    plan = resources.make_plan(resources.read_options(TINY))
    plan = replace(plan, counted=60e9, phases={"update": {"weights": 60e9, "activations": 15e9}})
    monkeypatch.setattr(
        resources, "make_plan", lambda _, size: replace(plan, setup=replace(plan.setup, gpu_memory=size))
    )
    monkeypatch.setattr(resources, "gpu_memories", lambda: [85e9, capacity])
    assert_verdict(resources.recipe(TINY), status, "75.0 GB", "" if status == Status.OK else "`omni plan`")


@pytest.mark.parametrize(("share", "status"), [(0.2, Status.OK), (0.01, Status.WARNING), (1e-6, Status.FAILED)])
def test_the_verdict_on_vllms_share_is_the_one_that_a_run_would_give(monkeypatch, share, status):
    """A share that cannot even hold the weights stops `omni fit`, so the doctor must not pass it."""
    monkeypatch.setattr(resources, "gpu_memories", lambda: [80e9])
    options = (*TINY, "--model.engine", "vllm", "--model.vllm.gpu_memory_utilization", f"{share:f}")
    assert_verdict(resources.recipe(options), status, "80.0 GB" if status == Status.OK else "vLLM needs about")


def test_too_little_host_memory_for_the_recipe(monkeypatch):
    plan = resources.make_plan(resources.read_options(TINY))
    monkeypatch.setattr(resources, "make_plan", lambda *_: replace(plan, host=568e9))
    monkeypatch.setattr(resources, "host_memory_limit", lambda: 32e9)
    assert_verdict(resources.host_memory(()), Status.OK)
    assert_verdict(resources.host_memory(TINY), Status.FAILED, "32.0 GB may be used", "needs 568.0 GB", "--mem=0")
    resources._make_plan.cache_clear()
    monkeypatch.setattr(resources, "make_plan", lambda *_: replace(plan, counted=50e9))  # all of it, on a CPU
    assert_verdict(resources.host_memory(TINY), Status.FAILED, "needs 50.0 GB")


def test_too_little_disk_for_the_recipe(monkeypatch):
    plan = resources.make_plan(resources.read_options(TINY))
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(resources, "make_plan", lambda *_: replace(plan, checkpoint=379e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000e9))
    assert_verdict(resources.disk(TINY), Status.FAILED, "3 checkpoints need 1137.0 GB", "lower checkpoint.keep")
    assert resources.disk((*TINY, "--checkpoint.keep", "1")).status != Status.FAILED


def test_a_run_folder_that_cannot_be_written():
    Path("runs").touch()
    assert_verdict(resources.disk(()), Status.FAILED, "cannot be written", "set trainer.default_root_dir")
