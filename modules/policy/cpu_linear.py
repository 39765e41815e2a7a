"""Faster float32 projections on x86 CPUs, for the passes without gradients: the towers and generation."""

import torch
from torch import Tensor, nn

_MIN_WEIGHTS = 1 << 16  # below this, calling costs more than multiplying
_FEW_ROWS = 64
_WIDE = 8192


def speed_up_linear_layers(model: nn.Module) -> None:
    """Make the large linear layers of `model` `CPULinear`, where torch has the operators for it."""
    if not (torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _MIN_WEIGHTS:
            module.__class__ = CPULinear


class CPULinear(nn.Linear):
    """A linear layer that picks the faster product for the shape of its input.

    torch calls MKL, which repacks all weights for a few rows, and on some AMD CPUs trails oneDNN for many.
    """

    def forward(self, input: Tensor) -> Tensor:
        is_plain = input.is_cpu and input.dtype == self.weight.dtype == torch.float32 and input.numel()
        if not is_plain or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        rows = input.reshape(-1, self.in_features)
        if len(rows) > _FEW_ROWS:
            return _onednn(rows, self.weight, self.bias).view(*input.shape[:-1], -1)
        transposed = _onednn(self.weight, rows, None) if self.out_features >= _WIDE else self.weight @ rows.T
        output = transposed.T.contiguous() if self.bias is None else transposed.T.contiguous() + self.bias
        return output.view(*input.shape[:-1], -1)


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight.contiguous(), bias, "none", [], "")
