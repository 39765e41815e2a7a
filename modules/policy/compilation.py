"""`model.policy.compile`: fuses the element-wise work of a decoder with `torch.compile`.

Only parts that treat each token alone are compiled. Their inputs are plain tensors, so one graph serves every layer,
length and packing, and sharding, checkpointing and the exchange of tokens stay outside of it.
"""

from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

# transformers gives these no base class, only names that end alike.
_TOKEN_WISE = ("RMSNorm", "RMSNormGated", "MLP", "Activation")
# Graphs for each kind of part: with and without gradients, for one token or many, for policy and reference.
_MOST_GRAPHS = 64


def compile_parts(decoder: nn.Module, is_on: bool) -> None:
    """Make the decoder's norms, feed-forward layers and activations run compiled, or plainly again."""
    for part in _outermost_parts(decoder):
        vars(part).pop("forward", None)
        if is_on:
            part.forward = MethodType(_run_compiled, part)


def _outermost_parts(module: nn.Module) -> list[nn.Module]:
    # A feed-forward layer that routes is no plain one, and what FSDP gathers by itself needs its hooks.
    routes = hasattr(module, "experts")
    if type(module).__name__.endswith(_TOKEN_WISE) and not routes:
        return [module]
    return [part for child in module.children() for part in _outermost_parts(child)]


def _run_compiled(part: nn.Module, *inputs: Tensor, **named: Any) -> Tensor:
    if not inputs:
        return type(part).forward(part, **named)
    # As rows, with only their number left open: a new batch size or length then needs no new graph.
    rows = [tensor.reshape(-1, tensor.shape[-1]) for tensor in inputs]
    for tensor in rows:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    # For vLLM on a CPU, Omni turns the compiler off in the whole process.
    with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, disable=False):
        output = _compiled(type(part).forward)(part, *rows, **named)
    return output.view(*inputs[0].shape[:-1], output.shape[-1])


@cache
def _compiled(forward: Any) -> Any:
    return torch.compile(forward)
