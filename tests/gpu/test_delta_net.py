"""The fused kernels of Qwen3.5's gated delta net, at the released models' head sizes, against torch in float32."""

import importlib
from collections import Counter

import pytest
import torch

from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.families.qwen.qwen3_5 import delta_rule
from omni.modules.families.qwen.qwen3_5.delta_net import DeltaNet
from omni.modules.policy.batching import packed_batch, plain_batch, shared_batch
from omni.modules.training.startup.backward import backward_faults
from omni.modules.training.startup.choice import prepare_recurrent_kernels
from omni.modules.training.startup.kernels import kernel_faults
from tests.gpu.test_kernels import on_gpu, one_by_one
from tests.helpers import disagreement, encode, gradients_of, question, sample
from tests.tiny import qwen3_5

HEADS = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "head_dim": 256}
HEADS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "hidden_size": 256}
BATCHES = {"plain": plain_batch, "packed": lambda samples: packed_batch([], samples), "shared": shared_batch}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(qwen3_5.with_tower("Qwen3_5", tmp_path_factory.mktemp("qwen3.5"), **HEADS))


@pytest.fixture
def calls(monkeypatch):
    """How often each kernel ran."""
    assert DeltaNet.missing_kernels() == [], "run `make kernels`"
    counts = Counter()

    def count(module_name, name):
        module = importlib.import_module(module_name)
        kernel = getattr(module, name)

        def counted(*arguments, **options):
            counts[name] += 1
            return kernel(*arguments, **options)

        monkeypatch.setattr(module, name, counted)

    count("fla.ops.gated_delta_rule.chunk", "chunk_gated_delta_rule_bwd")
    count("fla.ops.gated_delta_rule", "fused_recurrent_gated_delta_rule")
    count("fla.modules.norm.fused_norm_gate", "rms_norm_gated")
    count("causal_conv1d.causal_conv1d_interface", "causal_conv1d_bwd_function")
    return counts


def gradients(policy, make_batches):
    prompt = encode(policy, question(images=2))
    for batch in make_batches([sample(prompt, length) for length in (2, 3, 40, 150)]):
        policy(batch).sum().backward()
    return gradients_of(policy)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["stored", "recomputed"])
@pytest.mark.parametrize("batch", BATCHES)
def test_fused_gradients_in_bf16_follow_torchs_in_float32(path, calls, monkeypatch, batch, checkpointing):
    with monkeypatch.context() as patch:
        patch.setattr(delta_rule, "can_import", lambda module: False)
        expected = gradients(on_gpu(path, torch.float32, fused_attention=False), one_by_one)
    assert not calls
    fast = on_gpu(path, torch.bfloat16, activation_checkpointing=checkpointing)
    found = gradients(fast, lambda samples: [BATCHES[batch](samples)])
    assert set(calls) == {"chunk_gated_delta_rule_bwd", "rms_norm_gated", "causal_conv1d_bwd_function"}
    errors = {name: float((found[name] - wanted).norm() / wanted.norm()) for name, wanted in expected.items()}
    assert max(errors.values()) < 0.15, errors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "float32"])
def test_the_start_up_comparisons_find_no_fault(path, calls, dtype):
    policy = on_gpu(path, dtype)
    prepare_recurrent_kernels(policy.family, policy.device, dtype, pytest.fail)
    assert backward_faults(policy) == {}
    assert kernel_faults(policy, with_tower=True) == {}
    assert calls["chunk_gated_delta_rule_bwd"]


def test_the_torch_engine_decodes_on_the_fused_kernel(path, calls):
    policy = on_gpu(path, torch.bfloat16)
    engine = TorchEngine(policy)
    prompt = encode(policy, question(images=1))
    policy.register_forward_hook(lambda module, arguments, logprobs: logprobs.cpu())
    assert disagreement(policy, engine, prompt).median() < 0.05
    assert calls["fused_recurrent_gated_delta_rule"]
