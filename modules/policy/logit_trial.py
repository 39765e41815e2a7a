"""Finds how a model scales and caps its logits, by running its forward pass with stand-ins for decoder and head.

Config fields would not tell: `logits_scaling` divides in one model, multiplies in another and is unused in a third. No
weight is read, so this works on a model that is not loaded yet, or sharded.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from omni.modules.policy.head import LogitTransform

_SLIGHT = 2.0**-10
# What the head is made to return. A model's real logits may be too small for a cap to show.
TRIAL_LOGITS = (_SLIGHT, 2.0**40, 2.0**41, 0.0, 1.0, -3.0, 10.0, -40.0, 200.0)


def fitted_transform(final: Tensor) -> LogitTransform:
    """The scale and the cap that turn the first three `TRIAL_LOGITS` into those of `final`."""
    slight, huge, twice_as_huge = final[:3].tolist()
    return LogitTransform(scale=slight / _SLIGHT, cap=huge if huge and huge == twice_as_huge else None)


def head_transforms(model: Any, decoder: nn.Module, head: nn.Module) -> tuple[float, LogitTransform]:
    """The factor that the model puts on the head's input, and what it does to the head's output.

    Both change nothing for a forward pass that cannot run this way. The start-up comparison then finds the second.
    """
    factors = []

    def project(hidden: Tensor) -> Tensor:
        factors.append(float(hidden.flatten()[0]))
        return torch.tensor([[TRIAL_LOGITS]], device="cpu")

    try:
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(_standing_in(head, project))
            for body in {decoder, model.base_model} - {model}:
                stack.enter_context(_standing_in(body, lambda *_, **__: _Ones()))
            final = model.forward(input_ids=torch.zeros(1, 1, dtype=torch.long, device="cpu")).logits[0, -1]
        (factor,) = factors
        # A bias would not be scaled with the input.
        return factor if getattr(head, "bias", None) is None else 1.0, fitted_transform(final.float())
    except Exception:  # the model's code may want anything of its decoder
        return 1.0, LogitTransform()


class _Ones:
    """The output of a decoder: a hidden state of ones, and nothing else."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.ones(1, 1, len(TRIAL_LOGITS), device="cpu")

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@contextmanager
def _standing_in(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Calls of `module` go to `forward`, past its hooks, which may gather its weights."""
    vars(module)["_call_impl"] = forward
    try:
        yield
    finally:
        del vars(module)["_call_impl"]
