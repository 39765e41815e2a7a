"""The shared-prompt path against the plain one."""

import math

import pytest
import torch

from omni.modules import PolicySettings
from omni.modules.families.nemotron.mamba import MambaState
from omni.modules.policy.batching import micro_batches, plain_batch, shared_batch, split_over_ranks
from omni.modules.training.startup.paths import min_sharing_saving
from omni.modules.types.rollouts import Encoded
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


def test_a_sliding_window_takes_the_plain_path(checkpoint):
    assert min_sharing_saving(load_policy(checkpoint("mistral"), share_prompts="always")) == math.inf


def text_prompt(length):
    return Encoded(
        torch.zeros(length, dtype=torch.long), torch.arange(length)[None], torch.zeros(length, dtype=torch.bool)
    )


def test_the_path_is_chosen_by_cost():
    long_prompt, short_prompt = text_prompt(400), text_prompt(10)
    samples = [sample(prompt, length) for prompt, length in ((long_prompt, 10), (short_prompt, 200)) for _ in range(4)]
    shared, plain = micro_batches(samples, budget=10_000, min_saving=1.5)
    assert shared.samples == tuple(samples[:4])
    assert shared.tokens.ids.shape == (1, 400 + 4 * 9)
    assert plain.samples == tuple(samples[4:])
    assert plain.branches is None


@pytest.mark.parametrize("min_saving", [0, math.inf])
def test_micro_batches_keep_the_budget_and_every_sample(min_saving):
    prompts = [text_prompt(length) for length in (30, 70, 500)]
    samples = [sample(prompt, length) for prompt in prompts for length in (50, 3, 120, 1, 40)]
    batches = micro_batches(samples, 256, min_saving)
    assert all(batch.tokens.ids.numel() <= 256 or len(batch.samples) == 1 for batch in batches)
    assert sorted(id(item) for batch in batches for item in batch.samples) == sorted(map(id, samples))
    assert len(batches) < len(samples)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 32, 40])
def test_ranks_get_balanced_shares_even_of_fewer_groups(ranks):
    prompts = [text_prompt(50), text_prompt(300)]
    samples = [sample(prompt, 1 + 37 * index % 200) for prompt in prompts for index in range(16)]
    shares = split_over_ranks(samples, ranks)
    assert [item for share in shares for item in share] == samples
    assert sum(map(bool, shares)) == min(ranks, 32)
    loads = [sum(len(item.prefix) + len(item.tail) for item in share) for share in shares]
    assert max(loads) <= sum(loads) / ranks + 500
