"""Llama-Nemotron's own code has no fused attention, so Omni brings it."""

import pytest

from omni.modules import PolicySettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.policy.batching import plain_batch
from omni.modules.training.startup import choice
from omni.modules.training.startup.choice import drop_faulty_kernels
from omni.modules.training.startup.kernels import kernel_faults
from tests.helpers import assert_same_gradients, encode, fit_given_rollouts, load_policy, question, sample
from tests.models import decilm
from tests.modules.training.test_kernels import Kernel


@pytest.mark.parametrize("is_on", [True, False])
def test_the_setting_decides_whether_the_fused_kernel_runs(tmp_path, is_on):
    policy = load_policy(decilm(tmp_path), trust_remote_code=True, fused_attention=is_on)
    with Kernel("fused_attention") as attention:
        policy(plain_batch([sample(encode(policy, question()), 5)]))
    assert attention.calls == (2 if is_on else 0)
    assert policy.fuses_attention == is_on
    assert kernel_faults(policy, with_tower=False) == {}


def test_a_gpu_run_says_what_plain_attention_costs(tmp_path):
    warnings = []
    policy = load_policy(decilm(tmp_path), trust_remote_code=True, fused_attention=False, context_length=100_000)
    choice._warn_of_plain_attention(policy, warnings.append)
    assert f"about {3 * 4 * 4 * 100_000**2 / 1e9:.1f} GB at 100000 tokens" in warnings[0]  # 3 tables of 4 heads


def test_its_gradient_is_that_of_the_repositorys_code(tmp_path):
    specs = [(question(), [(9, 1.0), (20, 0.0)])]
    settings = {"trust_remote_code": True, "activation_checkpointing": True}
    fused = fit_given_rollouts(decilm(tmp_path), specs, policy=PolicySettings(**settings))
    plain = fit_given_rollouts(str(tmp_path), specs, policy=PolicySettings(**settings, fused_attention=False))
    assert fused.policy.fuses_attention
    assert_same_gradients(fused.gradients[0], plain.gradients[0])


def test_code_that_attends_in_another_way_keeps_its_own(tmp_path):
    policy = load_policy(decilm(tmp_path, attention_scale=1.0), trust_remote_code=True)
    warnings = []
    drop_faulty_kernels([policy], True, Ranks(), warnings.append)
    assert "fused_attention is switched off" in warnings[0]
    assert not policy.fuses_attention
