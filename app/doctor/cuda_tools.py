"""Whether NVIDIA's driver and compiler suit the torch that Omni installs.

The Makefile runs this file before anything is installed, as `cuda_tools.py driver` or `cuda_tools.py nvcc`, so it
imports only the standard library.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

CUDA_MAJOR = 13  # of the torch on PyPI that constraints.txt names

_OLDEST_DRIVERS = {12: 525, 13: 580}


class ToolError(Exception):
    """The driver or the compiler is unfit. The message names what is wrong, and the remedy."""


def driver_version(cuda_major: int = CUDA_MAJOR) -> str | None:
    """The NVIDIA driver's version, or None without a driver or GPU. Raises if the driver is broken or too old."""
    if not shutil.which("nvidia-smi"):
        return None
    output = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    if "No devices were found" in output:
        return None
    found = re.search(r"^(\d+)(\.\d+)+", output, re.MULTILINE)
    if not found:
        complaint = output.strip().partition("\n")[0]
        raise ToolError(f"nvidia-smi fails ({complaint}). Restart the machine, or install the NVIDIA driver again.")
    oldest = _OLDEST_DRIVERS.get(cuda_major, 0)
    if int(found[1]) < oldest:
        raise ToolError(
            f"The NVIDIA driver has version {found[0]}, and torch's CUDA {cuda_major} needs {oldest} or later. "
            "Upgrade the driver."
        )
    return found[0]


def nvcc_version(cuda_major: int = CUDA_MAJOR) -> str:
    """The version of the nvcc with which torch would build extensions. Raises if there is none that torch accepts."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = str(Path(home, "bin", "nvcc")) if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    remedy = f"Install the CUDA {cuda_major} toolkit, set CUDA_HOME to it, and run `make kernels`."
    found = re.search(r"release ((\d+)\.\d+)", _output(nvcc, "--version"))
    if not found:
        raise ToolError(f"There is no working nvcc at {nvcc}, so the fused kernels cannot be built. {remedy}")
    if int(found[2]) != cuda_major:
        raise ToolError(f"{nvcc} is of CUDA {found[1]}, and torch builds only with CUDA {cuda_major}. {remedy}")
    return found[1]


def _output(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return result.stdout + result.stderr


if __name__ == "__main__":
    try:
        {"driver": driver_version, "nvcc": nvcc_version}[sys.argv[1]]()
    except ToolError as error:
        sys.exit(str(error))
