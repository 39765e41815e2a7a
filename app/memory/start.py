"""What a command does with its plan before it downloads weights: size vLLM, and stop a run that cannot fit."""

import logging
import math
from dataclasses import replace

import psutil
import torch
from lightning.pytorch import Trainer

from omni.app.memory.plan import GB, Plan
from omni.app.memory.setup import Setup, read_setup
from omni.app.memory.verdict import Planner
from omni.app.options import hardware
from omni.app.options.options import Options
from omni.app.run.stops.causes import Foreseen
from omni.modules.errors import first_line, require

log = logging.getLogger(__name__)


def plan_start(options: Options, trainer: Trainer, trains: bool) -> Options:
    """Check that the run fits this machine, and return its options with those filled in that the plan decides.

    Every rank calls this, and builds its module from the result. A validation is never stopped.
    """

    def tell(level: int, message: str) -> None:
        if trainer.is_global_zero:
            log.log(level, message)

    Foreseen.advice = None
    setup = _setup(options, trainer, trains)
    if not (trains or setup.gpu_memory):
        return options
    host_memory = hardware.host_memory_limit()
    planner = Planner(options.load_family(), host_memory, psutil.swap_memory().total)
    planner.check_teams(setup)
    try:
        plan = planner.plan(setup)
    except Exception as error:  # model code may fail on the meta device, and still train
        tell(logging.WARNING, f"Memory is not checked, because this model cannot be planned: {first_line(error)}")
        return options

    if trains and (warning := _stop_or_warn(planner, setup, options)):
        tell(logging.WARNING, warning)
    if plan.loading > host_memory:
        tell(
            logging.WARNING,
            f"Loading takes about {plan.loading / GB:.0f} GB of host memory, and {host_memory / GB:.0f} GB are "
            "allowed. If the run is killed, raise the limit, or load layer by layer with --trainer.strategy fsdp.",
        )
    if plan.setup.offloads_by_phase:
        tell(logging.INFO, f"Offloading by phase, into about {plan.host / GB:.0f} GB of each node's host memory.")
    options = replace(options, model=replace(options.model, sharding=plan.setup.sharding))
    if plan.engine_share is None or setup.given_share is not None:
        return options
    share = _workable_share(plan)
    tell(logging.INFO, f"vLLM gets {share:.2f} of each GPU, which is {share * setup.gpu_memory / GB:.1f} GB.")
    return replace(options, model=replace(options.model, vllm=replace(setup.vllm, gpu_memory_utilization=share)))


def _stop_or_warn(planner: Planner, setup: Setup, options: Options) -> str | None:
    """Stop a run that cannot fit, and return the warning for one that may not."""
    if not (shortage := planner.shortage(setup)):
        return None
    advice = planner.advice(setup)
    is_trial = options.trainer.max_steps == 1  # which may end before Adam's state and the engine ever meet
    require(
        is_trial or not (shortage.is_certain and options.hardware.check_memory),
        f"This run does not fit: {shortage.text}.\n  {advice}\n  `omni plan` with the same options shows the "
        "parts. To try regardless, add --hardware.check_memory false.",
    )
    Foreseen.advice = advice
    return f"This run may not fit: {shortage.text}.\n  {advice}"


def _setup(options: Options, trainer: Trainer, trains: bool) -> Setup:
    """The setup on this rank's device, with what other programs hold of it."""
    device = trainer.strategy.root_device
    if device.type != "cuda":
        return read_setup(options, trainer.num_devices, gpu_memory=0, trains=trains)
    torch.cuda.empty_cache()  # of the model that `omni eval` had before
    free, total = torch.cuda.mem_get_info(device)
    return replace(read_setup(options, trainer.num_devices, total, trains), gpu_occupied=total - free)


def _workable_share(plan: Plan) -> float:
    """vLLM's share, in whole percent: what the trainer leaves, but at least that with which vLLM starts."""
    percent = 100 * plan.phases["generate"]["engine"] / plan.setup.gpu_memory
    return min(math.ceil(round(percent, 6)) / 100, 1.0)
