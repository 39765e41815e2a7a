"""The gated delta net, against transformers' own layer."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from omni.modules import LoRASettings, OmniError
from omni.modules.engines.engine import Request
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.families.layers import Recurrent, layers_of, recurrent
from omni.modules.families.qwen.qwen3_5 import delta_rule
from omni.modules.policy.batching import packed_batch, plain_batch
from omni.modules.training.startup import choice
from omni.modules.training.startup.backward import backward_faults
from omni.modules.types.samples import Branches, Sample
from tests.helpers import assert_same_gradients, encode, gradients_of, load_policy, perturb, question, sample

# Whole samples, prompts shorter than the convolution, responses of one token, and lengths around a chunk's.
ROW = [Branches(0, (70, 1, 3)), Branches(1, (1, 5)), Branches(2, (4,)), Branches(9, ()), Branches(131, (64, 1, 65, 2))]


def each_alone(layer, row, branches):
    """Every response after a copy of its prompt, through transformers' forward pass."""
    pieces = iter(row.split([length for group in branches for length in (group.prompt, *group.responses)], dim=1))
    outputs = []
    for group in branches:
        prompt = next(pieces)
        outputs += [layer(prompt)] if group.prompt else []
        outputs += [layer(torch.cat([prompt, next(pieces)], dim=1))[:, group.prompt :] for _ in group.responses]
    return torch.cat(outputs, dim=1)


def assert_row_is_transformers(policy):
    ours = layers_of(policy.decoder, Recurrent)[0]
    theirs = copy.deepcopy(ours)
    theirs.__class__ = type(ours).__bases__[-1]
    row = torch.randn(1, sum(group.prompt + sum(group.responses) for group in ROW), 64, requires_grad=True)
    direction = torch.randn_like(row)
    results = []
    for layer, output in ((ours, ours(row, branches=ROW)), (theirs, each_alone(theirs, row, ROW))):
        row.grad = None
        output.backward(direction)
        results.append((output, gradients_of(layer) | {"row": row.grad}))
    torch.testing.assert_close(results[0][0], results[1][0], atol=2e-5, rtol=0)
    assert_same_gradients(results[0][1], results[1][1])


@pytest.mark.parametrize("kind", ["qwen3.5", "qwen3-next"])
def test_a_packed_row_gives_what_transformers_gives_for_each_sample(checkpoint, kind):
    assert_row_is_transformers(load_policy(checkpoint(kind)))


