"""Which rank runs which samples, in which micro-batches. Loads are counted on the batches that would really run."""

import math
import random

import pytest
import torch

from omni.modules import PolicySettings
from omni.modules.training.packing import Packing
from omni.modules.types.rollouts import Encoded
from tests.helpers import fit_given_rollouts, question, sample


def group(prompt_length, lengths):
    prompt = Encoded.of_tokens(torch.zeros(prompt_length, dtype=torch.long))
    return [sample(prompt, length) for length in lengths]


def real_tokens(packing, samples):
    return sum(batch.tokens.ids.numel() for batch in packing.micro_batches(samples))


def loads(packing, samples, ranks):
    shares = packing.split(samples, ranks)
    assert [item for share in shares for item in share] == samples
    assert sum(map(bool, shares)) == min(ranks, len(samples))
    return [real_tokens(packing, share) for share in shares]


def test_the_path_is_chosen_by_cost():
    samples = group(400, [10] * 4) + group(10, [200] * 4)
    shared, plain = Packing(10_000, min_saving=1.5).micro_batches(samples)
    assert shared.samples == tuple(samples[:4])
    assert shared.tokens.ids.shape == (1, 400 + 4 * 9)
    assert plain.samples == tuple(samples[4:])
    assert plain.branches is None


@pytest.mark.parametrize("min_saving", [0, 1.5, math.inf])
def test_micro_batches_keep_the_budget_and_every_sample(min_saving):
    samples = [item for length in (30, 70, 500) for item in group(length, (50, 3, 120, 1, 40))]
    batches = Packing(256, min_saving).micro_batches(samples)
    assert all(batch.tokens.ids.numel() <= 256 or len(batch.samples) == 1 for batch in batches)
    assert sorted(id(item) for batch in batches for item in batch.samples) == sorted(map(id, samples))
    assert len(batches) < len(samples)


def test_a_group_that_fits_is_not_cut_to_fill_another_groups_batch():
    samples = group(3000, [101] * 16) + group(3000, [101] * 16)
    assert real_tokens(Packing(8192, 1.5), samples) == 2 * (3000 + 16 * 100)


def test_a_prompt_near_the_budget_leaves_the_shared_path_and_the_loss_is_counted():
    """Sharing would give up Mamba's fused kernel, and save nothing."""
    samples, tight = group(8000, [256] * 16), Packing(8192, 1.5)
    assert all(batch.branches is None for batch in tight.micro_batches(samples))
    sharing = tight.sharing([samples], ranks=1)
    assert sharing.tokens == sharing.unshared_tokens == real_tokens(tight, samples) == 132_080
    assert sharing.ideal_tokens == real_tokens(Packing(sharing.ideal_budget, 1.5), samples) == 12_080


@pytest.mark.parametrize("is_tight", [True, False])
def test_a_run_says_once_what_sharing_it_lost_and_which_budget_keeps_it(checkpoint, caplog, is_tight):
    specs = [(question(text="x" * 300), [(9, float(index % 2)) for index in range(6)])]
    settings = PolicySettings(micro_batch_tokens=256 if is_tight else 4096)
    module = fit_given_rollouts(checkpoint("omni"), specs, steps=2, policy=settings)
    prompt = len(module.groups[0].encoded)
    alone, shared = 6 * (prompt + 8), prompt + 6 * 8
    run = sum(batch.tokens.ids.numel() for _, with_gradient, batch in module.passes if with_gradient) / 2
    assert run == (alone if is_tight else shared)
    assert module.latest_metrics["train/prompt_sharing_saving"] == pytest.approx(alone / run)
    assert caplog.text.count(f"{alone:,} tokens instead of {shared:,}") == is_tight
    assert caplog.text.count(f"raise it to {shared};") == is_tight


@pytest.mark.parametrize("order", ["VTTV", "VVTT", "TVTV", "TTVV"])
def test_video_and_long_text_groups_load_four_ranks_alike(order):
    """Charged its whole prompt for each rollout, a video group got a rank to itself: 11k, 76k, 76k and 11k tokens."""
    kinds = {"V": (8000, [200] * 16), "T": (200, [4700] * 16)}
    found = loads(Packing(24_576, 1.5), [item for kind in order for item in group(*kinds[kind])], ranks=4)
    assert max(found) <= 1.15 * sum(found) / 4


@pytest.mark.parametrize("seed", range(8))
def test_random_mixtures_are_balanced_too(seed):
    generator, samples = random.Random(seed), []
    for _ in range(16):
        prompt, longest = generator.choice([(6000, 300), (100, 3000), (1500, 1500)])
        samples += group(prompt, [generator.randint(longest // 2, longest) for _ in range(16)])
    found = loads(Packing(generator.choice([8192, 16_384]), 1.5), samples, ranks=8)
    assert max(found) <= 1.15 * sum(found) / 8


@pytest.mark.parametrize(("ranks", "budget"), [(4, 32_768), (8, 8192), (8, 16_384)])
def test_the_padding_of_uneven_responses_counts_as_load(ranks, budget):
    generator, packing = random.Random(0), Packing(budget, 1.5)
    for _ in range(4):
        samples = []
        for prompt, typical in generator.choices([(5000, 200), (250, 1500)], k=8):
            lengths = [2 + int(typical * min(generator.lognormvariate(0, 0.8), 5)) for _ in range(16)]
            samples += group(prompt, lengths)
        found = loads(packing, samples, ranks)
        assert found == [packing.load(share) for share in packing.split(samples, ranks)]
        assert max(found) <= 1.15 * sum(found) / ranks


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 32, 40])
@pytest.mark.parametrize("min_saving", [1.05, math.inf])
def test_every_rank_gets_work_even_from_fewer_groups(ranks, min_saving):
    samples = [item for length in (50, 300) for item in group(length, [1 + 37 * index % 200 for index in range(16)])]
    found = loads(Packing(500, min_saving), samples, ranks)
    assert max(found) <= sum(found) / ranks + 500
