"""The shared-prompt path against the plain one."""

import math

import pytest
import torch

from omni.modules import PolicySettings
from omni.modules.families.nemotron.mamba import MambaState
from omni.modules.policy.batching import packed_batch, plain_batch, shared_batch
from omni.modules.training.startup.paths import min_sharing_saving
from tests import models
from tests.helpers import assert_same_gradients, encode, fit_given_rollouts, gradients_of, load_policy, question, sample


def samples_for(policy):
    has_images = policy.family.image_placeholder is not None
    groups = [(2, (1, 2, 7, 40)), (0, (2, 2)), (1, (1, 1)), (1, (19,))]
    prompts = [
        encode(policy, question(images * has_images, seed, "Why? " * (seed + 1)))
        for seed, (images, _) in enumerate(groups)
    ]
    return [
        sample(encoded, length, seed)
        for encoded, (_, lengths) in zip(prompts, groups, strict=True)
        for seed, length in enumerate(lengths)
    ]


def gradients(policy, batches):
    policy.zero_grad()
    for batch in batches:
        weights = torch.cat([item.targets for item in batch.samples]).float().cos()
        (policy(batch, temperature=0.8) * weights).sum().backward()
    return gradients_of(policy)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["stored", "recomputed"])
@pytest.mark.parametrize(
    ("kind", "train_vision"),
    [("omni", False), ("omni", True), ("llama", False), ("idefics", False), ("qwen3-vl", True)],
)
def test_gradients_equal_the_plain_paths(checkpoint, kind, train_vision, checkpointing):
    plain = load_policy(checkpoint(kind), train_vision=train_vision)
    expected = gradients(plain, [plain_batch([item]) for item in samples_for(plain)])
    assert any("vis" in name for name in expected) == train_vision

    fast = load_policy(checkpoint(kind), train_vision=train_vision, activation_checkpointing=checkpointing)
    samples = samples_for(fast)
    calls = []
    next(fast.decoder.layers[0].children()).register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_gradients(gradients(fast, [shared_batch(samples)]), expected)
    assert len(calls) == 1 + checkpointing
    assert_same_gradients(gradients(fast, [plain_batch(samples)]), expected)
    assert_same_gradients(gradients(fast, [packed_batch([samples[:3]], samples[3:])]), expected)


@torch.no_grad()
def test_nothing_leaks_between_packed_samples(checkpoint):
    """Mamba's state passes neither from one response to the next, nor from one group to the next."""
    policy = load_policy(checkpoint("omni"))
    first, second = (encode(policy, question(1, seed)) for seed in (0, 1))
    samples = [sample(first, 6), sample(first, 9), sample(second, 5)]
    alone = [policy(plain_batch([item])) for item in samples]
    for changed in (0, 1):
        original = samples[changed].tail.ids.clone()
        samples[changed].tail.ids[-2] += 1  # the last token that is an input
        packed = policy(shared_batch(samples)).split([6, 9, 5])
        samples[changed].tail.ids.copy_(original)
        moved = [not torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in zip(packed, alone, strict=True)]
        assert moved == [index == changed for index in range(3)]


def test_a_faulty_shared_path_is_noticed_and_left(checkpoint, monkeypatch, caplog):
    specs = [(question(1), [(8, 1.0), (9, 0.0), (5, 0.0)])]
    expected = fit_given_rollouts(checkpoint("omni"), specs, policy=PolicySettings(share_prompts="never"))
    healthy = fit_given_rollouts(checkpoint("omni"), specs)
    assert healthy.passes[-1][2].branches is not None
    assert "switched off" not in caplog.text

    monkeypatch.setattr(MambaState, "fan_out", lambda state, count: MambaState(state._layer))  # forgets the prompt
    monkeypatch.setattr(
        "omni.modules.training.startup.choice.backward_faults", lambda policy: {}
    )  # which would notice first
    faulty = fit_given_rollouts(checkpoint("omni"), specs)
    assert "shared-prompt path is switched off" in caplog.text
    assert_same_gradients(faulty.gradients[0], expected.gradients[0])


def test_layers_that_cannot_be_packed_take_the_plain_path(tmp_path):
    folder = models.causal("Lfm2", tmp_path, layer_types=["conv", "full_attention"])
    policy = load_policy(str(folder), share_prompts="always")
    assert policy.sharing_obstacle == "its layers of type conv cannot take packed samples"
    assert min_sharing_saving(policy) == math.inf
