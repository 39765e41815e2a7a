"""Where rounding is allowed, and where it is not."""

import pytest
import torch

from omni.modules.policy.batching import plain_batch
from omni.modules.sharding.parallel import gradient_norm
from tests.helpers import encode, load_policy, perturb, question, sample


def test_the_norm_of_a_large_shard_loses_no_small_terms():
    shard = torch.randn(8, 1856, 2688, generator=torch.Generator().manual_seed(0))
    exact = sum(float(expert.double().square().sum()) for expert in shard) + 9
    assert float(gradient_norm([shard, torch.tensor(3.0), torch.zeros(0, 4)])) == pytest.approx(exact**0.5, rel=1e-6)


@pytest.mark.parametrize("kind", ["omni", "llama"])
@torch.no_grad()
def test_the_reference_is_held_in_bf16_and_equals_the_policy(checkpoint, kind):
    policy = load_policy(checkpoint(kind), torch.bfloat16)
    perturb(policy, 0.01)  # the stored weights are bf16 already
    reference = policy.frozen_copy()
    held, whole = (sum(weight.nbytes for weight in each.decoder.layers.parameters()) for each in (reference, policy))
    assert held < 0.55 * whole
    batch = plain_batch([sample(encode(policy, question()), 20)])
    before = policy(batch)
    assert torch.equal(reference(batch), before)
    perturb(policy)
    assert torch.equal(reference(batch), before)
