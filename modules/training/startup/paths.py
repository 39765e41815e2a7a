"""Start-up comparisons of the fast paths with the plain ones, on the hardware and the model at hand."""

import math
from collections.abc import Sequence
from dataclasses import replace

import PIL.Image
import torch
from torch import nn

from omni.modules.encoding.encoder import Encoder
from omni.modules.errors import OmniError, first_line
from omni.modules.families.support import on_trial, unsupported
from omni.modules.policy.batching import packed_batch, plain_batch, shared_batch
from omni.modules.policy.policy import Policy
from omni.modules.policy.shared_prompt import Trial
from omni.modules.training.startup.faults import MEDIAN_BOUND as MEDIAN_BOUND  # programs import it from here
from omni.modules.training.startup.faults import attempt, median_fault
from omni.modules.training.startup.own_forward import Comparison, compare_forward
from omni.modules.types.prompts import Image, Message
from omni.modules.types.samples import MicroBatch, Sample


@torch.no_grad()
def shared_prompt_fault(policy: Policy, samples: Sequence[Sample]) -> str | None:
    """Why the shared-prompt path cannot be trusted for these samples of one group, or None."""
    return _fault_against_plain_path(policy, shared_batch(samples))


@torch.no_grad()
def packing_fault(policy: Policy, tokens: list[int]) -> str | None:
    """Why samples cannot be packed end to end, or None. It is tried on short ones, cut from `tokens`."""
    samples = [policy.text_sample(tokens[start : start + 6]) for start in range(0, min(len(tokens), 24) - 5, 6)]
    return _fault_against_plain_path(policy, packed_batch([], samples), plain_batch(samples))


def _fault_against_plain_path(policy: Policy, batch: MicroBatch, as_rows: MicroBatch | None = None) -> str | None:
    rows = [as_rows] if as_rows else [plain_batch([sample]) for sample in batch.samples]
    team = policy.team if batch.tokens.ids.shape[1] > policy.pass_budget else None  # it might not fit one rank
    batch, *rows = (replace(each, is_split=team is not None) for each in (batch, *rows))
    plain = torch.cat([policy(row) for row in rows])
    # Each first token is predicted by the prompt alone, and would agree even if no response saw its prompt.
    continues = torch.cat([torch.arange(sample.target_count) > 0 for sample in batch.samples]).to(plain.device)

    def compare() -> str | None:
        found = policy(batch)
        if team is not None and not team.is_first:
            return None
        differences = (found - plain)[continues].abs()
        return median_fault(differences, policy.compute_dtype, "its log-probs differ from the plain path's")

    # A rank that went on after an error would leave its team waiting.
    stop = "Try model.policy.share_prompts never: a split pass with a packed row has failed"
    return attempt(compare, stop_with=stop if team else None)


def min_sharing_saving(policy: Policy) -> float:
    """By what factor sharing must cut a group's tokens to be used."""
    if not policy.shares_prompts:
        return math.inf
    if policy.settings.share_prompts == "always":
        return 0.0
    layers = policy.family.layers
    return layers.recurrent_class.min_saving_on_gpu if layers.has_recurrent and policy.device.type == "cuda" else 1.05


@torch.no_grad()
def check_against_own_forward(policy: Policy, copies: Sequence[Policy] = ()) -> None:
    """Make the policy and its `copies` compute what the model's own forward pass does, or refuse the model.

    They take over a scale or a cap of the logits. A model that differs only in how it reads images may still get text.
    """
    family = policy.family
    model_type = family.config.model_type
    if model_type in family.tested_model_types:
        return
    if not isinstance(policy.head, nn.Linear):
        raise unsupported(model_type, "its output head is no linear layer")
    policy.image_fault = None
    with on_trial(family):
        comparison = _compare(policy, [Gradient()] if family.image_placeholder else [])
        if comparison.fault and family.image_placeholder:
            policy.image_fault = comparison.fault
            comparison = _compare(policy, [])
        if comparison.fault:
            raise unsupported(model_type, comparison.fault)
        obstacle = _attention_obstacle(policy)
    for each in (policy, *copies):
        each.logit_transform = comparison.transform
        if obstacle:
            each.stop_sharing_prompts(obstacle)
            each.splitting_obstacle = obstacle


def _attention_obstacle(policy: Policy) -> str | None:
    """What the layers give their attention that packed rows and the torch engine's shared keys would leave out."""
    if not policy.can_share_prompts:
        return None
    trial = Trial()
    tokens = policy.filler().tokens
    mask = torch.ones_like(tokens.ids, device=policy.device)
    policy.hidden_states(tokens, use_cache=False, attention_mask=mask, trial=trial)
    return trial.obstacle


def _compare(policy: Policy, images: Sequence[Image]) -> Comparison:
    family = policy.family
    messages = (Message("user", (*images, "Describe what you see in a few words.")),)
    compute_dtype = policy.compute_dtype
    policy.compute_in(policy.decoder.get_input_embeddings().weight.dtype)  # no more rounding than the weights have
    try:
        encoded = Encoder(policy, context_length=1 << 30, max_new_tokens=1).encode(messages)
        assert encoded is not None
        return compare_forward(policy, encoded, family.own_inputs(encoded, [image.load() for image in images]))
    except OmniError as error:  # the prompt is Omni's own, so no row of the user's is at fault
        if family.settings.family is not None:
            raise
        raise unsupported(family.config.model_type, f"a trial pass fails ({first_line(error)[:200]})") from error
    finally:
        policy.compute_in(compute_dtype)


class Gradient(Image):
    """A radial gradient, for comparisons that need some image."""

    name = "gradient"

    def digest(self) -> str:
        return self.name

    def size(self) -> tuple[int, int]:
        return 256, 256

    def load(self) -> PIL.Image.Image:
        return PIL.Image.radial_gradient("L").convert("RGB")
