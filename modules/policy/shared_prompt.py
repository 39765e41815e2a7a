"""The attention function that a decoder gets. It takes packed rows, in which many responses may continue one prompt.

The decoder gets one packed row (`batching.packed_batch`) and a `branches` argument. Layers that treat each token
alone need nothing more. Attention, and a family's `Recurrent`, fan the prompt's keys or state out inside their own
call, so no state lives between blocks, and activation checkpointing and sharding see an ordinary forward pass.

Under context parallelism it also gets `split`, and attends over the whole row with this rank's share of the heads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from omni.modules.distributed.context import Split
from omni.modules.families.layers import Layers
from omni.modules.families.layers.attention import Spans, attention_obstacle
from omni.modules.families.layers.branches import strip_padding, unpack
from omni.modules.policy.attention import Rule, attend
from omni.modules.policy.shared_keys import SharedKeys
from omni.modules.types.samples import Branches

ATTENTION = "omni_branching_sdpa"

# Arguments of an attention function that a `Rule` holds, or that its mask repeats.
_IMPLEMENTED = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
# Arguments that a layer only hands on.
_PASSING = {"position_ids", "position_embeddings", "cache_position", "use_cache", "return_dict", "routes"}


@dataclass(frozen=True, eq=False)
class Window:
    """What a layer with a sliding window gets in place of a length x length mask."""

    size: int
    causal: Tensor | None  # the mask without the window; None if no token is padding


class Trial:
    """Given to a pass without padding as `trial`, it finds what packed rows and shared keys would leave out."""

    def __init__(self) -> None:
        self._layers: list[nn.Module] = []  # one for each call
        self._unknown: set[str] = set()

    def note(self, layer: nn.Module, mask: Tensor | None, arguments: Mapping[str, Any]) -> None:
        self._layers.append(layer)
        given = {name for name, value in arguments.items() if isinstance(value, Tensor) or value}
        self._unknown |= {f"`{name}`" for name in given - _IMPLEMENTED - _PASSING}
        if mask is not None or arguments.get("is_causal", getattr(layer, "is_causal", True)) is False:
            self._unknown.add("a mask of its own")

    @property
    def obstacle(self) -> str | None:
        if not self._layers:
            return "its layers do not tell their attention where packed samples end"
        if len(set(self._layers)) < len(self._layers):
            return "one of its layers attends several times"
        if self._unknown:
            return f"its attention takes {' and '.join(sorted(self._unknown))}, which packed samples cannot"
        return None


def enable_shared_prompts(decoder: Any, layers: Layers) -> str | None:
    """Teach `decoder` the arguments `branches`, `shared_keys`, `spans` and `split`, or say why it cannot."""
    if obstacle := _obstacle(decoder, layers):
        if getattr(decoder.config, "attn_logit_softcapping", None):  # which transformers' fused attention leaves out
            decoder.config._attn_implementation = "eager"
        return obstacle
    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, _mask)
    decoder.config._attn_implementation = ATTENTION
    return None


def _obstacle(decoder: Any, layers: Layers) -> str | None:
    if not layers.can_branch(decoder):
        return attention_obstacle(decoder.config) or "its layers carry a state from token to token"
    # transformers has no fused attention for a model with sinks, but Omni has.
    has_sinks = any(name.endswith(".sinks") for name, _ in decoder.named_parameters())
    if not ((decoder._supports_sdpa or has_sinks) and decoder._can_set_attn_implementation()):
        return "its code computes attention in a way of its own"
    return None


def _mask(**arguments: Any) -> Window | Tensor | None:
    """transformers' mask for fused attention. It allows a skip only if the model has added nothing to the mask."""
    size = arguments.get("local_size")
    ends_together = arguments["q_offset"] + arguments["q_length"] == arguments["kv_offset"] + arguments["kv_length"]
    if size is None or not arguments.get("allow_is_causal_skip") or not ends_together:
        return sdpa_mask(**arguments)
    return Window(size, sdpa_mask(**arguments | {"mask_function": causal_mask_function, "local_size": None}))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | Tensor | None,
    branches: Sequence[Branches] | None = None,
    shared_keys: SharedKeys | None = None,
    spans: Spans | None = None,
    split: Split | None = None,
    trial: Trial | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[B, heads, L, width] in, [B, L, heads, width] out, as transformers' attention functions do."""
    window = attention_mask.size if isinstance(attention_mask, Window) else None
    mask = attention_mask.causal if isinstance(attention_mask, Window) else attention_mask
    if trial is not None:
        trial.note(module, mask, kwargs)
    if spans is not None and window is None and not spans.in_full_attention:
        spans = None
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    rule = Rule(scale, window, kwargs.get("softcap"), kwargs.get("s_aux"), spans.longest if spans else 0)
    if shared_keys is not None:
        if shared_keys.has_prompts(module.layer_idx):
            return shared_keys.attend(module.layer_idx, query, key, value, rule), None
        shared_keys.add_prompts(module.layer_idx, key, value, window)
    if branches is None and split is None and rule.is_ordinary:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    # Rotary embeddings leave queries and keys in float32 under autocast, which the masked kernels do not convert.
    query, key = (states.to(value.dtype) for states in (query, key))
    ahead = spans.ahead if spans else None
    heads = split.heads(query.shape[1], key.shape[1]) if split else None
    assert heads is None or mask is None, "a split row takes no mask of the model's own"
    if heads and rule.sinks is not None:
        rule = replace(rule, sinks=heads.own(rule.sinks))

    def on_whole_rows(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if branches is None:
            return attend(query, key, value, rule, mask, ahead).transpose(1, 2).contiguous()
        return _attend_to_branches(query, key, value, rule, ahead, branches)

    return heads.attend(on_whole_rows, query, key, value) if heads else on_whole_rows(query, key, value), None


def _attend_to_branches(
    query: Tensor, key: Tensor, value: Tensor, rule: Rule, ahead: Tensor | None, branches: Sequence[Branches]
) -> Tensor:
    """[1, heads, L, width] in, [1, L, heads, width] out."""

    def run(q: Tensor, k: Tensor, v: Tensor, own_ahead: Tensor | None) -> Tensor:
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), rule, ahead=own_ahead).transpose(1, 2)

    outputs = []
    streams = [unpack(states[0].transpose(0, 1), branches) for states in (query, key, value)]
    aheads = None if ahead is None else unpack(ahead[0], branches)
    for (group, q, branch_q), (_, k, branch_k), (_, v, branch_v) in zip(*streams, strict=True):
        _, prompt_ahead, branch_ahead = (group, None, None) if aheads is None else next(aheads)
        if group.prompt:
            outputs.append(run(q[None], k[None], v[None], None if prompt_ahead is None else prompt_ahead[None])[0])
        if branch_q is None or branch_k is None or branch_v is None:
            continue
        if group.prompt:
            seen = slice(None if rule.window is None else -rule.window, None)
            branch_k = torch.cat([k[seen].expand(len(branch_k), -1, -1, -1), branch_k], dim=1)
            branch_v = torch.cat([v[seen].expand(len(branch_v), -1, -1, -1), branch_v], dim=1)
        outputs.append(strip_padding(run(branch_q, branch_k, branch_v, branch_ahead), group))
    return torch.cat(outputs)[None]
