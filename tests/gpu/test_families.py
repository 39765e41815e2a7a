"""A step of every family on a GPU in bf16, on all the media that it takes, with the torch engine's log-probs."""

import pytest
import torch

from omni.modules import PolicySettings
from omni.modules.engines.torch_engine import TorchEngine
from tests.conformance.prompts import turn
from tests.helpers import disagreement, encode, fit_given_rollouts
from tests.tiny import MODELS


def fitted(kind, path, trainer):
    model = MODELS[kind]
    specs = [(turn(medium), [(2, 1.0), (40, 0.0), (21, 0.3)]) for medium in model.media]
    settings = PolicySettings(activation_checkpointing=True, **model.settings)
    return fit_given_rollouts(path, specs, trainer, policy=settings)


def whole_gradient(module):
    return torch.cat([part.flatten() for part in module.gradients[0].values()])


@pytest.mark.parametrize("kind", MODELS)
def test_a_step_in_bf16_follows_that_in_float32(checkpoint, kind, caplog):
    exact = fitted(kind, checkpoint(kind), {"accelerator": "cuda", "devices": 1})
    fast = fitted(kind, checkpoint(kind), {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed"})
    assert "is switched off" not in caplog.text
    expected = whole_gradient(exact)
    # Rounding sends a few tokens to other experts, so the bound is on the whole gradient.
    assert (whole_gradient(fast) - expected).norm() < 0.3 * expected.norm()

    if kind != "decilm":  # the imitation of its code has no cache
        policy = fast.policy.to("cuda")
        prompt = encode(policy, turn(MODELS[kind].media[-1]))
        assert disagreement(policy, TorchEngine(policy), prompt).median() < 0.05