def test_the_fused_kernels_are_told_the_borders_and_the_states(checkpoint, monkeypatch):
    """transformers' own forms of the kernels stand in for them. tests/gpu has the real ones."""
    rows = []

    def rule(query, key, value, *, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
        rows.append(cu_seqlens.diff().tolist())
        query, key = (part.repeat_interleave(2, dim=2) for part in (query, key))
        sequences = zip(*(part.split(rows[-1], dim=1) for part in (query, key, value, g, beta)), strict=True)
        states = [None] * len(rows[-1]) if initial_state is None else initial_state.split(1)
        results = [
            modeling_qwen3_5.torch_recurrent_gated_delta_rule(*parts, initial_state=state, **options)
            for parts, state in zip(sequences, states, strict=True)
        ]
        return torch.cat([output for output, _ in results], dim=1), torch.cat([state for _, state in results])

    kernels = {
        "fla.ops.gated_delta_rule": SimpleNamespace(chunk_gated_delta_rule=rule),
        "causal_conv1d": SimpleNamespace(causal_conv1d_fn=modeling_qwen3_5.causal_conv1d_fn),
    }
    monkeypatch.setattr(delta_rule, "fused", lambda module, tensor: kernels.get(module))
    assert_row_is_transformers(load_policy(checkpoint("qwen3.5")))
    assert rows == [[70, 1, 3, 1, 2, 9, 131], [1, 5, 4, 64, 1, 65, 2]]


def test_installed_kernels_are_left_alone_on_a_cpu(checkpoint, monkeypatch):
    monkeypatch.setattr(delta_rule, "can_import", lambda module: True)
    for module in delta_rule.KERNELS.values():
        monkeypatch.setitem(sys.modules, module, SimpleNamespace())
    assert backward_faults(load_policy(checkpoint("qwen3.5"))) == {}


def test_a_gpu_is_warned_of_missing_kernels_and_told_why_others_fail(checkpoint, monkeypatch):
    arguments = (load_policy(checkpoint("qwen3.5")).family, torch.device("cuda"), torch.bfloat16)
    warnings = []
    choice.prepare_recurrent_kernels(*arguments, warnings.append)
    (warning,) = warnings
    assert "gated delta-net kernels are missing (fla-core, causal-conv1d)" in warning

    def refuse(*_):
        raise RuntimeError("this Triton is too old")

    monkeypatch.setattr(recurrent, "can_import", lambda module: True)
    monkeypatch.setattr(choice, "_tune_recurrent_kernels", refuse)
    with pytest.raises(OmniError, match=r"Triton is too old\nInstall fla-core and causal-conv1d again"):
        choice.prepare_recurrent_kernels(*arguments, warnings.append)


def test_recomputing_the_activations_changes_no_gradient(checkpoint):
    gradients = []
    for checkpointing in (False, True):
        policy = load_policy(checkpoint("qwen3.5"), activation_checkpointing=checkpointing)
        prompt = encode(policy, question(images=1))
        policy(packed_batch([[sample(prompt, 2), sample(prompt, 70)]], [sample(prompt, 9)])).sum().backward()
        gradients.append(gradients_of(policy))
    assert_same_gradients(*gradients)


@pytest.mark.parametrize("share_prompts", ["auto", "never"])
@torch.no_grad()
def test_the_torch_engine_samples_what_the_trainer_scores(checkpoint, share_prompts):
    """The prompts differ in length, one is shorter than the convolution, and rollouts leave at different times."""
    policy = load_policy(checkpoint("qwen3.5-moe"), share_prompts=share_prompts)
    prompts = [encode(policy, question(images=2)), encode(policy, question()), policy.text_sample([5, 6, 7]).prefix]
    for requests in ([Request(prompt, 2, 4 + 3 * n) for n, prompt in enumerate(prompts)], [Request(prompts[2], 2, 5)]):
        for request, rollouts in zip(requests, TorchEngine(policy).generate(requests, 1.0, seed=0), strict=True):
            scored = policy(plain_batch([Sample.of_rollout(request.prompt, rollout) for rollout in rollouts]))
            torch.testing.assert_close(torch.cat([rollout.logprobs for rollout in rollouts]), scored, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_start_up_passes_the_layer_and_finds_a_lost_gradient_of_its_state(checkpoint, monkeypatch, dtype):
    policy = load_policy(checkpoint("qwen3.5"), dtype)
    assert backward_faults(policy) == {}
    run = delta_rule.run_packed

    def faulty(steps, lengths, states):
        return run(steps, lengths, None if states is None else states.detach())

    monkeypatch.setattr(delta_rule, "run_packed", faulty)
    assert list(backward_faults(policy)) == ["share_prompts"]


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [(None, {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}), (["out_proj"], {"out_proj"})],
)
def test_every_projection_takes_an_adapter_that_counts_and_the_decay_stays_exact(checkpoint, targets, adapted):
    """The default targets are those of the first release, whose stored runs must still fit."""
    policy = load_policy(checkpoint("qwen3.5"), torch.bfloat16)
    policy.freeze(torch.bfloat16)
    policy.add_adapters(LoRASettings(rank=2, targets=targets))
    layer = layers_of(policy.decoder, Recurrent)[0]
    assert layer.A_log.dtype == layer.dt_bias.dtype == torch.float32
    perturb(layer)
    prompt = encode(policy, question())
    policy(packed_batch([[sample(prompt, 5), sample(prompt, 8)]], [])).sum().backward()
    moved = {name.partition(".")[0] for name, gradient in gradients_of(layer).items() if gradient.any()}
    assert moved == adapted


def test_an_adapter_on_the_convolution_is_refused(checkpoint):
    policy = load_policy(checkpoint("qwen3.5"))
    with pytest.raises(OmniError, match=r"`conv1d`.*would skip.*in_proj_qkv"):
        policy.add_adapters(LoRASettings(rank=2, targets=["conv1d"]))
