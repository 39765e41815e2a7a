"""The output head works in chunks, and on responses only, so that logits do not exhaust memory."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omni.modules.policy.batching import plain_batch
from omni.modules.policy.head import LogitTransform, token_logprobs
from tests.helpers import encode, load_policy, question, sample


class WideTensors(TorchDispatchMode):
    """The most rows that are alive at once in tensors as wide as the vocabulary."""

    def __init__(self, vocabulary, weight):
        super().__init__()
        self.vocabulary, self.weight_size, self.alive, self.peak = vocabulary, weight.numel(), {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and self.vocabulary in result.shape and result.numel() != self.weight_size:
            storage = result.untyped_storage()
            self.alive[id(storage)] = result.numel() // self.vocabulary
            weakref.finalize(storage, self.alive.pop, id(storage), None)
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize(("bias", "scale", "cap"), [(False, 1, None), (True, 1, None), (True, 3, None), (True, 3, 2)])
def test_values_and_gradients_equal_the_plain_computation(bias, scale, cap):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(16, 50, bias=bias), torch.randn(23, 16, requires_grad=True)
    targets, banned, weights = torch.randint(3, 50, (23,)), torch.tensor([0, 2]), torch.randn(23)
    logits = scale * head(hidden) if cap is None else cap * torch.tanh(scale * head(hidden) / cap)
    plain = (logits.index_fill(1, banned, -torch.inf) / 0.6).log_softmax(-1)[torch.arange(23), targets]
    chunked = token_logprobs(
        hidden, head, targets, banned, temperature=0.6, chunk=5, transform=LogitTransform(scale, cap)
    )
    torch.testing.assert_close(chunked, plain)
    inputs = [hidden, *head.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(chunked @ weights, inputs), torch.autograd.grad(plain @ weights, inputs)
    )


@pytest.mark.parametrize(("tokens", "chunk"), [pytest.param(8192, 64, marks=pytest.mark.slow), (1024, 256)])
def test_memory_follows_the_chunk_at_full_size(tokens, chunk):
    head, hidden = torch.nn.Linear(8, 131072, bias=False), torch.randn(tokens, 8, requires_grad=True)
    with WideTensors(131072, head.weight) as watch:
        token_logprobs(hidden, head, torch.arange(tokens) + 1, torch.tensor([0]), 1.0, chunk).sum().backward()
    assert chunk <= watch.peak <= 2 * chunk


def test_prompt_positions_never_reach_the_head(checkpoint):
    policy = load_policy(checkpoint("omni"))
    batch = plain_batch([sample(encode(policy, question(2)), 5)])
    with WideTensors(policy.head.out_features, policy.head.weight) as watch:
        policy(batch).sum().backward()
    assert 5 <= watch.peak <= 10
