"""A run says which fast paths are on, and why any is off."""

import logging
from dataclasses import replace

import pytest

from omni.modules import PolicySettings
from omni.modules.training.startup.fast_paths import fast_paths
from tests.helpers import fit_given_rollouts, load_policy, question


def switched_off(policy):
    return {name: why for name, why in fast_paths(policy).items() if why and name != "compiled layers"}


def test_a_run_says_so_before_its_first_step(checkpoint, caplog):
    caplog.set_level(logging.INFO, "omni")
    settings = PolicySettings(fused_attention=False)
    fit_given_rollouts(checkpoint("qwen3.5-moe"), [(question(), [(2, 0.0), (3, 1.0)])], policy=settings)
    (said,) = [message for message in caplog.messages if message.startswith("Fast paths")]
    assert said.splitlines() == [
        "Fast paths: shared prompts, grouped experts, float32 router, feature cache",
        "  No fused attention: model.policy.fused_attention is false.",
        "  No fused gated delta-net kernels: they need a GPU.",
        "  No expert parallelism: model.sharding.expert_parallel_size is 1.",
        "  No compiled layers: model.policy.compile is false.",
    ]


def test_a_dense_text_model_has_none_for_experts_or_media(checkpoint):
    assert list(fast_paths(load_policy(checkpoint("llama")))) == [
        "shared prompts",
        "fused attention",
        "compiled layers",
    ]


@pytest.mark.parametrize(
    ("kind", "settings", "path", "cause"),
    [
        ("llama", {"share_prompts": "never"}, "shared prompts", "share_prompts is never"),
        ("decilm", {"trust_remote_code": True}, "shared prompts", "attention"),
        ("idefics", {"train_vision": True}, "feature cache", "a tower is trained"),
        ("idefics", {"feature_cache_mib": 0}, "feature cache", "feature_cache_mib is 0"),
    ],
)
def test_the_cause_is_a_setting_or_the_model(checkpoint, kind, settings, path, cause):
    ((name, why),) = switched_off(load_policy(checkpoint(kind), **settings)).items()
    assert name == path
    assert cause in why


def test_a_path_that_failed_its_comparison_is_not_blamed_on_a_setting(checkpoint):
    policy = load_policy(checkpoint("llama"))
    policy.use_kernels(replace(policy.kernels, fused_attention=False))
    policy.stop_sharing_prompts("its log-probs differ")
    assert switched_off(policy) == {
        "shared prompts": "its log-probs differ",
        "fused attention": "it failed the start-up comparison",
    }
