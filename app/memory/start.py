"""What a command does with its plan before it downloads weights: size vLLM, and stop a run that cannot fit."""

import logging
import math
from dataclasses import replace
from typing import Any

import psutil
import torch
from lightning.pytorch import Trainer

from omni.app.memory.estimate import GB, Plan
from omni.app.memory.setup import Setup, read_setup
from omni.app.memory.verdict import Planner
from omni.app.options import hardware
from omni.datamodules import PromptDataModule
from omni.modules.engines import choice
from omni.modules.errors import first_line, require
from omni.modules.families.loading import load_family
from omni.modules.methods.base import PolicyModule
from omni.modules.methods.grpo import GRPO

log = logging.getLogger(__name__)


def plan_start(options: Any, module: PolicyModule, data: PromptDataModule, trainer: Trainer, trains: bool) -> None:
    """Every rank calls this. A validation only has its engine sized, and is never stopped."""

    def tell(level: int, message: str) -> None:
        if trainer.is_global_zero:
            log.log(level, message)

    setup = replace(_setup(options, module, data, trainer), trains=trains)
    if not (trains or setup.gpu_memory):
        return
    module.family = load_family(module.name_or_path, module.policy_settings)  # the configuration and tokenizer only
    host_memory = hardware.host_memory_limit()
    planner = Planner(module.family, host_memory, psutil.swap_memory().total)
    try:
        plan = planner.plan(setup)
    except Exception as error:  # model code may fail on the meta device, and still train
        tell(logging.WARNING, f"Memory is not checked, because this model cannot be planned: {first_line(error)}")
        return

    if trains and (shortage := planner.shortage(setup)):
        advice = planner.advice(setup)
        is_trial = options.trainer.max_steps == 1  # which may end before Adam's state and the engine ever meet
        require(
            is_trial or not (shortage.is_certain and options.hardware.check_memory),
            f"This run does not fit: {shortage.text}.\n  {advice}\n  `omni plan` with the same options shows the "
            "parts. To try regardless, add --hardware.check_memory false.",
        )
        tell(logging.WARNING, f"This run may not fit: {shortage.text}.\n  {advice}")
    if plan.loading > host_memory:
        tell(
            logging.WARNING,
            f"Loading takes about {plan.loading / GB:.0f} GB of host memory, and {host_memory / GB:.0f} GB are "
            "allowed. If the run is killed, raise the limit, or load layer by layer with --trainer.strategy fsdp.",
        )
    if isinstance(module, GRPO) and plan.engine_share is not None and setup.given_share is None:
        share = _workable_share(plan, setup)
        module.vllm_settings = replace(module.vllm_settings, gpu_memory_utilization=share)
        tell(logging.INFO, f"vLLM gets {share:.2f} of each GPU, which is {share * setup.gpu_memory / GB:.1f} GB.")


def _setup(options: Any, module: PolicyModule, data: PromptDataModule, trainer: Trainer) -> Setup:
    device = trainer.strategy.root_device
    if device.type != "cuda":
        return read_setup(options, module, data, trainer.num_devices, gpu_memory=0, auto_engine="torch")
    torch.cuda.empty_cache()  # of the model that `omni eval` had before
    free, total = torch.cuda.mem_get_info(device)
    auto_engine = "vllm" if choice.is_vllm_installed(device) else "torch"
    setup = read_setup(options, module, data, trainer.num_devices, total, auto_engine)
    return replace(setup, gpu_occupied=total - free)


def _workable_share(plan: Plan, setup: Setup) -> float:
    """What is left; but in a run that goes on although too little is left, the least with which vLLM starts."""
    return min(math.ceil(round(100 * plan.phases["generate"]["engine"] / setup.gpu_memory, 6)) / 100, 1.0)
