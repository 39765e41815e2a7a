"""From given rollouts to gradients, through the real module and trainer."""

from dataclasses import replace

import pytest
import torch

from omni.modules import AdvantageSettings, LossSettings, OmniError, OptimizerSettings, PolicySettings
from omni.modules.algorithm.advantages import group_advantages
from omni.modules.algorithm.schedule import learning_rate
from omni.modules.policy.batching import plain_batch
from omni.modules.types.samples import Sample
from tests.helpers import (
    GivenRollouts,
    assert_same_gradients,
    encode,
    fit_given_rollouts,
    gradients_of,
    load_policy,
    question,
)

MIXED = (question(1), [(1, 1.0), (3, 0.0), (50, 0.2), (200, 1.0)])
TEXT = (question(0), [(4, 0.0), (9, 1.0), (2, 0.0)])
FLAT = (question(1, seed=1), [(6, 1.0), (11, 1.0)])
REINFORCE = AdvantageSettings(estimator="reinforce_plus_plus")


def textbook_gradient(path, module, aggregation):
    """On-policy GRPO written out: every rollout alone, every rollout counted."""
    policy, terms = load_policy(path), []
    for group in module.groups:
        advantages = group_advantages([rollout.score.reward for rollout in group.rollouts], AdvantageSettings())
        encoded = encode(policy, group.prompt.messages)
        for rollout, advantage in zip(group.rollouts, advantages, strict=True):
            terms.append(-advantage * policy(plain_batch([Sample.of_rollout(encoded, rollout)])))
    (torch.cat(terms) if aggregation == "token" else torch.stack([term.mean() for term in terms])).mean().backward()
    return {f"policy.{name}": gradient for name, gradient in gradients_of(policy).items()}


@pytest.mark.parametrize("aggregation", ["token", "sequence"])
@pytest.mark.parametrize("sharing", ["always", "never"])
def test_the_gradient_is_the_textbooks_at_any_micro_batch_size(checkpoint, aggregation, sharing):
    """The flat group gets no pass, yet counts in the denominator."""
    passes = []
    for budget in (1, 250, 4096):
        module = fit_given_rollouts(
            checkpoint("omni"),
            [MIXED, FLAT, TEXT],
            policy=PolicySettings(micro_batch_tokens=budget, share_prompts=sharing, head_chunk_tokens=budget),
            loss=LossSettings(aggregation=aggregation),
        )
        assert_same_gradients(module.gradients[0], textbook_gradient(checkpoint("omni"), module, aggregation))
        assert module.rollouts_seen("policy", with_gradient=True) == 7
        passes.append(sum(with_gradient for _, with_gradient, _ in module.passes))
    # Rows that cannot be packed take a second pass rather than pad the short ones.
    assert passes[0] == 7 > passes[1] > passes[2] == (2 if sharing == "never" else 1)


@pytest.mark.parametrize(
    ("loss", "per_update", "old", "reference", "trained"),
    [
        (LossSettings(), None, 0, 0, 7),
        (LossSettings(), 4, 3, 0, 7),  # the first update needs no old pass, nor does the flat group
        (LossSettings(kl_coefficient=0.1), None, 0, 9, 9),
        (LossSettings(sequence_error_threshold=2), None, 9, 0, 7),
    ],
)
def test_no_pass_without_a_purpose(checkpoint, loss, per_update, old, reference, trained):
    module = fit_given_rollouts(
        checkpoint("omni"),
        [MIXED, FLAT, TEXT],
        loss=loss,
        policy=PolicySettings(share_prompts="never"),  # without the start-up comparison's passes
        optimizer=OptimizerSettings(rollouts_per_update=per_update),
    )
    assert module.rollouts_seen("policy", with_gradient=False) == old
    assert module.rollouts_seen("reference", with_gradient=False) == reference
    assert module.rollouts_seen("policy", with_gradient=True) == trained
    assert (module.reference is not None) == bool(reference)


@pytest.mark.parametrize(
    ("settings", "old", "reference", "trained"),
    [
        ({"loss": LossSettings(importance_correction=True, force_on_policy=True)}, 0, 0, 7),
        ({"advantage": REINFORCE}, 5, 0, 9),  # whitening moves the flat group off 0
        ({"advantage": replace(REINFORCE, kl_in_reward=True), "loss": LossSettings(kl_coefficient=0.1)}, 9, 9, 9),
    ],
)
def test_other_objectives_make_just_the_passes_that_they_need(checkpoint, settings, old, reference, trained):
    policy, optimizer = PolicySettings(share_prompts="never"), OptimizerSettings(rollouts_per_update=4)
    short = (question(0), [(1, 1.0), (3, 0.0), (5, 0.2), (8, 1.0)])
    module = fit_given_rollouts(checkpoint("omni"), [short, FLAT, TEXT], policy=policy, optimizer=optimizer, **settings)
    passes = (("policy", False), ("reference", False), ("policy", True))
    assert [module.rollouts_seen(*kind) for kind in passes] == [old, reference, trained]
    assert ("train/kl" in module.latest_metrics) == bool(reference)


