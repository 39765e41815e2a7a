"""`top_p`, `top_k` and `min_p` for the torch engine, with the meaning and the order that they have in vLLM."""

import math

import torch
from torch import Tensor

from omni.modules.settings.sampling import Filters


def filtered(logprobs: Tensor, filters: Filters) -> Tensor:
    """[B, vocabulary] log-probs without the tokens that `filters` cut, and adding up to 1 again."""
    if filters.min_p:
        lowest = logprobs.amax(-1, keepdim=True) + math.log(filters.min_p)
        logprobs = logprobs.masked_fill(logprobs < lowest, -math.inf)
    if 0 < filters.top_k < logprobs.shape[-1]:
        lowest = logprobs.topk(filters.top_k).values[:, -1:]
        logprobs = logprobs.masked_fill(logprobs < lowest, -math.inf)
    if filters.top_p < 1:
        ascending, order = logprobs.sort(-1)
        is_in_tail = ascending.softmax(-1).cumsum(-1) <= 1 - filters.top_p
        is_in_tail[:, -1] = False  # rounding must not cut the likeliest
        logprobs = logprobs.masked_fill(torch.empty_like(is_in_tail).scatter_(1, order, is_in_tail), -math.inf)
    return logprobs.log_softmax(-1)
