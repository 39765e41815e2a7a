"""Decides, as a run starts, which fast kernels it may use. All ranks must decide alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from omni.modules.distributed.context import Split, Team
from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.layers import Recurrent
from omni.modules.families.support import on_trial
from omni.modules.policy.policy import Policy, attention_table_bytes
from omni.modules.training.startup.backward import backward_faults
from omni.modules.training.startup.faults import attempt
from omni.modules.training.startup.kernels import PLAIN, PROSE, kernel_faults
from omni.modules.training.startup.paths import packing_fault
from omni.modules.types import Arguments
from omni.modules.types.samples import Branches

Warn = Callable[[str], None]


def prepare_recurrent_kernels(
    family: Family, device: torch.device, dtype: torch.dtype, warn: Warn, team: Team | None = None
) -> None:
    """Before the model loads: refuse kernels that cannot run here, warn of missing ones, and tune the others."""
    if not family.layers.has_recurrent:
        return
    layer = family.layers.recurrent_class
    missing = layer.missing_kernels()
    has_some = len(missing) < len(layer.kernel_packages)
    if device.type != "cuda":
        require(
            not (has_some and layer.kernels_break_cpu),
            f"{' or '.join(layer.kernel_packages)} is installed, and transformers calls their CUDA kernels even on a "
            "CPU. Run on the GPU, or uninstall them.",
        )
        return
    if missing:
        warn(
            f"The fused {layer.title} kernels are missing ({', '.join(missing)}). The fallback {layer.fallback_cost}. "
            "`make kernels` builds them, and `omni doctor` says what it needs."
        )
    if has_some:
        fault = attempt(lambda: _tune_recurrent_kernels(family, device, dtype, team))
        require(
            not fault, f"A trial of the fused {layer.title} kernels failed, because {fault}\n{kernel_remedy(layer)}."
        )


def kernel_remedy(layer: type[Recurrent]) -> str:
    """What to do about faulty kernels of such a layer."""
    packages = " and ".join(layer.kernel_packages) or "its kernels"
    return f"Install {packages} again with `make kernels`, or uninstall them to train more slowly"


def drop_faulty_kernels(policies: Sequence[Policy], trains: bool, ranks: Ranks, warn: Warn) -> None:
    """Compare the first policy's kernels with their plain forms, and switch off in all what any rank finds wrong."""
    policy = policies[0]
    on_gpu = policy.device.type != "cpu"  # the tests cover the CPU's kernels, where a tower can take a minute

    @on_trial(policy.family)  # these are the model's first passes
    def own_faults() -> dict[str, str]:
        faults = (backward_faults(policy) if trains else {}) | kernel_faults(policy, on_gpu)
        if policy.shares_prompts and (fault := _packing_fault(policy)):
            faults.setdefault("share_prompts", fault)
        return faults

    found = ranks.gather(own_faults)
    faults = {name: fault for own in found for name, fault in own.items()}
    layer = policy.family.layers.recurrent_class
    require(
        "recurrent_kernels" not in faults,
        f"The backward pass of the {layer.title} layers is wrong on this machine: {faults.get('recurrent_kernels')}. "
        f"No update was made. {kernel_remedy(layer)}.",
    )
    for name, fault in faults.items():
        warn(f"model.policy.{name} is switched off, because {fault}. That costs time and memory.")
        for each in policies:
            if name == "share_prompts":
                each.stop_sharing_prompts(fault)
            else:
                each.use_kernels(replace(each.kernels, **{name: False}))
    if on_gpu and not policy.fuses_attention:
        _warn_of_plain_attention(policy, warn)


def _packing_fault(policy: Policy) -> str | None:
    """Found with the plain kernels, so that a fault of theirs is not laid on packing."""
    in_use = policy.kernels
    policy.use_kernels(PLAIN)
    try:
        return packing_fault(policy, policy.family.tokenize(PROSE))
    finally:
        policy.use_kernels(in_use)


def _tune_recurrent_kernels(family: Family, device: torch.device, dtype: torch.dtype, team: Team | None) -> None:
    """Run a recurrent layer's plain, packed and shared paths, forward and backward, on a whole micro-batch.

    Triton times its candidates at a kernel's first call, and keeps the winner for every length. The model's own first
    pass has two tokens, where it would measure nothing but the launches. A split row has fewer heads on each rank, for
    which some kernels are tuned anew.
    """
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([device]):
        mixer = family.layers.random_recurrent(device)
        quarter = max(family.settings.pass_budget(team.size if team else 1) // 4, 2)
        hidden = torch.randn(1, 4 * quarter, mixer.hidden_size, device=device, requires_grad=True)
        calls: list[Arguments] = [{"branches": branches} for branches in _layouts(quarter)]
        if team is not None:
            split = Split(team, 4 * quarter * team.size)
            calls += [{"branches": branches, "split": split} for branches in _layouts(quarter * team.size)]
        for arguments in calls:
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                output = mixer(hidden, **arguments)
            with torch.autocast(device.type, enabled=False):
                output.sum().backward()


def _layouts(quarter: int) -> list[list[Branches] | None]:
    """A row of four quarters: as one sample, as two packed ones, and as a prompt with two responses."""
    return [None, [Branches(0, (2 * quarter,) * 2)], [Branches(2 * quarter, (quarter, quarter))]]


def _warn_of_plain_attention(policy: Policy, warn: Warn) -> None:
    length = policy.settings.context_length
    heads = getattr(policy.decoder.config, "num_attention_heads", 0)
    needed = 3 * attention_table_bytes(heads, length, length)  # a backward pass holds three tables at once
    warn(
        f"Attention is not fused in this run, so one layer needs about {needed / 1e9:.1f} GB at {length} tokens. "
        "If memory runs out, lower model.policy.context_length."
    )
