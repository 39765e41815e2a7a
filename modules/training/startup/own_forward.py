"""Compares a pass of the policy with the model's own, layer by layer, in a way that precision has no part in.

Both passes run in the same dtype, and each layer of the second is made to return what it returned in the first. So
rounding cannot add up, and what a layer is given must agree almost exactly: hidden states, positions and masks.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from omni.modules.families.transformers_compat import decoder_blocks
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.head import LogitTransform
from omni.modules.policy.logit_trial import TRIAL_LOGITS, fitted_transform, head_transforms
from omni.modules.policy.policy import Policy
from omni.modules.policy.shared_prompt import Window
from omni.modules.types.rollouts import Encoded
from omni.modules.types.samples import Sample

_BOUND = 0.01  # on a token's error, relative to its norm. Rounding once to bf16 changes it by 0.004 at most.

Inputs = dict[str, Tensor]  # what one layer was given, by argument


@dataclass(frozen=True)
class Comparison:
    """What the model's own forward pass does beyond embedding, decoding and projecting."""

    transform: LogitTransform
    fault: str | None  # what else it does, which the policy cannot


def compare_forward(policy: Policy, prompt: Encoded, own_inputs: Mapping[str, Tensor]) -> Comparison:
    """Run `prompt` through the policy, and `own_inputs` through the model. All ranks must call this."""
    own: list[Inputs] = []
    outputs: list[Any] = []
    projected: list[Tensor] = []
    trial = torch.tensor(TRIAL_LOGITS).repeat(policy.head.out_features)[: policy.head.out_features]

    def swap_logits(_module: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
        projected.append(logits[0, -1].float().cpu())
        return trial.to(logits.device, copy=True)[None, None]

    def keep_output(_module: nn.Module, _inputs: Any, output: Any) -> None:
        outputs.append(tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), output))

    def repeat_output(_module: nn.Module, _inputs: Any, _output: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(policy.device), outputs.pop(0)) if outputs else None

    inputs = {name: value.to(policy.device) for name, value in own_inputs.items()}
    with (
        _watched(policy, own, keep_output, len(prompt)),
        policy.head.register_forward_hook(swap_logits),
        policy.autocast(),
        policy.attention_kernels(),
    ):
        final = policy.model(**inputs).logits[0, -1].float().cpu()
    if own_inputs["input_ids"].numel() != len(prompt):
        return Comparison(LogitTransform(), "its processor builds another prompt than Omni does")

    ours: list[Inputs] = []
    tokens = plain_batch([Sample.of_response(prompt, torch.zeros(1, dtype=torch.long))]).tokens
    with _watched(policy, ours, repeat_output, len(prompt)):
        mask = torch.ones_like(tokens.ids, device=policy.device)
        hidden = policy.hidden_states(tokens, use_cache=False, attention_mask=mask)
    logits = policy.head(hidden[0, -1].to(policy.head.weight.dtype)).float().cpu()

    # A model that reads its head's weight directly has given its real logits.
    transform = fitted_transform(final) if projected else LogitTransform()
    factor, _ = head_transforms(policy.model, policy.decoder, policy.head)
    fault = _layer_fault(own, ours, len(prompt))
    if not fault and not _agree(projected[0] if projected else final, factor * logits):
        fault = "it changes the hidden states on their way to the output head"
    if not fault and projected and not _follows(transform, trial, final):
        fault = "it changes the logits by more than a scale and a cap"
    return Comparison(transform.after_scaling(factor), fault)


@contextmanager
def _watched(policy: Policy, seen: list[Inputs], after: Any, length: int) -> Iterator[None]:
    """Note in `seen` what each layer is given, and call the hook `after` with what it returns."""

    def as_mask(window: Window) -> Tensor:
        return _visible(window.causal, length).triu(1 - window.size)[None, None]

    def before(_module: nn.Module, args: Any, kwargs: Any) -> None:
        leaves = tree_leaves_with_path(tree_map_only(Window, as_mask, (args, kwargs)))
        seen.append({keystr(path): leaf.to("cpu", copy=True) for path, leaf in leaves if isinstance(leaf, Tensor)})

    with ExitStack() as hooks:
        for block in decoder_blocks(policy.decoder):
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(after))
        yield


def _layer_fault(own: list[Inputs], ours: list[Inputs], length: int) -> str | None:
    if len(own) != len(ours):
        return "it runs other layers than Omni does"
    for wanted, given in zip(own, ours, strict=True):
        for name in wanted | given:
            first = wanted.get(name)
            second = given.get(name)
            either = wanted[name] if first is not None else given[name]
            if either.ndim == 4 and either.shape[1:] == (1, length, length):
                if not torch.equal(_visible(first, length), _visible(second, length)):
                    return "its attention mask is not the causal one"
            elif either.is_floating_point() and length in either.shape and not _agree(first, second):
                return "its layers get other embeddings or positions than Omni gives them"
    return None


def _visible(mask: Tensor | None, length: int) -> Tensor:
    """Which tokens each token attends to. A mask that is added to the scores hides a token by a huge penalty."""
    if mask is None:
        return torch.ones(length, length, dtype=torch.bool).tril()
    return mask[0, 0] > -1e4 if mask.is_floating_point() else mask[0, 0].bool()


def _agree(wanted: Tensor | None, found: Tensor | None) -> bool:
    if wanted is None or found is None or wanted.shape[-1] != found.shape[-1]:
        return False
    error = (wanted.float() - found.float()).norm(dim=-1)
    return bool((error <= _BOUND * wanted.float().norm(dim=-1)).all())


def _follows(transform: LogitTransform, trial: Tensor, final: Tensor) -> bool:
    return final.shape == trial.shape and torch.allclose(transform.apply(trial.clone()), final, rtol=1e-4, atol=0)