def test_two_images_under_one_question_stay_two_groups(checkpoint):
    """With nothing to train on, the optimizer still steps and agreement is still measured."""
    specs = [(question(1, seed), [(5, reward)] * 4) for seed, reward in ((0, 0.0), (1, 1.0))]
    optimizer = OptimizerSettings(learning_rate=0.1, weight_decay=0.5)
    module = fit_given_rollouts(checkpoint("omni"), specs, optimizer=optimizer)
    assert torch.equal(module.groups[0].encoded.ids, module.groups[1].encoded.ids)
    assert module.rollouts_seen("policy", with_gradient=True) == 0
    assert module.latest_metrics["train/grad_norm"] == 0
    assert module.latest_metrics["train/token_mult_prob_error"] == pytest.approx(1, abs=1e-4)
    torch.testing.assert_close(module.policy.head.weight, 0.95 * load_policy(checkpoint("omni")).head.weight)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_later_updates_see_the_new_weights_and_a_step_counts_once(checkpoint, precision):
    module = fit_given_rollouts(
        checkpoint("omni"),
        [MIXED, MIXED, TEXT],
        trainer={"precision": precision},
        steps=2,
        policy=PolicySettings(activation_checkpointing=True, share_prompts="always"),
        loss=LossSettings(kl_coefficient=0.01),
        optimizer=OptimizerSettings(learning_rate=3e-3, rollouts_per_update=4, max_grad_norm=0.01),
    )
    assert (module.global_step, len(module.gradients)) == (2, 6)
    assert module.passes[-1][2].branches is not None
    metrics = module.latest_metrics
    assert metrics["train/clip_fraction"] > 0
    assert metrics["train/kl"] > 1e-3
    assert metrics["train/token_mult_prob_error"] < (1.0001 if precision == "32-true" else 1.05)
    assert metrics["train/grad_norm"] > 0.1
    for gradient in module.gradients:
        assert torch.nn.utils.get_total_norm(gradient.values()) == pytest.approx(0.01, rel=1e-3)
        assert {tensor.dtype for tensor in gradient.values()} == {torch.float32}
    reference = {name: tensor.float() for name, tensor in module.reference.state_dict().items()}  # some are bf16
    initial = load_policy(checkpoint("omni")).state_dict()
    torch.testing.assert_close(reference, {name: tensor.float() for name, tensor in initial.items()})


def test_masked_rollouts_leave_the_loss_and_its_denominator_but_not_the_baseline(checkpoint):
    settings = {"loss": LossSettings(mask_truncated=True), "advantage": AdvantageSettings(normalize_by_std=False)}
    masked = fit_given_rollouts(checkpoint("omni"), [(question(1), [(5, 1.0), (30, 0.0, True)])], **settings)
    assert masked.latest_metrics["train/masked_fraction"] == 0.5
    assert masked.latest_metrics["train/loss"] == pytest.approx(-0.5)


def test_a_rollout_above_the_error_threshold_is_masked_but_still_reported(checkpoint, monkeypatch):
    make = GivenRollouts._group

    def with_one_wrong(self, *spec):
        group = make(self, *spec)
        group.rollouts[0].logprobs.sub_(1)
        return group

    monkeypatch.setattr(GivenRollouts, "_group", with_one_wrong)
    module = fit_given_rollouts(checkpoint("omni"), [TEXT], loss=LossSettings(sequence_error_threshold=2))
    assert module.rollouts_seen("policy", with_gradient=True) == 2
    assert module.latest_metrics["train/token_mult_prob_error"] == pytest.approx((4 * torch.e + 11) / 15, rel=1e-4)


def test_a_loss_that_is_not_finite_stops_the_run_before_the_update(checkpoint, monkeypatch):
    updates = []
    monkeypatch.setattr(
        "omni.modules.algorithm.objective.group_advantages", lambda rewards, _: [torch.inf] * len(rewards)
    )
    monkeypatch.setattr(GivenRollouts, "on_before_optimizer_step", lambda self, optimizer: updates.append(1))
    with pytest.raises(OmniError, match=r"Step 1 gave a loss of .*inf.*not applied"):
        fit_given_rollouts(checkpoint("omni"), [TEXT])
    assert not updates


def test_pure_bf16_is_refused(checkpoint):
    with pytest.raises(OmniError, match="bf16-mixed"):
        fit_given_rollouts(checkpoint("omni"), [TEXT], trainer={"precision": "bf16-true"})


def test_the_schedule():
    constant = OptimizerSettings(learning_rate=2.0, warmup_steps=4, warmup_start_factor=0.2)
    assert [learning_rate(constant, step, 9) for step in range(6)] == pytest.approx([0.4, 0.8, 1.2, 1.6, 2, 2])
    cosine = OptimizerSettings(learning_rate=2.0, warmup_steps=2, schedule="cosine", final_learning_rate=1.0)
    assert [learning_rate(cosine, step, 10) for step in (2, 6, 10)] == pytest.approx([2, 1.5, 1])


def test_warm_up_advances_once_per_step(checkpoint):
    optimizer = OptimizerSettings(learning_rate=1e-3, warmup_steps=10, warmup_start_factor=0, rollouts_per_update=1)
    module = fit_given_rollouts(checkpoint("omni"), [TEXT], steps=3, optimizer=optimizer)
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(2e-4)
