"""Brings peft's adapters on routed experts to one rank.

Asked for `gate_proj` and `up_proj`, peft adapts the weight that fuses them, at twice the rank and the same scale. Omni
fills all other adapters up to that rank with zeros. Those get no gradient, so each adapter keeps the rank that it had.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

FUSED = "gate_up_proj"
PATTERNS = ("rank_pattern", "alpha_pattern")


def has_fused_rank(config: Mapping[str, Any]) -> bool:
    """Whether the patterns in an adapter's config are those that peft writes for the fused weight, and no others."""
    ranks, alphas = (config.get(name) for name in PATTERNS)
    if not isinstance(ranks, dict) or not isinstance(alphas, dict) or config.get("use_rslora"):
        return False
    doubled = (2 * config["r"], 2 * config["lora_alpha"])
    is_targeted = any(name.endswith(FUSED) for name in config.get("target_parameters") or ())
    are_doubled = all(name.endswith(FUSED) and (ranks[name], alphas.get(name)) == doubled for name in ranks)
    return bool(ranks) and ranks.keys() == alphas.keys() and is_targeted and are_doubled


def at_twice_the_rank(first: Tensor, second: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """peft's A and B of a layer or a stack, with the same product. In a stack, A goes by expert and B by rank."""
    if first.ndim != 2 or second.ndim != 2 or len(first) % rank:  # it does not fit, which is told with the layer's name
        return first, second
    by_expert = first.unflatten(0, (-1, rank))
    return pad(by_expert, (0, 0, 0, rank)).flatten(0, 1), pad(second, (0, second.shape[1]))
