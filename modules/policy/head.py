"""Log-probs of given tokens, without ever holding a length x vocabulary tensor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from omni.modules.policy.cpu_linear import add_weight_gradient, linear


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the output of its head: it multiplies by `scale`, and then bends it to stay within `cap`."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        """Overwrites its input."""
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of `apply` at `logits`."""
        if self.cap is None:
            return self.scale
        return logits.float().mul(self.scale / self.cap).tanh_().square_().neg_().add_(1).mul_(self.scale)


_UNCHANGED = LogitTransform()


def sampling_logits(
    logits: Tensor, banned: Tensor, temperature: float, transform: LogitTransform = _UNCHANGED
) -> Tensor:
    """The distribution that engines sample from and that the trainer scores. Overwrites float32 input."""
    logits = transform.apply(logits.float()).index_fill_(-1, banned, -torch.inf)
    return logits if temperature == 1 else logits.div_(temperature)


def token_logprobs(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    banned: Tensor,
    temperature: float,
    chunk: int,
    transform: LogitTransform = _UNCHANGED,
) -> Tensor:
    """[N] float32 log-probs of `targets` [N], from `hidden` [N, width], in whose dtype the products run."""
    weight = head.weight.to(hidden.dtype)
    bias = None if head.bias is None else head.bias.to(hidden.dtype)
    return _ChunkedLogProbs.apply(hidden, weight, bias, targets, banned, temperature, chunk, transform)


class _ChunkedLogProbs(torch.autograd.Function):
    """Keeps nothing of a chunk's logits, and recomputes them in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        banned: Tensor,
        temperature: float,
        chunk: int,
        transform: LogitTransform,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets, banned)
        ctx.temperature = temperature
        ctx.chunk = chunk
        ctx.transform = transform
        picked = []
        for states, ids in zip(hidden.split(chunk), targets.split(chunk), strict=True):
            logits = sampling_logits(linear(states, weight, bias), banned, temperature, transform)
            picked.append(logits.log_softmax(-1).gather(1, ids[:, None])[:, 0])
            del logits  # before the next chunk's are made
        return torch.cat(picked)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, banned = ctx.saved_tensors
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for start in range(0, len(hidden), ctx.chunk):
            rows = slice(start, start + ctx.chunk)
            logits = linear(hidden[rows], weight, bias)
            slope = None if ctx.transform == _UNCHANGED else ctx.transform.slope(logits)
            logits = sampling_logits(logits, banned, ctx.temperature, ctx.transform)
            # d logprob / d logits = (one-hot target - softmax) / temperature
            scale = grad[rows, None] / ctx.temperature
            grad_logits = logits.softmax(-1).mul_(-scale).scatter_add_(1, targets[rows, None], scale)
            grad_logits = (grad_logits if slope is None else grad_logits.mul_(slope)).to(hidden.dtype)
            grad_hidden[rows] = linear(grad_logits, weight.T)
            if grad_weight is not None:
                add_weight_gradient(grad_weight, grad_logits, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            del logits, grad_logits, slope
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None
