"""Kernels whose forward pass is right and whose backward pass is not are found before the first update."""

import pytest
import torch
from transformers.models.nemotron_h import modeling_nemotron_h

from omni.modules import OmniError
from omni.modules.training.startup import backward as backward_checks
from omni.modules.training.startup.backward import backward_faults
from tests.helpers import assert_same_gradients, fit_given_rollouts, load_policy, question

SPECS = [(question(1), [(9, 1.0), (20, 0.0), (5, 0.5)])]
SCAN = modeling_nemotron_h.mamba2_chunk_scan


def scan_without_state_gradients(*args, initial_states=None, **kwargs):
    return SCAN(*args, initial_states=None if initial_states is None else initial_states.detach(), **kwargs)


def scan_without_decay_gradient(values, steps, decay, *args, **kwargs):
    return SCAN(values, steps, decay.detach(), *args, **kwargs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["omni", "llama"])
def test_healthy_kernels_pass_and_leave_no_trace(checkpoint, kind, dtype):
    policy = load_policy(checkpoint(kind), dtype)
    state = torch.get_rng_state()
    assert backward_faults(policy) == {}
    assert torch.equal(torch.get_rng_state(), state)
    assert all(weight.grad is None for weight in policy.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lost_gradient_of_mambas_state_is_found(checkpoint, monkeypatch, dtype):
    monkeypatch.setattr(modeling_nemotron_h, "mamba2_chunk_scan", scan_without_state_gradients)
    assert list(backward_faults(load_policy(checkpoint("omni"), dtype))) == ["share_prompts"]


def test_the_run_then_takes_the_plain_path_and_keeps_its_gradient(checkpoint, monkeypatch, caplog):
    expected = fit_given_rollouts(checkpoint("omni"), SPECS)
    monkeypatch.setattr(modeling_nemotron_h, "mamba2_chunk_scan", scan_without_state_gradients)
    faulty = fit_given_rollouts(checkpoint("omni"), SPECS)
    assert caplog.text.count("model.policy.share_prompts is switched off") == 1
    assert_same_gradients(faulty.gradients[0], expected.gradients[0])


def test_a_fault_of_both_mamba_paths_stops_the_run(checkpoint, monkeypatch):
    monkeypatch.setattr(modeling_nemotron_h, "mamba2_chunk_scan", scan_without_decay_gradient)
    with pytest.raises(OmniError, match=r"gradient of A_log.*make kernels"):
        fit_given_rollouts(checkpoint("omni"), SPECS)


@pytest.mark.parametrize("stray", [1e-30, torch.nan])
def test_an_expert_without_tokens_must_get_exactly_no_gradient(checkpoint, monkeypatch, stray):
    product = backward_checks.grouped_linear

    def leaky(tokens, weights, counts):
        view = weights.view_as(weights)
        view.register_hook(lambda gradient: gradient.where(gradient != 0, stray))
        return product(tokens, view, counts)

    monkeypatch.setattr(backward_checks, "grouped_linear", leaky)
    assert backward_faults(load_policy(checkpoint("omni"))) == {
        "grouped_experts": "experts without tokens get a gradient"
    }
