"""`omni serve`: becomes `vllm serve`, with the options that a recipe's rollouts need."""

import hashlib
import ipaddress
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from omni.app.options.options import Options
from omni.app.options.parser import parse_options
from omni.app.serve.flags import make_parser
from omni.app.serve.shutdown_limit import ShutdownLimit
from omni.app.serve.token_guard import TokenGuard
from omni.modules.common.cache import cached_folder
from omni.modules.engines import vllm_compat
from omni.modules.engines.choice import check_server_family, is_vllm_installed
from omni.modules.engines.server.client import TOKEN_VARIABLE
from omni.modules.engines.vllm_engine import engine_arguments
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.loading import empty_model
from omni.modules.policy.policy import Policy
from omni.modules.sharding.parallel import COMPUTE_DTYPES
from omni.modules.types import Arguments

# What `vllm serve` runs. That command itself fails where vLLM is installed under another name, as CPU builds are.
_VLLM_SERVE = "vllm.entrypoints.launchers.api_server.entry"
_REFIT_ROUTES = {"VLLM_SERVER_DEV_MODE": "1"}  # without it, vLLM has no route that takes weights
_MANY_STOP_STRINGS = {"VLLM_MAX_STOP_STRINGS": "1024"}  # without it, vLLM refuses a request with more than four


def main(arguments: Sequence[str]) -> None:
    own, fit_arguments = make_parser().parse_known_args(arguments)
    has_token = bool(os.environ.get(TOKEN_VARIABLE))
    require(
        has_token or _is_loopback(own.host),
        f"Whoever reaches {own.host} could replace the server's weights. Set {TOKEN_VARIABLE} to a secret, here "
        "and for the trainer.",
    )
    on_gpu = torch.cuda.is_available()
    model, flags = _server_arguments(parse_options(fit_arguments), on_gpu)
    flags |= {"host": own.host, "port": own.port}
    middleware = [ShutdownLimit, TokenGuard] if has_token else [ShutdownLimit]
    words = [*_flags(flags), *(f"--middleware={kind.__module__}.{kind.__name__}" for kind in middleware)]
    variables = _MANY_STOP_STRINGS | _REFIT_ROUTES | ({} if on_gpu else vllm_compat.CPU_SERVER_ENVIRONMENT)
    if own.dry_run:
        shown = variables | (vllm_compat.GPU_ENVIRONMENT if on_gpu else {})
        print(*(f"{name}={value}" for name, value in shown.items()), shlex.join(["vllm", "serve", model, *words]))
        return
    vllm_compat.prepare_environment(on_cpu=not on_gpu)
    if on_gpu:  # a batch script sets it for the trainer. Without it, vLLM gives each worker one thread
        os.environ.pop("OMP_NUM_THREADS", None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # SLURM's warning is for the trainer, which still needs its servers
    print(f"Starting vLLM at http://{own.host}:{own.port}", flush=True)
    command = [sys.executable, "-m", _VLLM_SERVE, f"--model={model}", *words]
    os.execve(sys.executable, command, os.environ | variables)


def _server_arguments(options: Options, on_gpu: bool) -> tuple[str, Arguments]:
    """The folder from which vLLM builds the model, and the arguments of a colocated engine as a server takes them."""
    require(options.generates, "Supervised fine-tuning makes no rollouts, so it needs no server.")
    require(
        is_vllm_installed(torch.device("cuda" if on_gpu else "cpu")),
        "No vLLM for this machine is installed. Install omni-grpo[vllm], on a machine with a GPU.",
    )
    family = options.load_family()
    check_server_family(family)
    policy = Policy(family, empty_model(family), COMPUTE_DTYPES.get(options.trainer.precision, torch.float32))
    model, flags = _engine_model(family)
    flags |= engine_arguments(policy, options.model.vllm, options.model.policy.context_length, on_gpu)
    flags |= {
        "worker_extension_cls": "omni.modules.engines.server.worker.Extension",
        "disable_uvicorn_access_log": True,
    }
    if family.engine_takes_positions:
        flags["enable_scale_out"] = True  # opens the route for processed inputs
    if on_gpu:
        flags |= {"enable_sleep_mode": False, "weight_transfer_config": {"backend": "nccl"}}
    elif options.model.vllm.tensor_parallel_size == 1:
        flags["distributed_executor_backend"] = "uni"  # one process less
    return model, flags | options.model.vllm.engine_kwargs


def _engine_model(family: Family) -> tuple[str, Arguments]:
    """The folder from which vLLM builds the model, and the family's arguments.

    This process becomes vLLM, and so cannot clean up. A folder that the family writes is cached under its checksum.
    """
    with tempfile.TemporaryDirectory(prefix="omni-serve-") as scratch:
        model, flags = family.engine_model(Path(scratch), for_server=True)
        if model != scratch:
            return model, flags
        files = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        checksum = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
        folder = cached_folder(f"server-{checksum[:16]}", partial(shutil.copytree, scratch))
    return str(folder), flags


def _flags(values: Arguments) -> Iterator[str]:
    for key, value in values.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
