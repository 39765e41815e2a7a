"""Which samples a team splits, and what cannot be split."""

import random
from dataclasses import replace

import pytest

from omni.modules import OmniError, PolicySettings, ShardingSettings
from omni.modules.distributed.context import deal_heads
from omni.modules.families.loading import load_family
from omni.modules.families.nemotron.mamba import BranchingMamba
from omni.modules.policy.batching import row_length
from omni.modules.sharding import parallel
from omni.modules.training.packing import Packing
from omni.modules.training.splitting import Splitting
from omni.modules.training.startup.splitting import check_splittable
from tests.helpers import fit_given_rollouts, question
from tests.models import causal
from tests.modules.training.test_packing import group

BUDGET = 8192
TEAMS_OF_4 = Splitting(BUDGET, 1.05, team_size=4)


def split_samples(plan):
    return [sample for piece in plan.pieces if piece.is_split for sample in piece.samples]


def test_short_samples_get_the_plan_of_a_run_without_teams():
    samples = [*group(700, range(100, 7000, 400)), *group(50, [BUDGET - 49])]
    assert TEAMS_OF_4.plan(samples, 8) == Packing(BUDGET, 1.05).plan(samples, 8)


def test_short_samples_run_whole_on_the_teams_that_a_long_one_leaves():
    long, *short = group(20, [30_000, *[6000] * 12])
    plan = TEAMS_OF_4.plan([long, *short], 16)
    assert len(plan.passes) == 1
    assert split_samples(plan) == [long]


def test_a_long_prompt_is_split_once_for_all_its_responses():
    samples = group(7000, [100] * 7 + [2000])
    (piece,) = Splitting(BUDGET, 1.05, padding_cost=0.15, team_size=4).plan(samples, 4).pieces
    assert piece.is_split and piece.is_shared and len(piece.samples) == 8


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_each_sample_runs_once_and_no_rank_exceeds_its_budget(seed, packs):
    draw = random.Random(seed)
    size = draw.choice([2, 3, 4])
    ranks = size * draw.randint(1, 4)
    groups = [(draw.randint(1, 90), [draw.randint(1, 10 ** draw.randint(1, 2)) for _ in range(6)]) for _ in range(4)]
    samples = [sample for prompt, lengths in groups for sample in group(prompt, lengths)]
    packing = Splitting(100, 1.05, packs, team_size=size)
    plan = packing.plan(samples, ranks)
    assert sorted(id(sample) for rank in range(ranks) for sample in plan.samples_of(rank)) == sorted(map(id, samples))
    assert {sample for sample in samples if row_length(sample) > 100} <= set(split_samples(plan))
    for loads in plan.passes:
        assert len(loads) == ranks
        for rank, load in filter(lambda each: each[1], enumerate(loads)):
            batch = packing.micro_batch(load)
            assert batch.tokens.ids.numel() <= 100 * (size if batch.is_split else 1)
            assert not batch.is_split or (rank % size == 0 and not any(loads[rank + 1 : rank + size]))


@pytest.mark.parametrize(
    ("micro_batch_tokens", "size", "expected"),
    [(32768, 1, 32768), (32768, 4, 8192), (4096, 4, 4096), (65536, 4, 16384)],
)
def test_the_size_alone_divides_the_longest_pass(micro_batch_tokens, size, expected):
    assert PolicySettings(context_length=32768, micro_batch_tokens=micro_batch_tokens).pass_budget(size) == expected


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("wanted", [100, 8192, 8193, 50_000])
def test_the_setting_that_a_warning_advises_gives_the_budget_that_it_wants(wanted, size):
    advised = PolicySettings(context_length=32768).micro_batch_tokens_for(wanted, size)
    assert PolicySettings(context_length=32768, micro_batch_tokens=advised).pass_budget(size) == wanted


def test_the_budget_that_would_save_a_split_group_from_being_cut_is_a_ranks_share_of_it():
    updates = [[sample for _ in range(8) for sample in group(30_000, [1001] * 8)]]
    sharing = TEAMS_OF_4.sharing(updates, 8)
    assert sharing.tokens > 2 * sharing.ideal_tokens
    assert sharing.ideal_budget == 38_000 // 4
    assert replace(TEAMS_OF_4, budget=sharing.ideal_budget).sharing(updates, 8).tokens == sharing.ideal_tokens


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 64])
@pytest.mark.parametrize(("count", "key_count"), [(32, 2), (64, 8), (28, 4), (9, 3), (4, 4), (1, 1)])
def test_every_head_is_on_a_rank_with_its_key(count, key_count, ranks):
    heads, keys = deal_heads(count, key_count, ranks)
    assert heads[:count] == tuple(range(count))
    assert len(heads) < count + ranks and len(heads) % ranks == len(keys) % ranks == 0
    assert [key for key in keys for _ in range(len(heads) // len(keys))] == [h * key_count // count for h in heads]


def test_a_key_head_is_sent_no_more_often_than_it_must():
    assert deal_heads(32, 2, 4)[1] == (0, 0, 1, 1)
    assert deal_heads(64, 8, 4)[1] == tuple(range(8))


def test_a_size_that_does_not_divide_the_ranks_is_refused_before_the_model_loads(checkpoint, monkeypatch):
    monkeypatch.setattr(parallel, "load_model", None)
    with pytest.raises(OmniError, match="context_parallel_size is 2, which does not divide the 1 rank of this run"):
        fit_given_rollouts(checkpoint("llama"), [(question(), [])], sharding=ShardingSettings(context_parallel_size=2))


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("Lfm2", {"layer_types": ["conv", "full_attention"]}, "its layers of type conv"),
        ("Mamba", {}, "its layers of type linear_attention"),
        ("GPTJ", {"rotary_dim": 8}, "its code computes attention in a way of its own"),
        ("Phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}, "its rotary embedding"),
    ],
)
def test_a_model_that_cannot_split_is_refused(tmp_path, name, fields, cause):
    family = load_family(str(causal(name, tmp_path, **fields)), PolicySettings())
    check_splittable(family, 1, 2)
    with pytest.raises(OmniError, match=f"cannot split a sequence over ranks: {cause}.*context_parallel_size to 1"):
        check_splittable(family, 2, 2)


def test_a_recurrent_layer_must_say_that_it_can_split(checkpoint, monkeypatch):
    family = load_family(checkpoint("omni"), PolicySettings())
    check_splittable(family, 2, 4)
    monkeypatch.setattr(BranchingMamba, "can_split", False)
    with pytest.raises(OmniError, match="its Mamba layers need whole rows"):
        check_splittable(family, 2, 4)
