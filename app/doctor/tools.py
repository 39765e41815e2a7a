"""Checks of the driver, and of the compilers that the GPU kernels need."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from omni.app.doctor.checks import Status, Verdict
from omni.app.doctor.cuda_tools import CUDA_MAJOR, ToolError, driver_version, nvcc_version

_ONLY_FOR_GPUS = Verdict(Status.NOT_CHECKED, "Only GPU kernels need it, and there is no GPU.")


def driver(fit_options: Sequence[str]) -> Verdict:
    if torch.cuda.is_available():  # which it can be with an old driver too, through NVIDIA's compatibility package
        return _gpus()
    try:
        version = driver_version(_cuda_major())
    except ToolError as error:
        return Verdict(Status.FAILED, str(error))
    if version is None:
        return Verdict(Status.NOT_CHECKED, "There is no NVIDIA GPU, so the checks below run on the CPU.")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Verdict(Status.WARNING, "CUDA_VISIBLE_DEVICES hides the GPUs, so training uses the CPU. Unset it.")
    if torch.version.cuda is None:
        return Verdict(Status.FAILED, "This torch is built for CPUs only. Remove .venv and run `make setup` here.")
    return Verdict(
        Status.FAILED,
        f"Driver {version} lists a GPU, but torch cannot use it. Check CUDA_VISIBLE_DEVICES and the job's GPUs, and on "
        "a machine with NVSwitch that nvidia-fabricmanager runs.",
    )


def c_compiler(fit_options: Sequence[str]) -> Verdict:
    """Tries the compiler and the headers with which Triton builds a Python extension as a run starts."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    fault = None
    if not compiler or not shutil.which(compiler):
        fault = f"{compiler or 'A C compiler'} is not installed. Install gcc (build-essential), or set CC."
    elif complaint := _compile(compiler, "stdlib.h"):
        fault = f"{compiler} cannot build a library ({complaint}). Install gcc (build-essential), or set CC."
    elif complaint := _compile(compiler, "Python.h"):
        package = f"python{sysconfig.get_python_version()}-dev"
        fault = f"Python's headers are missing ({complaint}). Install {package}."
    if fault is None:
        return Verdict(Status.OK, f"{compiler} builds against Python's headers, as Triton needs.")
    if torch.cuda.is_available():
        return Verdict(Status.FAILED, f"Triton cannot compile kernels. {fault}")
    return Verdict(Status.WARNING, f"On a GPU, Triton could not compile kernels. {fault}")


def nvcc(fit_options: Sequence[str]) -> Verdict:
    if not torch.cuda.is_available():
        return _ONLY_FOR_GPUS
    try:
        return Verdict(Status.OK, f"CUDA {nvcc_version(_cuda_major())}, which suits torch's {torch.version.cuda}.")
    except ToolError as error:
        return Verdict(Status.WARNING, f"{error} Kernels that are built already do not need it.")


def ninja(fit_options: Sequence[str]) -> Verdict:
    if not torch.cuda.is_available():
        return _ONLY_FOR_GPUS
    if found := shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts")):  # as a run does
        subprocess.run([found, "--version"], check=True, capture_output=True)
        return Verdict(Status.OK, f"{found} runs.")
    return Verdict(Status.WARNING, "It is missing, and kernels that vLLM builds need it. Run `pip install ninja`.")


def _gpus() -> Verdict:
    descriptions = []
    for index in range(torch.cuda.device_count()):
        torch.ones(1, device=f"cuda:{index}").add(1).item()  # fails on a card for which torch has no kernels
        card = torch.cuda.get_device_properties(index)
        descriptions.append(f"{card.name} of {card.total_memory / 1e9:.0f} GB")
    cards = ", ".join(f"{descriptions.count(text)} x {text}" for text in dict.fromkeys(descriptions))
    return Verdict(Status.OK, f"{cards}, with CUDA {torch.version.cuda}.")


def _cuda_major() -> int:
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else CUDA_MAJOR


def _compile(compiler: str, header: str) -> str | None:
    """The compiler's complaint about a library that includes this header, if it has one."""
    python_headers = sysconfig.get_path("include", scheme="posix_prefix")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text(f"#include <{header}>\nint probe(void) {{ return 0; }}\n")
        command = [compiler, "probe.c", "-shared", "-fPIC", f"-I{python_headers}", "-o", "probe.so"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return None
    return result.stderr.strip().partition("\n")[0] or f"exit status {result.returncode}"
