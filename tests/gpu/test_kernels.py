"""CUDA's kernels in bf16, against plain arithmetic in float32."""

import importlib

import pytest
import torch

from omni.modules.families.layers import Mamba
from omni.modules.policy.batching import plain_batch, shared_batch
from omni.modules.training.startup.backward import backward_faults
from omni.modules.training.startup.kernels import kernel_faults
from tests.helpers import encode, gradients_of, load_policy, question, sample


def on_gpu(path, dtype, **settings):
    return load_policy(path, dtype, **settings).to("cuda")


def gradient(policy, make_batches):
    """Of one group, as a single vector."""
    prompt = encode(policy, question(images=1))
    for batch in make_batches([sample(prompt, length) for length in (3, 40, 150)]):
        policy(batch).sum().backward()
    return torch.cat([part.flatten() for part in gradients_of(policy).values()])


def one_by_one(samples):
    return [plain_batch([item]) for item in samples]


@pytest.mark.parametrize("checkpointing", [False, True], ids=["stored", "recomputed"])
@pytest.mark.parametrize("make_batch", [plain_batch, shared_batch])
def test_gradients_in_bf16_follow_the_plain_ones_in_float32(checkpoint, make_batch, checkpointing):
    plain = on_gpu(checkpoint("omni"), torch.float32, fused_attention=False, grouped_experts=False)
    expected = gradient(plain, one_by_one)
    fast = on_gpu(checkpoint("omni"), torch.bfloat16, activation_checkpointing=checkpointing)
    found = gradient(fast, lambda samples: [make_batch(samples)])
    # Rounding sends a few tokens to other experts, so the bound is on the whole gradient.
    assert (found - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_start_up_comparisons_find_no_fault(checkpoint, dtype):
    policy = on_gpu(checkpoint("omni"), dtype)
    assert kernel_faults(policy, with_tower=True) == {}
    assert backward_faults(policy) == {}


@pytest.mark.parametrize("make_batch", [plain_batch, shared_batch])
def test_mamba_runs_on_its_fused_kernels(checkpoint, monkeypatch, make_batch):
    """transformers takes its fallback in silence."""
    assert Mamba.missing_kernels() == [], "run `make kernels`"
    kernels = importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
    scan = kernels._mamba_chunk_scan_combined_bwd
    calls = []

    def counted(*arguments, **options):
        calls.append(1)
        return scan(*arguments, **options)

    monkeypatch.setattr(kernels, "_mamba_chunk_scan_combined_bwd", counted)
    found = gradient(on_gpu(checkpoint("omni"), torch.bfloat16), lambda samples: [make_batch(samples)])
    assert calls and found.isfinite().all()
