"""Seeded properties of advantages and the loss, reward shaping, and the settings that are refused."""

import random
import statistics
from dataclasses import replace

import pytest
import torch
import yaml

from omni.app.options.recipes import shipped_recipes
from omni.modules import GRPO, AdvantageSettings, LossSettings, OmniError, Score, ShapingSettings
from omni.modules.algorithm.advantages import group_advantages
from omni.modules.algorithm.metrics import Means
from omni.modules.algorithm.objective import Objective
from omni.modules.algorithm.shaping import shaped_reward
from omni.modules.types.rollouts import Rollout
from tests.helpers import blank_sample

SEEDS = range(25)
REINFORCE = AdvantageSettings(estimator="reinforce_plus_plus")
CORRECTED = {"importance_correction": True, "truncation_min": 0.8, "truncation_max": 1.2}
LOSSES = [
    LossSettings(dual_clip=1.5, kl_coefficient=0.1, kl_estimator="k1", truncation="clamp", **CORRECTED),
    LossSettings(aggregation="constant", kl_coefficient=0.1, truncation="drop_sequences", **CORRECTED),
    LossSettings(aggregation="sequence", ratio_level="sequence", truncation="drop_tokens", **CORRECTED),
    LossSettings(surrogate="cispo", kl_coefficient=0.1, kl_estimator="k2", kl_on_policy_weighting=True),
]


def random_update(seed):
    """Samples with their current log-probs."""
    generator, current = random.Random(seed), {}
    for _ in range(generator.randint(2, 8)):
        base = torch.tensor([generator.uniform(-5, -1) for _ in range(generator.randint(1, 9))], dtype=torch.float64)
        engine, old, reference, now = (base + torch.tensor([generator.gauss(0, 0.2) for _ in base]) for _ in range(4))
        logprobs = {"generation_logprobs": engine, "old_logprobs": old, "reference_logprobs": reference}
        item = blank_sample(len(base), advantage=generator.gauss(0, 1), **logprobs)
        current[item] = now.requires_grad_()
    return current


def gradient(loss, current):
    return torch.cat(torch.autograd.grad(loss, list(current.values())))


def test_group_advantages_are_centred_ordered_and_blind_to_the_rewards_scale():
    for seed in SEEDS:
        generator = random.Random(seed)
        rewards = [0.0, 1.0, *(generator.choice([0, 0.15, 0.95, 1]) for _ in range(generator.randint(0, 14)))]
        count, plain = len(rewards), group_advantages(rewards, AdvantageSettings(normalize_by_std=False))
        scaled = group_advantages(rewards, AdvantageSettings())
        assert (sum(scaled), statistics.stdev(scaled)) == pytest.approx((0, 1), abs=1e-4)
        assert [a for _, a in sorted(zip(rewards, scaled, strict=True))] == sorted(scaled)
        assert group_advantages([7 * r - 3 for r in rewards], AdvantageSettings()) == pytest.approx(scaled, abs=1e-4)
        assert group_advantages(rewards[::-1], AdvantageSettings())[::-1] == pytest.approx(scaled)
        rloo = group_advantages(rewards, AdvantageSettings(leave_one_out=True, normalize_by_std=False))
        assert rloo == pytest.approx([a * count / (count - 1) for a in plain])
        assert group_advantages([generator.random()] * count, AdvantageSettings(leave_one_out=True)) == [0] * count


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_rounding_noise_is_no_spread(leave_one_out):
    settings = AdvantageSettings(leave_one_out=leave_one_out)
    noisy = [0.3] * 14 + [0.1 + 0.2]
    assert group_advantages(noisy, settings) == [0] * 15
    exact = group_advantages([1.0, *[0.3] * 15], settings)
    assert group_advantages([1.0, *noisy], settings) == pytest.approx(exact)


def test_every_recipe_that_scales_by_the_other_rollouts_bounds_the_advantage():
    """One peer that differs a little takes a lone success from 0.8 to 62."""
    rewards = [1.0, 0.15, *[0.2] * 14]
    assert group_advantages(rewards, AdvantageSettings(leave_one_out=True))[0] == pytest.approx(62, abs=0.5)
    recipes = [yaml.safe_load(path.read_text()) for path in shipped_recipes().values()]
    found = [AdvantageSettings(**recipe.get("model", {}).get("advantage", {})) for recipe in recipes]
    scaling = [settings for settings in found if settings.leave_one_out and settings.normalize_by_std]
    assert len(scaling) >= 8
    for settings in scaling:
        objective, means = Objective(settings, LossSettings(), 9), Means()
        for sign in (1, -1):
            samples = objective.with_advantages([blank_sample(2) for _ in rewards], [[sign * r for r in rewards]])
            objective.add_advantage_metrics(means, samples)
            assert samples[0].advantage == sign * 10
        assert means.compute() == {"advantage_max": 10}


def test_reinforce_plus_plus_whitens_the_tokens_that_count():
    objective = Objective(replace(REINFORCE, kl_in_reward=True), LossSettings(kl_coefficient=0.3), 9)
    without_baseline = Objective(replace(REINFORCE, subtract_group_mean=False), LossSettings(), 9)
    for seed in SEEDS:
        masked, *samples = *random_update(seed), *random_update(seed + 100)
        generator = random.Random(seed)
        rewards = [[generator.random() for _ in range(size)] for size in (2, len(samples) - 1)]
        _, *counted = objective.with_advantages([replace(masked, masked=True), *samples], rewards)
        tokens = torch.cat([item.token_advantages for item in counted])
        assert (tokens.mean(), tokens.var(correction=0)) == pytest.approx((0, 1))
        flat = without_baseline.with_advantages(samples, [[generator.random()] * len(samples)])
        assert not without_baseline.contributing(flat)


