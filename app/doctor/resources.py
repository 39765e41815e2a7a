"""Checks of cores, memory and disk. Given a recipe, they are compared with its plan."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import constants, try_to_load_from_cache

from omni.app.cli import ResolvedOptions
from omni.app.doctor.allocation import srun_task
from omni.app.doctor.checks import Status, Verdict
from omni.app.memory.command import Plan, make_plan
from omni.app.options.hardware import gpu_memories, host_memory_limit
from omni.app.run.checkpoints import most_checkpoints_on_disk
from omni.app.run.failures import MISTAKES
from omni.modules.distributed.threads import core_share, take_core_share

_GB = 1e9
_LEAST_MEMORY = 2 * _GB  # for each rank: the libraries and the tiny model
_LEAST_DISK = 1 * _GB
_CORES_PER_GPU = 4  # vLLM's loop, NCCL's proxy, the graders and the trainer


def threads(fit_options: Sequence[str]) -> Verdict:
    ranks = _ranks_on_node(fit_options)
    cores = core_share(ranks)
    count = take_core_share(ranks)
    found = f"Ranks here: {ranks}. Cores for each: {cores}. Threads of each: {count}."
    if count > cores:
        return Verdict(Status.WARNING, f"{found} The threads hinder each other. Set OMP_NUM_THREADS to {cores}.")
    if 2 * count < cores:  # half is usual, where cores have two hardware threads
        return Verdict(Status.WARNING, f"{found} Most cores stay idle. Set OMP_NUM_THREADS to {cores}, or unset it.")
    if torch.cuda.is_available() and cores < _CORES_PER_GPU:
        remedy = f"Give each rank at least {_CORES_PER_GPU} cores; under SLURM, with --cpus-per-task."
        return Verdict(Status.WARNING, f"{found} The GPUs will wait for them. {remedy}")
    return Verdict(Status.OK, found)


def recipe(fit_options: Sequence[str]) -> Verdict:
    if not fit_options:
        return Verdict(Status.NOT_CHECKED, "Add --config RECIPE.yaml to compare this machine with a recipe's needs.")
    try:
        resolved = _resolve(tuple(fit_options))
        resolved.options.hardware.check(resolved.options.trainer.num_nodes)
        plan = _make_plan(resolved)
    except MISTAKES as error:
        return Verdict(Status.FAILED, str(error))
    if plan is None:
        return Verdict(
            Status.NOT_CHECKED,
            f"Its plan needs the sizes of {resolved.module.name_or_path}, which is not in the cache. `omni plan` with "
            "the same options fetches them, without the weights.",
        )
    if not _uses_gpus(resolved):
        return Verdict(Status.OK, f"It trains {plan.trained:,} parameters on the CPU. GPU memory was not checked.")
    capacity = min(gpu_memories())
    found = f"It needs about {plan.peak / _GB:.1f} GB of each GPU's {capacity / _GB:.1f} GB."
    if plan.peak <= capacity and plan.engine_share and plan.engine_minimum > plan.engine_share * capacity:
        problem = f"vLLM needs about {plan.engine_minimum / _GB:.1f} GB, more than its share of {plan.engine_share:g}."
        return Verdict(Status.WARNING, f"{found} {problem} Raise model.vllm.gpu_memory_utilization, or set it to null.")
    if plan.peak <= capacity:
        return Verdict(Status.OK, found)
    status = Status.FAILED if plan.counted > capacity else Status.WARNING  # the rest of the peak is estimated
    return Verdict(status, f"{found} `omni plan` with the same options names what would make it fit.")


def host_memory(fit_options: Sequence[str]) -> Verdict:
    limit = host_memory_limit()
    plan = _plan(fit_options)
    ranks = _ranks_on_node(fit_options)
    needed = _LEAST_MEMORY * ranks
    if plan:
        without_gpu = 0 if _uses_gpus(_resolve(tuple(fit_options))) else ranks * plan.counted
        needed = max(needed, plan.host + without_gpu, plan.loading)
    found = f"{limit / _GB:.1f} GB may be used, and {'the recipe' if plan else 'any run'} needs {needed / _GB:.1f} GB."
    if needed <= limit:
        return Verdict(Status.OK, found)
    return Verdict(
        Status.FAILED,
        f"{found} Raise the limit of the container or the job (under SLURM, --mem=0), or use more nodes, or a smaller "
        "model.",
    )


def disk(fit_options: Sequence[str]) -> Verdict:
    resolved = read_options(fit_options)
    run_folder = (resolved.folder if resolved else Path("runs")).absolute()
    for folder, setting in ((run_folder, "trainer.default_root_dir"), (Path(tempfile.gettempdir()), "TMPDIR")):
        if fault := _disk_fault(folder):
            return Verdict(Status.FAILED, f"{fault} Make room, or set {setting} to another place.")

    free = shutil.disk_usage(_nearest_existing(run_folder)).free
    found = f"{free / _GB:.1f} GB are free for {run_folder}"
    if resolved and (plan := _plan(fit_options)):
        settings = resolved.options.checkpoint
        count = most_checkpoints_on_disk(settings.keep or 1, settings.monitor)
        stored = sum(file.stat().st_size for file in run_folder.glob("checkpoints/**/*") if file.is_file())
        needed = max(count * plan.checkpoint - stored, 0)
        found += f", and {count} checkpoints need {needed / _GB:.1f} GB{' more' if stored else ''}"
        if needed > free:
            remedy = "Make room, set trainer.default_root_dir to another place, or lower checkpoint.keep."
            return Verdict(Status.FAILED, f"{found}. {remedy}")
    if fault := _disk_fault(Path(constants.HF_HOME)):  # which a run on local files, or on a full cache, never writes
        return Verdict(Status.WARNING, f"{found}. {fault} For downloads, set HF_HOME to another place.")
    return Verdict(Status.OK, f"{found}.")


def read_options(fit_options: Sequence[str]) -> ResolvedOptions | None:
    """None without options, and for faulty ones, which the recipe's check reports."""
    try:
        return _resolve(tuple(fit_options)) if fit_options else None
    except MISTAKES:
        return None


