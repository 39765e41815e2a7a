"""Which rank runs which samples, in which micro-batches. Loads are counted on the batches that would really run."""

import math
import random
from itertools import chain

import pytest
import torch

from omni.modules import PolicySettings
from omni.modules.training.packing import Packing
from omni.modules.types.rollouts import Encoded
from omni.modules.types.samples import Branches
from tests.full_size.lengths import CLEVR, MMPR, draw_groups
from tests.helpers import fit_given_rollouts, question, sample


def group(prompt_length, lengths):
    prompt = Encoded.of_tokens(torch.zeros(prompt_length, dtype=torch.long))
    return [sample(prompt, length) for length in lengths]


def batches(packing, samples, ranks=1):
    """For each pass, the micro-batch of each rank that has one."""
    passes = [[packing.micro_batch(load) for load in loads if load] for loads in packing.plan(samples, ranks).passes]
    run = [item for of_pass in passes for batch in of_pass for item in batch.samples]
    assert sorted(map(id, run)) == sorted(map(id, samples))
    return passes


def size(batch):
    return batch.tokens.ids.numel()


def real_tokens(packing, samples):
    return sum(size(batch) for (batch,) in batches(packing, samples))


def slowest_over_mean(packing, samples, ranks):
    """Each pass waits for its largest micro-batch."""
    passes = batches(packing, samples, ranks)
    assert len(passes[0]) == min(ranks, len(samples))
    return sum(max(map(size, of_pass)) for of_pass in passes) * ranks / sum(map(size, chain(*passes)))


def test_the_path_is_chosen_by_cost_and_both_go_into_one_pass():
    samples = group(400, [10] * 4) + group(10, [200] * 4)
    ((batch,),) = batches(Packing(10_000, min_saving=1.5), samples)
    assert batch.branches == (Branches(0, (209,) * 4), Branches(400, (9,) * 4))
    assert batch.tokens.ids.shape == (1, 4 * 209 + 400 + 4 * 9)


@pytest.mark.parametrize(("padding_cost", "is_shared"), [(1.0, False), (0.15, True)])
def test_sharing_must_pay_for_the_padding_that_it_needs(padding_cost, is_shared):
    ((batch,),) = batches(Packing(10_000, 1.05, padding_cost=padding_cost), group(100, [20] * 7 + [400]))
    assert batch.shares_prefixes == is_shared


@pytest.mark.parametrize(("min_saving", "packs"), [(0, True), (1.5, True), (math.inf, True), (math.inf, False)])
@pytest.mark.parametrize("ranks", [1, 3])
def test_micro_batches_keep_the_budget_and_every_sample(min_saving, packs, ranks):
    samples = [item for length in (30, 70, 500) for item in group(length, (50, 3, 120, 1, 40))]
    found = list(chain(*batches(Packing(256, min_saving, packs), samples, ranks)))
    assert all(size(batch) <= 256 or len(batch.samples) == 1 for batch in found)
    assert len(found) < len(samples)
    assert packs or all(batch.branches is None for batch in found)


def test_no_samples_need_no_pass():
    assert Packing(256, 1.5).plan([], ranks=4).passes == []


def test_a_group_that_fits_is_not_cut_to_fill_another_groups_batch():
    samples = group(3000, [101] * 16) + group(3000, [101] * 16)
    assert real_tokens(Packing(8192, 1.5), samples) == 2 * (3000 + 16 * 100)


def test_a_prompt_near_the_budget_leaves_the_shared_path_and_the_loss_is_counted():
    """Sharing would give up Mamba's fused kernel, and save nothing."""
    samples, tight = group(8000, [256] * 16), Packing(8192, 1.5)
    assert all(batch.branches is None for (batch,) in batches(tight, samples))
    sharing = tight.sharing([samples], ranks=1)
    assert sharing.tokens == sharing.unshared_tokens == real_tokens(tight, samples) == 132_080
    assert sharing.ideal_tokens == real_tokens(Packing(sharing.ideal_budget, 1.5), samples) == 12_080


def test_a_group_is_cut_into_as_many_pieces_as_there_are_ranks():
    (found,) = batches(Packing(24_576, 1.5), group(8000, [257] * 16), ranks=4)
    assert [size(batch) for batch in found] == [8000 + 4 * 256] * 4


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
    samples = [item for kind in order for item in group(*kinds[kind])]
    assert slowest_over_mean(Packing(24_576, 1.5), samples, ranks=4) <= 1.15


@pytest.mark.parametrize("seed", range(8))
def test_random_mixtures_are_balanced_too(seed):
    generator, samples = random.Random(seed), []
    for _ in range(16):
        prompt, longest = generator.choice([(6000, 300), (100, 3000), (1500, 1500)])
        samples += group(prompt, [generator.randint(longest // 2, longest) for _ in range(16)])
    assert slowest_over_mean(Packing(generator.choice([8192, 16_384]), 1.5), samples, ranks=8) <= 1.15


@pytest.mark.parametrize(("ranks", "budget"), [(4, 32_768), (8, 8192), (8, 16_384)])
def test_the_padding_of_uneven_responses_counts_as_load(ranks, budget):
    generator, packing = random.Random(0), Packing(budget, 1.5)
    for _ in range(4):
        samples = []
        for prompt, typical in generator.choices([(5000, 200), (250, 1500)], k=8):
            lengths = [2 + int(typical * min(generator.lognormvariate(0, 0.8), 5)) for _ in range(16)]
            samples += group(prompt, lengths)
        plan = packing.plan(samples, ranks)
        assert plan.slowest_cost <= 1.15 * sum(piece.cost for piece in plan.pieces) / ranks
        for load in filter(None, chain(*plan.passes)):
            batch = packing.micro_batch(load)
            shared = [group for group in batch.branches or () if group.prompt]
            padding = sum(len(group.responses) * max(group.responses) - sum(group.responses) for group in shared)
            assert sum(piece.cost for piece in load) == size(batch) + padding


@pytest.mark.parametrize(("task", "ranks", "limit", "bound"), [(CLEVR, 8, 4096, 1.15), (MMPR, 8, 7392, 1.6)])
def test_the_updates_of_a_recipe_keep_the_ranks_busy(task, ranks, limit, bound):
    """In real tokens. Many of MMPR's groups are flat, which leaves an update fewer rollouts to even out."""
    slowest = real = 0
    for seed in range(4):
        drawn = draw_groups(task, 32, 16, limit, seed)
        for start in range(0, 32, 2):
            update = [
                s for each in drawn[start : start + 2] if not each.is_flat for s in group(task.prompt, each.lengths)
            ]
            passes = batches(Packing(8192, 1.5), update, ranks)
            slowest += sum(max(map(size, of_pass)) for of_pass in passes)
            real += sum(map(size, chain(*passes)))
    assert slowest <= bound * real / ranks


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 32, 40])
@pytest.mark.parametrize("min_saving", [1.05, math.inf])
def test_every_rank_gets_work_even_from_fewer_groups(ranks, min_saving):
    samples = [item for length in (50, 300) for item in group(length, [1 + 37 * index % 200 for index in range(16)])]
    passes = batches(Packing(500, min_saving), samples, ranks)
    assert len(passes[0]) == min(ranks, len(samples))
    assert sum(max(map(size, of_pass)) for of_pass in passes) <= sum(map(size, chain(*passes))) / ranks + 500
