"""Attention over a packed row, in which samples lie end to end and many responses may continue one prompt.

The decoder gets one packed row (`batching.packed_batch`) and a `branches` argument. Layers that treat each token
alone need nothing more. Attention, and a family's `Mamba`, fan the prompt's keys or state out inside their own
call, so no state lives between blocks, and activation checkpointing and sharding see an ordinary forward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from omni.modules.families.branches import strip_padding, unpack
from omni.modules.families.layers import Layers
from omni.modules.policy.shared_keys import SharedKeys
from omni.modules.types.samples import Branches

ATTENTION = "omni_branching_sdpa"


def enable_shared_prompts(decoder: Any, layers: Layers) -> bool:
    """Teach `decoder` the `branches` and `shared_keys` arguments. False if it has a layer that would ignore them."""
    if not (layers.can_branch(decoder) and decoder._supports_sdpa and decoder._can_set_attn_implementation()):
        return False
    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, sdpa_mask)
    decoder.config._attn_implementation = ATTENTION
    return True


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
    streams = [unpack(states[0].transpose(0, 1).to(value.dtype), branches) for states in (query, key, value)]
    for (group, q, branch_q), (_, k, branch_k), (_, v, branch_v) in zip(*streams, strict=True):
        if group.prompt:
            outputs.append(_attend(q[None], k[None], v[None], kwargs.get("scaling"))[0])
        if branch_q is None or branch_k is None or branch_v is None:
            continue
        if group.prompt:
            branch_k = torch.cat([k.expand(len(branch_k), -1, -1, -1), branch_k], dim=1)
            branch_v = torch.cat([v.expand(len(branch_v), -1, -1, -1), branch_v], dim=1)
        outputs.append(strip_padding(_attend(branch_q, branch_k, branch_v, kwargs.get("scaling")), group))
    return torch.cat(outputs)[None], None


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention over [B, L, heads, width], where the queries are the last of the keys."""
    mask = causal_lower_right(query.shape[1], key.shape[1])
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)
