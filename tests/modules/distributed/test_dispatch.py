"""Omni's own way to the experts and back, against transformers' loop over them."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from omni.modules.families.layers import Experts
from tests.helpers import assert_same_gradients, gradients_of


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("kind", ["nemotron-h", "qwen3-moe"], ids=["plain", "gated"])
def test_answers_and_gradients_equal_those_of_transformers(checkpoint, kind, implementation):
    """The first expert gets no token."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint(kind), dtype=torch.float32, experts_implementation="eager")
    theirs = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    ours = copy.deepcopy(theirs)
    ours.__class__ = type("Ours", (Experts, type(theirs)), {})
    ours.config._experts_implementation = implementation
    torch.manual_seed(0)
    tokens = torch.randn(37, model.config.hidden_size, requires_grad=True)
    chosen = 1 + torch.rand(37, theirs.num_experts - 1).argsort()[:, :2]
    weights = torch.rand(37, 2, requires_grad=True)
    direction = torch.randn_like(tokens)

    def outcome(experts):
        tokens.grad = weights.grad = None
        answers = experts(tokens, chosen, weights)
        answers.backward(direction)
        return gradients_of(experts) | {"tokens": tokens.grad, "weights": weights.grad, "answers": answers.detach()}

    assert_same_gradients(outcome(ours), outcome(theirs))
