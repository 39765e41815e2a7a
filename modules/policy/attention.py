"""Causal attention with what some models add to it: a sliding window, capped scores, sinks and image spans.

No table of scores covers all queries at once. Fused kernels take a block of queries with the keys that it can see.
Capped scores have no such kernel, so they are computed in blocks, and again in the backward pass.

Shapes: B rows, H heads, Q queries, K keys, D their width. The queries are the last of the keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

_BLOCK = 1024  # queries that share one mask
_MOST_SCORES = 1 << 27  # in one table of capped scores: 0.5 GB in float32
_WIDEST_FLASH = 256  # only flash attention lets heads share their keys, and it takes no wider heads
_ALIGNMENT = 8  # fused kernels take widths that are multiples of this


@dataclass(frozen=True, eq=False)
class Rule:
    """How one layer weighs its keys."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    cap: float | None = None  # scores are bent to stay within it
    sinks: Tensor | None = None  # [H]: the score of one more key, whose value is zero
    reach: int = 0  # no query sees more keys after its own than this

    @property
    def is_ordinary(self) -> bool:
        return self.window is None and self.cap is None and self.sinks is None and not self.reach

    def weights(self, scores: Tensor, is_visible: Tensor | None = None) -> Tensor:
        """The weight of each key, for scaled float32 `scores` [B, H, Q, K]."""
        if self.cap is not None:
            scores = (scores / self.cap).tanh() * self.cap
        if is_visible is not None:  # a finite number, since a query that is padding sees no key
            scores = scores.masked_fill(~is_visible, torch.finfo(scores.dtype).min)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([sinks, scores], dim=-1).softmax(-1)[..., 1:]


def attend(
    query: Tensor, key: Tensor, value: Tensor, rule: Rule, mask: Tensor | None = None, ahead: Tensor | None = None
) -> Tensor:
    """[B, H, Q, D] for queries of that shape, and keys and values [B, H or fewer, K, D].

    Args:
        mask: [B, 1, Q, K], the keys that each query sees. None: all up to its own.
        ahead: [B, Q], how many keys after its own each query sees as well.
    """
    queries = query.shape[2]
    keys = key.shape[2]
    has_window = rule.window is not None and rule.window < keys
    if rule.cap is None and mask is None and ahead is None and not has_window:
        return _fused(query, key, value, None, rule)
    block = _BLOCK
    run: Callable[..., Tensor] = _fused
    if rule.cap is not None:
        block = min(block, max(_MOST_SCORES // (query.shape[0] * query.shape[1] * keys), 1))
        recomputed = partial(checkpoint, _capped, use_reentrant=False, preserve_rng_state=False)
        run = recomputed if torch.is_grad_enabled() else _capped
    outputs = []
    for start, part in zip(range(0, queries, block), query.split(block, dim=2), strict=True):
        rows = slice(start, start + part.shape[2])
        own = range(keys - queries + rows.start, keys - queries + rows.stop)  # the places of their own keys
        first = 0 if rule.window is None else max(own.start - rule.window + 1, 0)
        # A given mask may show any later key.
        seen = slice(first, keys if mask is not None else min(own.stop + rule.reach, keys))
        given = None if mask is None else mask[:, :, rows, seen]
        is_visible = _visible(own, seen, rule, given, None if ahead is None else ahead[:, rows], query.device)
        outputs.append(run(part, key[:, :, seen], value[:, :, seen], is_visible, rule))
    return torch.cat(outputs, dim=2)


def _visible(
    own: range, seen: slice, rule: Rule, given: Tensor | None, ahead: Tensor | None, device: torch.device
) -> Tensor:
    """[B or 1, 1, queries, keys]: which of the `seen` keys the queries at the places `own` attend to."""
    query_places = torch.arange(own.start, own.stop, device=device)
    key_places = torch.arange(seen.start, seen.stop, device=device)
    back = query_places[:, None] - key_places
    is_visible = (back >= 0)[None, None] if given is None else given
    if ahead is not None:
        is_visible = is_visible | ((back < 0) & (-back <= ahead[:, None, :, None]))
    return is_visible if rule.window is None else is_visible & (back < rule.window)


def _fused(query: Tensor, key: Tensor, value: Tensor, is_visible: Tensor | None, rule: Rule) -> Tensor:
    width = value.shape[-1]
    if rule.sinks is not None:
        query, key, value = _with_sink_token(query, key, value, rule.sinks / rule.scale)
        is_visible = None if is_visible is None else pad(is_visible, (1, 0, 1, 0), value=True)
    if is_visible is not None or query.shape[-1] > _WIDEST_FLASH:
        key, value = (_for_each_head(states, query.shape[1]) for states in (key, value))
    mask = _causal_mask(query.shape[2], key.shape[2]) if is_visible is None else is_visible
    shares_keys = key.shape[1] < query.shape[1]
    output = scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=rule.scale, enable_gqa=shares_keys)
    return output if rule.sinks is None else output[:, :, 1:, :width]


def _causal_mask(queries: int, keys: int) -> Tensor:
    """Given its real sizes, torch 2.13's mask allocates 8 unused bytes for each pair: 34 GB at 65,536 tokens."""
    mask = causal_lower_right(0, 0)
    mask.seq_len_q = queries
    mask.seq_len_kv = keys
    return mask


def _with_sink_token(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Put a token before all others, whose key's product with each head's queries is that of `products` [H].

    That key points along a new dimension, which the others lack. So fused kernels compute sinks and their gradients.
    """
    width = query.shape[-1]
    column = products[:, None, None].expand(*query.shape[:-1], 1).to(query.dtype)
    query = pad(torch.cat([query, column], dim=-1), (0, _ALIGNMENT - 1, 1, 0))
    key, value = (pad(states, (0, _ALIGNMENT, 1, 0)) for states in (key, value))
    key[:, :, 0, width] = 1
    return query, key, value


def _capped(query: Tensor, key: Tensor, value: Tensor, is_visible: Tensor, rule: Rule) -> Tensor:
    key, value = (_for_each_head(states, query.shape[1]) for states in (key, value))
    with torch.autocast(query.device.type, enabled=False):  # in bf16 a score near 50 is off by up to 0.125
        weights = rule.weights((query.float() * rule.scale) @ key.float().mT, is_visible)
        return weights.to(value.dtype) @ value


def _for_each_head(states: Tensor, heads: int) -> Tensor:
    return states[:, :, None].expand(-1, -1, heads // states.shape[1], -1, -1).flatten(1, 2)
