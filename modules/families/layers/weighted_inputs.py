"""For Llama 4's block, which weighs the input of an expert instead of its answer.

transformers runs every expert on every token there, mostly on zeros. Here the block gets a router and experts of the
usual kind, with the same weights, and a token goes to its own experts alone.
"""

from typing import Any

import torch
from torch import Tensor, nn


class SigmoidTopKRouter(nn.Linear):
    top_k: int

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        logits = super().forward(input)
        largest, chosen = logits.topk(self.top_k)
        return logits, largest.sigmoid(), chosen


class GatedExperts(nn.Module):
    """Describes the weights as transformers' common interface does. `Experts` then runs them."""

    has_gate = True
    has_bias = False
    is_transposed = False  # peft reads this, and must shape its adapters as it does for transformers' own class
    has_inputs_first = True
    act_fn: nn.Module

    def _apply_gate(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up


class WeighsInputs(nn.Module):
    router: nn.Module
    experts: nn.Module
    shared_expert: nn.Module

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        logits, weights, chosen = self.router(tokens)
        rows = (tokens[:, None] * weights[..., None].to(tokens.dtype)).flatten(0, 1)  # one for each choice
        answers = self.experts(rows, chosen.reshape(-1, 1), torch.ones_like(weights).view(-1, 1))
        return self.shared_expert(tokens) + answers.unflatten(0, chosen.shape).sum(1), logits


def weighs_inputs(block: Any) -> bool:
    """Whether it is that block, with all its parts as transformers made them."""
    parts = (block, getattr(block, "router", None), block.experts)
    return [type(part).__name__ for part in parts] == ["Llama4TextMoe", "Llama4Router", "Llama4TextExperts"]
