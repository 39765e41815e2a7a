"""What a check is and what it answers, and the list of all of them."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """How a check ended, in the word that begins its line."""

    OK = "ok"
    NOT_CHECKED = "not checked"
    WARNING = "WARNING"  # training works, but slowly or not for every model
    FAILED = "FAILED"


@dataclass(frozen=True)
class Verdict:
    """What a check answers. `text` says what was found and, after a warning or a failure, what to do about it."""

    status: Status
    text: str


@dataclass(frozen=True)
class Check:
    """One line of `omni doctor`: the function that gives its verdict, and how that is run."""

    name: str
    function: str
    """As `module:name`, since importing it may be what fails. It takes the options of `omni fit`, if any were given."""
    remedy: str
    """What the user is told to do if the function raises, crashes or hangs."""
    seconds: float = 120
    is_per_task: bool = False
    """Under srun, every task runs it, and not only the first of each node."""


_REINSTALL = "Remove .venv and run `make setup`."
_COMPILES = 400  # seconds: Triton compiles and tunes each kernel at its first use

CHECKS = (
    Check(
        "driver",
        "omni.app.doctor.tools:driver",
        f"If `nvidia-smi` fails too, restart the machine. If it works, torch is broken. {_REINSTALL}",
    ),
    # Early, so that the tasks of an allocation reach it together.
    Check(
        "collective",
        "omni.app.doctor.collective:collective",
        "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that joins the ranks, and in a container "
        "enlarge /dev/shm. NCCL_DEBUG=INFO tells more; try NCCL_P2P_DISABLE=1, and between nodes NCCL_IB_DISABLE=1.",
        seconds=300,  # it includes the wait for the slowest task's imports and driver check
        is_per_task=True,
    ),
    Check("C compiler", "omni.app.doctor.tools:c_compiler", "Set CC to a working gcc or clang."),
    Check("nvcc", "omni.app.doctor.tools:nvcc", "Set CUDA_HOME to a CUDA 13 toolkit."),
    Check("ninja", "omni.app.doctor.tools:ninja", "Run `pip install --force-reinstall ninja`."),
    Check("threads", "omni.app.doctor.resources:threads", _REINSTALL),
    Check("recipe", "omni.app.doctor.resources:recipe", "`omni plan` with the same options shows the details."),
    Check("host memory", "omni.app.doctor.resources:host_memory", "Compare `free -g` with `omni plan`."),
    Check("disk", "omni.app.doctor.resources:disk", "Check that the run folder and HF_HOME are on mounted disks."),
    Check("fused kernels", "omni.app.doctor.kernels:recurrent_kernels", "Run `make kernels`."),
    Check(
        "forward",
        "omni.app.doctor.kernels:forward",
        f"Mend the lines above first. If they pass, a library is broken. {_REINSTALL}",
        _COMPILES,
    ),
    Check(
        "backward",
        "omni.app.doctor.kernels:backward",
        "Mend the lines above first. If they pass, rebuild the fused kernels with `make kernels`, or uninstall them.",
        _COMPILES,
    ),
    Check(
        "vLLM",
        "omni.app.doctor.engine:vllm",
        "Check that the GPU is idle and that vLLM has the version of constraints.txt, or train with "
        "--model.engine torch.",
        _COMPILES,
    ),
)
