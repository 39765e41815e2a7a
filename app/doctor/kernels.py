"""Checks of the fast kernels against the plain ones, on the tiny model."""

from collections.abc import Mapping, Sequence

import torch

from omni.app.doctor.checks import Status, Verdict
from omni.modules.families.layers import Recurrent
from omni.modules.families.loading import FAMILIES, load_family, load_model
from omni.modules.policy.policy import Policy
from omni.modules.settings.policy import PolicySettings
from omni.modules.training.startup.backward import backward_faults, example_fault
from omni.modules.training.startup.choice import kernel_remedy
from omni.modules.training.startup.kernels import kernel_faults


def recurrent_kernels(fit_options: Sequence[str]) -> Verdict:
    """Whether the packages load that each shipped kind of recurrent layer needs on a GPU."""
    layers = _recurrent_classes()
    if torch.cuda.is_available():
        gaps = [
            f"{' and '.join(missing)} cannot be imported, so {layer.title} layers take a fallback that "
            f"{layer.fallback_cost}."
            for layer in layers
            if (missing := layer.missing_kernels())
        ]
        if gaps:
            return Verdict(Status.WARNING, f"{' '.join(gaps)} Run `make kernels`.")
        packages = dict.fromkeys(package for layer in layers for package in layer.kernel_packages)
        return Verdict(Status.OK, f"{', '.join(packages)} load.")
    for layer in layers:
        if layer.kernels_break_cpu and layer.missing_kernels() != list(layer.kernel_packages):
            return Verdict(
                Status.FAILED,
                f"The {layer.title} kernels are installed, and transformers calls them on a CPU too, where they fail. "
                f"Use a GPU, or uninstall {' and '.join(layer.kernel_packages)}.",
            )
    return Verdict(Status.NOT_CHECKED, "They run only on a GPU.")


def forward(fit_options: Sequence[str]) -> Verdict:
    policy = tiny_policy()
    faults = kernel_faults(policy, with_tower=True)
    return _verdict(policy, faults, "Fused attention and grouped experts match the plain path")


def backward(fit_options: Sequence[str]) -> Verdict:
    policy = tiny_policy()
    faults = backward_faults(policy)
    for layer in _recurrent_classes():  # the tiny model has only one kind
        if fault := example_fault(layer, policy):
            return Verdict(Status.FAILED, f"The {layer.title} kernels are faulty: {fault}. {kernel_remedy(layer)}.")
    agreement = "Gradients of recurrent layers, shared prompts and grouped experts match the plain path"
    return _verdict(policy, faults, agreement)


def tiny_policy() -> Policy:
    """The tiny model, on the device and in the precision that a run takes here."""
    on_gpu = torch.cuda.is_available()
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    family = load_family("builtin:tiny-omni", PolicySettings())
    policy = Policy(family, load_model(family), torch.bfloat16 if has_bf16 else torch.float32)
    return policy.to("cuda:0" if on_gpu else "cpu")


def _recurrent_classes() -> list[type[Recurrent]]:
    return list(dict.fromkeys(family.layers_class.recurrent_class for family in FAMILIES))


def _verdict(policy: Policy, faults: Mapping[str, str], agreement: str) -> Verdict:
    if faults:
        remedies = {
            "recurrent_kernels": kernel_remedy(policy.family.layers.recurrent_class),
            "share_prompts": "Set model.policy.share_prompts to never",
        }
        sentences = [
            f"{name} is faulty: {why}. {remedies.get(name, f'Set model.policy.{name} to false')}."
            for name, why in faults.items()
        ]
        return Verdict(Status.FAILED, " ".join(sentences))
    precision = str(policy.compute_dtype).removeprefix("torch.")
    if policy.device.type == "cuda":
        return Verdict(Status.OK, f"{agreement}, in {precision} on the first GPU.")
    return Verdict(Status.OK, f"{agreement}, in {precision} on the CPU. GPU kernels were not checked.")
