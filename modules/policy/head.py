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

    def after_scaling(self, factor: float) -> "LogitTransform":
        """The same, for logits that are first multiplied by `factor`."""
        return LogitTransform(self.scale * factor, self.cap)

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
    """Recomputes each chunk's logits in the backward pass. The last one's are kept, since that pass begins with it."""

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
        picked = hidden.new_empty(len(hidden), dtype=torch.float32)
        logprobs = None
        for rows in _chunks(len(hidden), chunk):
            logprobs = None  # before the next chunk's are made
            logits = sampling_logits(linear(hidden[rows], weight, bias), banned, temperature, transform)
            logprobs = logits.log_softmax(-1)
            del logits
            picked[rows] = logprobs.gather(1, targets[rows, None])[:, 0]
        ctx.last_logprobs = logprobs if transform == _UNCHANGED else None
        return picked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, banned = ctx.saved_tensors
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in reversed(_chunks(len(hidden), ctx.chunk)):
            slope = None
            if ctx.last_logprobs is not None:
                grad_logits = ctx.last_logprobs.exp_()
                ctx.last_logprobs = None
            else:
                logits = linear(hidden[rows], weight, bias)
                slope = None if ctx.transform == _UNCHANGED else ctx.transform.slope(logits)
                grad_logits = sampling_logits(logits, banned, ctx.temperature, ctx.transform).softmax(-1)
                del logits
            # d logprob / d logits = (one-hot target - softmax) / temperature
            scale = grad[rows, None] / ctx.temperature
            grad_logits.mul_(-scale).scatter_add_(1, targets[rows, None], scale)
            grad_logits = (grad_logits if slope is None else grad_logits.mul_(slope)).to(hidden.dtype)
            grad_hidden[rows] = linear(grad_logits, weight.T)
            if grad_weight is not None:
                add_weight_gradient(grad_weight, grad_logits, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            del grad_logits, slope
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None


def _chunks(count: int, size: int) -> list[slice]:
    """The short one comes first, so that the one that is kept is whole."""
    return [slice(max(end - size, 0), end) for end in reversed(range(count, 0, -size))]