@pytest.mark.parametrize("settings", LOSSES)
def test_neither_micro_batches_nor_masked_rollouts_change_the_loss_or_its_metrics(settings):
    objective = Objective(AdvantageSettings(), settings, 9)
    for seed in SEEDS:
        current = random_update(seed)
        update = [*current, *(replace(item, masked=True) for item in random_update(seed + 100))]
        whole = objective.loss(current, current)
        parts = sum(objective.loss({item: values}, update) for item, values in current.items())
        torch.testing.assert_close((parts, gradient(parts, current)), (whole, gradient(whole, current)))
        together, apart = Means(), Means()
        objective.add_loss_metrics(together, {item: values.detach() for item, values in current.items()})
        for item, values in current.items():
            objective.add_loss_metrics(apart, {item: values.detach()})
        assert apart.compute() == pytest.approx(together.compute())


def test_each_tokens_gradient_under_ppo_cispo_and_a_constant_length():
    for seed in SEEDS:
        current = random_update(seed)
        ratio = torch.cat([(values - item.old_logprobs).exp() for item, values in current.items()]).detach()
        advantage = torch.cat([item.advantage * torch.ones_like(values) for item, values in current.items()])
        is_free = torch.where(advantage > 0, ratio < 1.2, ratio > 0.8)
        for settings, weight in (
            (LossSettings(), ratio * is_free / len(ratio)),
            (LossSettings(surrogate="cispo"), ratio.clamp(0.8, 1.2) / len(ratio)),
            (LossSettings(aggregation="constant"), ratio * is_free / (len(current) * 64)),
        ):
            loss = Objective(AdvantageSettings(), settings, 64).loss(current, current)
            torch.testing.assert_close(gradient(loss, current), -advantage * weight)


def test_an_importance_weight_that_overflows_becomes_zero():
    current = random_update(0)
    first = next(iter(current))
    first.generation_logprobs[0] = -1e4
    loss = Objective(AdvantageSettings(), LossSettings(surrogate="cispo", importance_correction=True), 9).loss(
        current, current
    )
    values = gradient(loss, current)
    assert values[0] == 0
    assert values[1:].isfinite().all() and values[1:].all()


@pytest.mark.parametrize(
    ("options", "reward", "length", "limit", "shaped"),
    [
        ({}, 3.0, 100, 100, 3.0),
        ({"target_range": (-1, 1)}, 0.25, 1, 100, -0.5),
        ({"source_range": (0, 10), "target_range": (0, 1)}, 12.0, 1, 100, 1.0),
        ({"overlong_penalty": 2}, 1.0, 80, 100, 1.0),
        ({"overlong_penalty": 2}, 1.0, 85, 100, 0.5),
        ({"overlong_penalty": 1, "target_range": (-1, 1)}, 0.0, 100, 100, -2.0),
        ({"overlong_penalty": 1}, 1.0, 3, 3, 1.0),  # a buffer of less than one token
        ({"truncated_factor": 0.5}, 1.0, 99, 100, 1.0),
        ({"truncated_factor": 0.5}, 1.0, 100, 100, 0.5),
        ({"truncated_factor": 0.5}, -1.0, 100, 100, -1.0),
    ],
)
def test_shaping(options, reward, length, limit, shaped):
    rollout = Rollout(torch.zeros(length), torch.zeros(length), length == limit, score=Score(reward))
    assert shaped_reward(rollout, limit, ShapingSettings(**options)) == pytest.approx(shaped)


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        (AdvantageSettings, {"kl_in_reward": True}, "kl_in_reward does not apply"),
        (AdvantageSettings, {"subtract_group_mean": False}, "Set it to true"),
        (AdvantageSettings, {"estimator": "reinforce_plus_plus", "leave_one_out": True}, "Set it to false"),
        (AdvantageSettings, {"lower_bound": 0.5}, "0 or less"),
        (LossSettings, {"dual_clip": 1}, "above 1"),
        (LossSettings, {"surrogate": "cispo", "dual_clip": 3}, "cispo"),
        (LossSettings, {"truncation": "clamp", "truncation_max": 2}, "importance_correction"),
        (LossSettings, {"truncation": "clamp", "importance_correction": True}, "truncation_max"),
        (LossSettings, CORRECTED, "no effect"),
        (
            LossSettings,
            {"truncation": "drop_sequences", "ratio_level": "sequence", "aggregation": "sequence", **CORRECTED},
            "ratio_level `token`",
        ),
        (ShapingSettings, {"overlong_buffer": 512}, "share of the token limit"),
        (ShapingSettings, {"source_range": (0, 5)}, "no effect"),
        (ShapingSettings, {"target_range": (1, 0)}, "lower, higher"),
        (ShapingSettings, {"truncated_factor": 0, "overlong_penalty": 1}, "only one"),
        (GRPO, {"name_or_path": "any", "advantage": replace(REINFORCE, kl_in_reward=True)}, "kl_coefficient above 0"),
    ],
)
def test_a_senseless_combination_is_refused(kind, options, complaint):
    with pytest.raises(OmniError, match=complaint):
        kind(**options)
