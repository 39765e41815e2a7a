"""A model that only replies: on one device, and without a Trainer."""

import torch

from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.loading import load_model, starting_adapter
from omni.modules.policy.policy import Policy
from omni.modules.settings.lora import LoRASettings
from omni.modules.sharding.store import StoredCheckpoint
from omni.modules.training.startup.paths import check_against_own_forward


def best_device() -> torch.device:
    """The current GPU if there is one."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@torch.no_grad()
def load_for_replies(
    family: Family, lora: LoRASettings, device: torch.device, checkpoint: StoredCheckpoint | None = None
) -> Policy:
    """The model as a run with these settings begins with it, or as a `checkpoint` of that run has it."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    policy = Policy(family, load_model(family), dtype)
    policy.freeze(dtype)
    if lora.rank or starting_adapter(family):
        policy.add_adapters(lora)
    if checkpoint is not None:
        _restore(policy, checkpoint)
    policy.requires_grad_(False).to(device)
    check_against_own_forward(policy)
    return policy


def _restore(policy: Policy, checkpoint: StoredCheckpoint) -> None:
    """One weight at a time, so that no second copy of the model is held."""
    weights = dict(policy.named_parameters("policy"))
    for name, outline in checkpoint.outline["state_dict"].items():
        require(
            name in weights and weights[name].shape == outline.shape,
            f"The checkpoint's {name} has no place in {policy.family.path}. Use the model.name_or_path and model.lora "
            "of the run that wrote it.",
        )
        weights[name].copy_(checkpoint.weight(name))
