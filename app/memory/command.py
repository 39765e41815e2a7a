"""`omni plan`: the memory and disk that a recipe needs, from the real-size model on the meta device."""

from collections.abc import Sequence

from omni.app.memory.plan import GB, Plan
from omni.app.memory.setup import Setup, read_setup
from omni.app.memory.verdict import Planner
from omni.app.options import hardware
from omni.app.options.options import Options
from omni.app.options.parser import parse_options
from omni.app.run.saving.checkpoints import CheckpointSettings, most_checkpoints_on_disk
from omni.modules.errors import OmniError


def main(arguments: Sequence[str]) -> None:
    options = parse_options(arguments)
    setup = _setup(options, _gpu_memory(options))
    planner = Planner(options.load_family())  # without a limit of the host: a login node's is not the job's
    planner.check_teams(setup)
    _print(planner.plan(setup), options.checkpoint)
    if not setup.gpu_memory:
        print("Set hardware.gpus and hardware.gpu_memory_gb to plan for GPUs, and to see whether this fits them.")
        return
    size = f"{round(setup.gpu_memory / GB, 1):g} GB"
    if shortage := planner.shortage(setup):
        raise OmniError(f"This does not fit GPUs of {size}: {shortage.text}.\n  {planner.advice(setup)}")
    print(f"This fits GPUs of {size}.")


def make_plan(options: Options, gpu_memory: float | None = None) -> Plan:
    """The plan for GPUs of this many bytes, or for CPUs if that is 0. Unset, it is the one that `omni plan` prints."""
    setup = _setup(options, _gpu_memory(options) if gpu_memory is None else gpu_memory)
    planner = Planner(options.load_family())
    planner.check_teams(setup)
    return planner.plan(setup)


def _setup(options: Options, gpu_memory: float) -> Setup:
    devices = options.trainer.devices
    if not (isinstance(devices, int) and devices > 0):
        raise OmniError("For a plan, trainer.devices must be a count.")
    return read_setup(options, devices, gpu_memory)


def _gpu_memory(options: Options) -> float:
    """The bytes of a GPU: what the recipe demands, or else this machine's, or else what the recipe mentions."""
    stated = options.hardware.gpu_memory_gb * GB
    if options.hardware.gpus and stated:
        return stated
    return 0.0 if options.trainer.accelerator == "cpu" else min(hardware.gpu_memories(), default=stated)


def _print(plan: Plan, checkpoint: CheckpointSettings) -> None:
    setup = plan.setup
    print(f"{plan.trained:,} trained parameters. GB per {'GPU' if setup.gpu_memory else 'rank'}:\n")
    print(f"{'':<14}" + "".join(f"{phase:>10}" for phase in plan.phases))
    for part in plan.phases["update"] | plan.phases.get("generate", {}):
        print(f"{part:<14}" + "".join(f"{parts.get(part, 0) / GB:>10.1f}" for parts in plan.phases.values()))
    print(f"{'total':<14}" + "".join(f"{sum(parts.values()) / GB:>10.1f}" for parts in plan.phases.values()))
    print(f"\nPrecision: {'bf16-mixed' if setup.is_bf16 else '32-true'}")
    if plan.engine_share is not None:
        origin = "what is left" if setup.given_share is None else "as given"
        print(f"vLLM's share: {plan.engine_share:g}, {origin}. It needs at least {plan.engine_minimum / GB:.1f} GB")
    for option in ("offload_by_phase", "reduce_once"):
        print(f"model.sharding.{option}: {'true' if getattr(setup.sharding, option) else 'false'}")
    tokens = f"a rank runs up to {setup.longest_pass:,} tokens at once"
    print(f"model.sharding.context_parallel_size: {setup.team_size}, so {tokens}")
    print(f"Offloaded to each node's host memory: {plan.host / GB:.0f} GB")
    if plan.episodes_on_host:
        print(f"Host memory for the episodes' media: up to {plan.episodes_on_host / GB:.1f} GB on a node")
    if plan.loading:
        print(f"Host memory while the model loads: {plan.loading / GB:.0f} GB")
    kept = checkpoint.keep
    count = "without limit" if kept is None else f"up to {most_checkpoints_on_disk(kept, checkpoint.monitor)} at once"
    print(f"Disk: {plan.checkpoint / GB:.1f} GB per checkpoint, {count}")
    print("Weights, gradients, optimizer, reference, teachers and towers are counted; the rest are estimates.")
