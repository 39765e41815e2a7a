"""Faster float32 products on x86 CPUs. Nothing in this file runs on a GPU.

torch calls MKL, which on AMD's CPUs reaches under half of oneDNN's rate, and which repacks all weights for a few rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_MIN_WEIGHTS = 1 << 16  # below this, calling costs more than multiplying
_FEW_ROWS = 32
_PASS_VALUES = 700_000  # in the hidden states of a pass
_FEWEST_PASS_TOKENS = 1024
_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def speed_up_linear_layers(model: nn.Module) -> None:
    """Make the large linear layers of `model` `CPULinear`, where torch has the operators for it."""
    for module in model.modules() if _HAS_ONEDNN else ():
        if type(module) is nn.Linear and module.weight.numel() >= _MIN_WEIGHTS:
            module.__class__ = CPULinear


class CPULinear(nn.Linear):
    """A linear layer whose products, forward and backward, go through oneDNN."""

    packed: Tensor | None = None  # the weight in oneDNN's own layout, within `weights_packed`

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            return torch.ops.mkldnn._linear_pointwise(input, self.packed, self.bias, "none", [], "")
        weight = self.weight
        if not _suits_onednn(input, weight):
            return super().forward(input)
        rows = input.reshape(-1, self.in_features)
        product = _Linear.apply if torch.is_grad_enabled() else _onednn
        return product(rows, weight, self.bias).view(*input.shape[:-1], -1)


@contextmanager
def weights_packed(model: nn.Module) -> Iterator[None]:
    """For decoding in float32 without gradients: hold a copy of the weights, in the layout that is read fastest."""
    layers = [
        layer for layer in model.modules() if isinstance(layer, CPULinear) and _suits_onednn(layer.weight, layer.weight)
    ]
    try:
        for layer in layers:
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _FEW_ROWS // 2)
        yield
    finally:
        for layer in layers:
            layer.packed = None


def fastest_pass_tokens(width: int) -> int:
    """How many tokens a pass of a model this wide should hold. More save no time, and touch more fresh memory."""
    return max(_PASS_VALUES // width, _FEWEST_PASS_TOKENS)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias` without a gradient, on any device."""
    if _HAS_ONEDNN and weight.numel() >= _MIN_WEIGHTS and _suits_onednn(rows, weight):
        return _onednn(rows, weight, bias)
    return nn.functional.linear(rows, weight, bias)


def add_weight_gradient(total: Tensor, grad: Tensor, rows: Tensor) -> None:
    """Add `grad.T @ rows` to `total`, on any device. It is meant for a head, whose `grad` is far wider than `rows`."""
    if _HAS_ONEDNN and total.numel() >= _MIN_WEIGHTS and _suits_onednn(grad, rows):
        total += _product(rows.T, grad.T, None).T  # oneDNN copies its first argument into place
    elif grad.dtype == total.dtype:
        total.addmm_(grad.T, rows)
    else:
        total += grad.T @ rows


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _product(grad, weight.T, None) if needs_rows else None,
            _product(grad.T, rows.T, None) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    is_plain = input.is_cpu and input.dtype == weight.dtype == torch.float32 and input.numel() > 0
    return is_plain and not torch.is_autocast_enabled("cpu")


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(rows) > _FEW_ROWS:
        return _product(rows, weight, bias)
    # It repacks only its second argument, so the large weight is then read just once.
    output = _product(weight, rows, None).T.contiguous()
    return output if bias is None else output.add_(bias)


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`left @ right.T + bias`. oneDNN is slow on a `right` that is neither contiguous nor a transposed matrix."""
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