def _uses_gpus(resolved: ResolvedOptions) -> bool:
    return torch.cuda.is_available() and resolved.options.trainer.accelerator != "cpu"


def _plan(fit_options: Sequence[str]) -> Plan | None:
    resolved = read_options(fit_options)
    try:
        return _make_plan(resolved) if resolved else None
    except MISTAKES:
        return None


@cache
def _resolve(fit_options: tuple[str, ...]) -> ResolvedOptions:
    return ResolvedOptions(list(fit_options), run=False)


@cache
def _make_plan(resolved: ResolvedOptions) -> Plan | None:
    """None if it would take a download."""
    return None if _needs_download(resolved.module.name_or_path) else make_plan(resolved)


def _needs_download(model: str) -> bool:
    if Path(model).expanduser().exists():
        return False
    try:
        return not isinstance(try_to_load_from_cache(model, "config.json"), str)
    except ValueError:  # not a name that the hub could have, as those of built-in models are not
        return False


def _ranks_on_node(fit_options: Sequence[str]) -> int:
    if task := srun_task():
        return max(task.count // task.nodes, 1)
    resolved = read_options(fit_options)
    devices = resolved.options.trainer.devices if resolved else None
    return devices if isinstance(devices, int) and devices > 0 else max(torch.cuda.device_count(), 1)


def _disk_fault(folder: Path) -> str | None:
    existing = _nearest_existing(folder)
    try:
        with tempfile.TemporaryFile(dir=existing) as file:
            file.write(bytes(1 << 20))
            file.flush()
            os.fsync(file.fileno())  # a quota may show only now
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror})."
    free = shutil.disk_usage(existing).free
    return f"Only {free / _GB:.1f} GB are free for {folder}." if free < _LEAST_DISK else None


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
