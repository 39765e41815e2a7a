"""Checks of the fast kernels against the plain ones, on the tiny model."""

from collections.abc import Mapping, Sequence

import torch

from omni.app.doctor.checks import Status, Verdict
from omni.modules.families.loading import load_family, load_model
from omni.modules.families.transformers_compat import missing_mamba_kernels
from omni.modules.policy.policy import Policy
from omni.modules.settings.policy import PolicySettings
from omni.modules.training.startup.backward import backward_faults
from omni.modules.training.startup.kernels import kernel_faults

_MAMBA_PACKAGES = 2
_REMEDIES = {
    "mamba_kernels": "Rebuild them with `make kernels`, or uninstall mamba-ssm and causal-conv1d",
    "share_prompts": "Set model.policy.share_prompts to never",
}


def mamba_kernels(fit_options: Sequence[str]) -> Verdict:
    missing = missing_mamba_kernels()
    if torch.cuda.is_available():
        if not missing:
            return Verdict(Status.OK, "mamba-ssm and causal-conv1d load.")
        return Verdict(
            Status.WARNING,
            f"{' and '.join(missing)} cannot be imported, so Mamba takes a slow fallback of about 4 GiB a layer. "
            "Run `make kernels`.",
        )
    if len(missing) < _MAMBA_PACKAGES:
        return Verdict(
            Status.FAILED,
            "They are installed, and transformers calls them on a CPU too, where they fail. Use a GPU, or uninstall "
            "mamba-ssm and causal-conv1d.",
        )
    return Verdict(Status.NOT_CHECKED, "They run only on a GPU.")


def forward(fit_options: Sequence[str]) -> Verdict:
    policy = tiny_policy()
    faults = kernel_faults(policy, with_tower=True)
    return _verdict(policy, faults, "Fused attention and grouped experts match the plain path")


def backward(fit_options: Sequence[str]) -> Verdict:
    policy = tiny_policy()
    faults = backward_faults(policy)
    return _verdict(policy, faults, "Gradients of Mamba, shared prompts and grouped experts match the plain path")


def tiny_policy() -> Policy:
    """The tiny model, on the device and in the precision that a run takes here."""
    on_gpu = torch.cuda.is_available()
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    family = load_family("builtin:tiny-omni", PolicySettings())
    policy = Policy(family, load_model(family), torch.bfloat16 if has_bf16 else torch.float32)
    return policy.to("cuda:0" if on_gpu else "cpu")


def _verdict(policy: Policy, faults: Mapping[str, str], agreement: str) -> Verdict:
    if faults:
        sentences = [
            f"{name} is faulty: {why}. {_REMEDIES.get(name, f'Set model.policy.{name} to false')}."
            for name, why in faults.items()
        ]
        return Verdict(Status.FAILED, " ".join(sentences))
    precision = str(policy.compute_dtype).removeprefix("torch.")
    if policy.device.type == "cuda":
        return Verdict(Status.OK, f"{agreement}, in {precision} on the first GPU.")
    return Verdict(Status.OK, f"{agreement}, in {precision} on the CPU. GPU kernels were not checked.")
