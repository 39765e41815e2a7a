"""Checks of cores, memory and disk. Given a recipe, they are compared with its plan."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import constants, try_to_load_from_cache

from omni.app.doctor.allocation import srun_task
from omni.app.doctor.checks import Status, Verdict
from omni.app.memory.command import make_plan
from omni.app.memory.plan import GB, Plan
from omni.app.memory.verdict import gravest_shortage
from omni.app.options.hardware import gpu_memories, host_memory_limit
from omni.app.options.options import Options
from omni.app.options.parser import parse_options
from omni.app.run.saving.checkpoints import most_checkpoints_on_disk
from omni.app.run.stops.failures import MISTAKES
from omni.modules.distributed.threads import core_share, take_core_share

_LEAST_MEMORY = 2 * GB  # for each rank: the libraries and the tiny model
_LEAST_DISK = 1 * GB
_CORES_PER_GPU = 4  # vLLM's loop, NCCL's proxy, the graders and the trainer

_parse = cache(parse_options)  # several checks of one process read the same options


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
        options = _parse(tuple(fit_options))
        options.hardware.check(options.trainer.num_nodes)
        plan = _make_plan(options)
    except MISTAKES as error:
        return Verdict(Status.FAILED, str(error))
    if plan is None:
        return Verdict(
            Status.NOT_CHECKED,
            f"Its plan needs the sizes of {_uncached_models(options)[0]}, which is not in the cache. `omni plan` with "
            "the same options fetches them, without the weights.",
        )
    if not plan.setup.gpu_memory:
        return Verdict(Status.OK, f"It trains {plan.trained:,} parameters on the CPU. GPU memory was not checked.")
    if shortage := gravest_shortage(plan):
        status, verb = (Status.FAILED, "does") if shortage.is_certain else (Status.WARNING, "may")
        remedy = "`omni plan` with the same options names what would make it fit."
        return Verdict(status, f"The run {verb} not fit: {shortage.text}. {remedy}")
    capacity = plan.setup.gpu_memory
    return Verdict(Status.OK, f"It needs about {plan.peak / GB:.1f} GB of each GPU's {capacity / GB:.1f} GB.")


def host_memory(fit_options: Sequence[str]) -> Verdict:
    limit = host_memory_limit()
    plan = _plan(fit_options)
    needed = _LEAST_MEMORY * _ranks_on_node(fit_options)
    if plan:
        needed = max(needed, plan.on_host(plan.counted), plan.loading)
    found = f"{limit / GB:.1f} GB may be used, and {'the recipe' if plan else 'any run'} needs {needed / GB:.1f} GB."
    if needed <= limit:
        return Verdict(Status.OK, found)
    return Verdict(
        Status.FAILED,
        f"{found} Raise the limit of the container or the job (under SLURM, --mem=0), or use more nodes, or a smaller "
        "model.",
    )


def disk(fit_options: Sequence[str]) -> Verdict:
    options = read_options(fit_options)
    run_folder = (options.folder.path if options else Path("runs")).absolute()
    for folder, setting in ((run_folder, "trainer.default_root_dir"), (Path(tempfile.gettempdir()), "TMPDIR")):
        if fault := _disk_fault(folder):
            return Verdict(Status.FAILED, f"{fault} Make room, or set {setting} to another place.")

    free = shutil.disk_usage(_nearest_existing(run_folder)).free
    found = f"{free / GB:.1f} GB are free for {run_folder}"
    if options and (plan := _plan(fit_options)):
        settings = options.checkpoint
        count = most_checkpoints_on_disk(settings.keep or 1, settings.monitor)
        stored = sum(file.stat().st_size for file in run_folder.glob("checkpoints/**/*") if file.is_file())
        needed = max(count * plan.checkpoint - stored, 0)
        found += f", and {count} checkpoints need {needed / GB:.1f} GB{' more' if stored else ''}"
        if needed > free:
            remedy = "Make room, set trainer.default_root_dir to another place, or lower checkpoint.keep."
            return Verdict(Status.FAILED, f"{found}. {remedy}")
    if fault := _disk_fault(Path(constants.HF_HOME)):  # which a run on local files, or on a full cache, never writes
        return Verdict(Status.WARNING, f"{found}. {fault} For downloads, set HF_HOME to another place.")
    return Verdict(Status.OK, f"{found}.")


def read_options(fit_options: Sequence[str]) -> Options | None:
    """The run's options, or None if there are none or they are faulty, which the check `recipe` reports."""
    try:
        return _parse(tuple(fit_options)) if fit_options else None
    except MISTAKES:
        return None


def _plan(fit_options: Sequence[str]) -> Plan | None:
    options = read_options(fit_options)
    try:
        return _make_plan(options) if options else None
    except MISTAKES:
        return None


@cache
def _make_plan(options: Options) -> Plan | None:
    """The plan for this machine's devices, as `omni fit` makes it, or None if that would take a download."""
    gpu_memory = 0 if options.trainer.accelerator == "cpu" else min(gpu_memories(), default=0)
    return None if _uncached_models(options) else make_plan(options, gpu_memory)


def _uncached_models(options: Options) -> list[str]:
    teachers = [str(each.name_or_path) for each in options.model.teacher.teachers if not each.is_self]
    return list(filter(_needs_download, [options.model.name_or_path, *teachers]))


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
    options = read_options(fit_options)
    devices = options.trainer.devices if options else None
    return devices if isinstance(devices, int) and devices > 0 else max(torch.cuda.device_count(), 1)


def _disk_fault(folder: Path) -> str | None:
    """Says why a run could not write in this folder, or None if it could."""
    existing = _nearest_existing(folder)
    try:
        with tempfile.TemporaryFile(dir=existing) as file:
            file.write(bytes(1 << 20))
            file.flush()
            os.fsync(file.fileno())  # a quota may show only now
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror})."
    free = shutil.disk_usage(existing).free
    return f"Only {free / GB:.1f} GB are free for {folder}." if free < _LEAST_DISK else None


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
