"""`omni plan`: the memory and disk that a recipe needs, from the real-size model on the meta device."""

from collections.abc import Sequence
from typing import Any

import torch

from omni.app.cli import ResolvedOptions
from omni.app.memory.estimate import GB
from omni.app.memory.estimate import Plan as Plan
from omni.app.memory.setup import Setup, read_setup
from omni.app.memory.verdict import Planner
from omni.app.options import hardware
from omni.app.run.checkpoints import most_checkpoints_on_disk
from omni.modules.engines import choice
from omni.modules.errors import OmniError, require
from omni.modules.families.loading import load_family


def main(arguments: Sequence[str]) -> None:
    resolved = ResolvedOptions(arguments, run=False)
    setup = _setup(resolved)
    planner = _planner(resolved)
    _print(planner.plan(setup), setup, resolved.options.checkpoint)
    if not setup.gpu_memory:
        print("Set hardware.gpus and hardware.gpu_memory_gb to plan for GPUs, and to see whether this fits them.")
        return
    size = f"{round(setup.gpu_memory / GB, 1):g} GB"
    if shortage := planner.shortage(setup):
        raise OmniError(f"This does not fit GPUs of {size}: {shortage.text}.\n  {planner.advice(setup)}")
    print(f"This fits GPUs of {size}.")


def make_plan(resolved: ResolvedOptions) -> Plan:
    return _planner(resolved).plan(_setup(resolved))


def _planner(resolved: ResolvedOptions) -> Planner:
    """It knows no limit of the host, since a login node's says nothing about the job's."""
    return Planner(load_family(resolved.module.name_or_path, resolved.module.policy_settings))


def _setup(resolved: ResolvedOptions) -> Setup:
    options = resolved.options
    devices = options.trainer.devices
    require(isinstance(devices, int) and devices > 0, "For a plan, trainer.devices must be a count.")
    gpu_memory = _gpu_memory(options)
    # What a login node has installed says nothing about the job.
    has_vllm = not torch.cuda.is_available() or choice.is_vllm_installed(torch.device("cuda"))
    auto_engine = "vllm" if gpu_memory and has_vllm else "torch"
    return read_setup(options, resolved.module, resolved.datamodule, devices, gpu_memory, auto_engine)


def _gpu_memory(options: Any) -> float:
    """That which the recipe demands, or else that of this machine's GPUs, or else that which the recipe mentions."""
    stated = options.hardware.gpu_memory_gb * GB
    if options.hardware.gpus and stated:
        return stated
    if options.trainer.accelerator == "cpu":
        return 0.0
    return min(hardware.gpu_memories(), default=stated)


def _print(plan: Plan, setup: Setup, checkpoint: Any) -> None:
    print(f"{plan.trained:,} trained parameters. GB per {'GPU' if setup.gpu_memory else 'rank'}:\n")
    print(f"{'':<14}" + "".join(f"{phase:>10}" for phase in plan.phases))
    for part in plan.phases["update"]:
        print(f"{part:<14}" + "".join(f"{parts[part] / GB:>10.1f}" for parts in plan.phases.values()))
    print(f"{'total':<14}" + "".join(f"{sum(parts.values()) / GB:>10.1f}" for parts in plan.phases.values()))
    print(f"\nPrecision: {'bf16-mixed' if setup.is_bf16 else '32-true'}")
    if plan.engine_share is not None:
        origin = "what is left" if setup.given_share is None else "as given"
        print(f"vLLM's share: {plan.engine_share:g}, {origin}. It needs at least {plan.engine_minimum / GB:.1f} GB")
    print(f"Offloaded to each node's host memory: {plan.host / GB:.0f} GB")
    if plan.loading:
        print(f"Host memory while the model loads: {plan.loading / GB:.0f} GB")
    kept = checkpoint.keep
    count = "without limit" if kept is None else f"up to {most_checkpoints_on_disk(kept, checkpoint.monitor)} at once"
    print(f"Disk: {plan.checkpoint / GB:.1f} GB per checkpoint, {count}")
    print("Weights, gradients, optimizer, reference and towers are counted; the rest are estimates.")
