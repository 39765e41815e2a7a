"""Layers that let many responses continue one prompt, with gradients.

The decoder gets one packed row (`batching.shared_batch`) and a `branches` argument. Layers that treat each token
alone need nothing more. Attention and Mamba fan the prompt's keys or state out to its responses inside their own
call, so no state lives between blocks, and activation checkpointing and sharding see an ordinary forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

from omni.modules.families.transformers_compat import MambaState
from omni.modules.policy.shared_keys import SharedKeys
from omni.modules.types.samples import Branches

ATTENTION = "omni_branching_sdpa"


def enable_shared_prompts(decoder: Any) -> bool:
    """Teach `decoder` the `branches` and `shared_keys` arguments. False if it has a layer that would ignore them."""
    config = decoder.config
    layer_types = set(getattr(config, "layer_types", None) or ["full_attention"])
    if config.model_type == "nemotron_h":
        layer_types -= {"linear_attention", "moe", "mlp"}
    elif decoder._is_stateful:
        return False
    windowed = getattr(config, "sliding_window", None) and not getattr(config, "layer_types", None)
    if layer_types - {"full_attention"} or windowed or not decoder._supports_sdpa:
        return False
    if not decoder._can_set_attn_implementation():
        return False
    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, sdpa_mask)
    config._attn_implementation = ATTENTION
    for module in decoder.modules():
        if type(module) is NemotronHMamba2Mixer:
            module.__class__ = BranchingMamba
    return True


class BranchingMamba(NemotronHMamba2Mixer):
    def forward(self, hidden_states: Tensor, branches: Sequence[Branches] | None = None, **kwargs: Any) -> Tensor:
        mix: Callable[..., Tensor] = super().forward
        kwargs.pop("shared_keys", None)  # the fused kernels would get it
        if branches is None:
            return mix(hidden_states, **kwargs)
        outputs = []
        for group, prompt, responses in _unpack(hidden_states[0], branches):
            state = MambaState(self.layer_idx)
            outputs.append(mix(prompt[None], cache_params=state)[0])
            if responses is not None:
                # A single token would take the decoding kernel, which has no backward pass.
                responses = pad(responses, (0, 0, 0, 1)) if responses.shape[1] == 1 else responses
                outputs += _strip_padding(mix(responses, cache_params=state.fan_out(len(responses))), group)
        return torch.cat(outputs)[None]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    branches: Sequence[Branches] | None = None,
    shared_keys: SharedKeys | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[1, heads, L, width] in, [1, L, heads, width] out, as transformers' attention functions do."""
    if shared_keys is not None:
        if shared_keys.has_prompts(module.layer_idx):
            return shared_keys.attend(module.layer_idx, query, key, value, kwargs.get("scaling")), None
        shared_keys.add_prompts(module.layer_idx, key, value)
    if branches is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    outputs = []
    # Rotary embeddings leave queries and keys in float32 under autocast, which the masked kernels do not convert.
    streams = [_unpack(states[0].transpose(0, 1).to(value.dtype), branches) for states in (query, key, value)]
    for (group, q, branch_q), (_, k, branch_k), (_, v, branch_v) in zip(*streams, strict=True):
        outputs.append(_attend(q[None], k[None], v[None], kwargs.get("scaling"))[0])
        if branch_q is not None and branch_k is not None and branch_v is not None:
            keys = torch.cat([k.expand(len(branch_k), -1, -1, -1), branch_k], dim=1)
            values = torch.cat([v.expand(len(branch_v), -1, -1, -1), branch_v], dim=1)
            outputs += _strip_padding(_attend(branch_q, keys, values, kwargs.get("scaling")), group)
    return torch.cat(outputs)[None], None


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention over [B, L, heads, width], where the queries are the last of the keys."""
    mask = causal_lower_right(query.shape[1], key.shape[1])
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)


def _unpack(row: Tensor, branches: Sequence[Branches]) -> Iterator[tuple[Branches, Tensor, Tensor | None]]:
    """For each group in `row` [L, ...]: its prompt [P, ...] and its right-padded responses [G, R, ...]."""
    pieces = iter(row.split([length for group in branches for length in (group.prompt, *group.responses)]))
    for group in branches:
        prompt = next(pieces)
        responses = [next(pieces) for _ in group.responses]
        yield group, prompt, pad_sequence(responses, batch_first=True) if responses else None


def _strip_padding(responses: Tensor, group: Branches) -> list[Tensor]:
    return [row[:length] for row, length in zip(responses.unbind(), group.responses, strict=True)]
