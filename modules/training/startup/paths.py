"""Start-up comparisons of the fast paths with the plain ones, on the hardware and the model at hand."""

import math
from collections.abc import Sequence

import PIL.Image
import torch

from omni.modules.encoding.encoder import Encoder
from omni.modules.errors import require
from omni.modules.policy.batching import plain_batch, shared_batch
from omni.modules.policy.policy import Policy
from omni.modules.training.startup.faults import MEDIAN_BOUND, attempt, median_fault
from omni.modules.types.prompts import Image, Message
from omni.modules.types.samples import Sample


@torch.no_grad()
def shared_prompt_fault(policy: Policy, samples: Sequence[Sample]) -> str | None:
    """Why the shared-prompt path cannot be trusted for these samples of one group, or None."""
    plain = torch.cat([policy(plain_batch([sample])) for sample in samples])
    # Each first token is predicted by the prompt alone, and would agree even if no response saw its prompt.
    continues = torch.cat([torch.arange(sample.target_count) > 0 for sample in samples]).to(plain.device)

    def compare() -> str | None:
        differences = (policy(shared_batch(samples)) - plain)[continues].abs()
        return median_fault(differences, policy.compute_dtype, "its log-probs differ from the plain path's")

    return attempt(compare)


def min_sharing_saving(policy: Policy) -> float:
    """By what factor sharing must cut a group's tokens to be used."""
    if not policy.shares_prompts:
        return math.inf
    if policy.settings.share_prompts == "always":
        return 0.0
    # On a GPU, sharing gives up Mamba's fully fused kernel.
    return 1.5 if policy.family.layers.has_mamba and policy.device.type == "cuda" else 1.05


@torch.no_grad()
def check_against_own_forward(policy: Policy) -> None:
    """Refuse a model that does more than embed, decode and project, which the policy would silently leave out."""
    family = policy.family
    if family.config.model_type in family.tested_model_types:
        return
    images = [Gradient()] if family.image_placeholder else []
    messages = (Message("user", (*images, "Describe what you see in a few words.")),)
    encoded = Encoder(policy, context_length=1 << 30, max_new_tokens=1).encode(messages)
    assert encoded is not None
    inputs = family.own_inputs(encoded, [image.load() for image in images])
    with policy.attention_kernels():
        own = policy.model(**{name: value.to(policy.device) for name, value in inputs.items()}).logits[0, -1].float()
    tokens = plain_batch([Sample.of_response(encoded, torch.zeros(1, dtype=torch.long))]).tokens
    ours = policy.head(policy.hidden_states(tokens, use_cache=False)[0, -1].to(policy.head.weight.dtype)).float()
    difference = float((own.log_softmax(-1) - ours.log_softmax(-1)).abs().median())
    require(
        difference <= MEDIAN_BOUND[policy.compute_dtype],
        f"Models of type {family.config.model_type} are not supported: their forward pass does something that Omni's "
        f"does not (scaled or capped logits, or a special image mask), and log-probs differ by {difference:.2g}. "
        "Choose another model.",
    )


class Gradient(Image):
    """A radial gradient, for comparisons that need some image."""

    name = "gradient"

    def digest(self) -> str:
        return self.name

    def size(self) -> tuple[int, int]:
        return 256, 256

    def load(self) -> PIL.Image.Image:
        return PIL.Image.radial_gradient("L").convert("RGB")
