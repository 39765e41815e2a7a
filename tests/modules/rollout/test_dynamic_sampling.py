"""Which groups a step trains on, and how many it draws for them."""

import statistics
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.datamodules import RewardSettings
from omni.modules import RolloutSettings, Score, ShapingSettings
from omni.modules.algorithm.shaping import is_informative
from omni.modules.types.rollouts import Group, Rollout
from tests.helpers import fit_given_rollouts, question, read_jsonl
from tests.modules.methods.test_training import fit


def test_keyed_on_correctness_it_drops_a_group_of_wrong_answers(checkpoint):
    """Tiny rewards would become full-size advantages. The other group's lone success stays, with all its peers."""
    wrong = (question(), [(2, -0.01), (3, -0.02), (4, -0.03), (5, -0.04)])
    mixed = (question(), [(2, 1.0), (3, 0.0), (4, 0.0)])
    for key, trained in (("reward", 7), ("correctness", 3)):
        module = fit_given_rollouts(checkpoint("omni"), [wrong, mixed], rollout=RolloutSettings(dynamic_sampling=key))
        assert module.rollouts_seen("policy", with_gradient=True) == trained
        assert module.latest_metrics["train/reward"] == pytest.approx(0.9 / 7)


def test_a_length_penalty_does_not_save_a_flat_group(checkpoint):
    """Small differences from shaping would become full-size advantages."""
    module = fit_given_rollouts(
        checkpoint("omni"),
        [(question(), [(8, 0.0), (9, 0.0), (10, 0.0)])],
        rollout=RolloutSettings(dynamic_sampling="reward", max_new_tokens=10),
        shaping=ShapingSettings(overlong_penalty=1),
    )
    assert module.rollouts_seen("policy", with_gradient=True) == 0
    assert (module.latest_metrics["train/reward"], module.latest_metrics["train/shaped_reward"]) == (0, -0.5)


def test_what_counts_as_a_difference():
    def group(*scores):
        return Group(None, None, tuple(Rollout(None, None, False, score=score) for score in scores))

    assert not is_informative(group(Score(1, True), Score(0, False, error="timed out")), "correctness")
    assert is_informative(group(Score(0.2), Score(0.3)), "correctness")  # no verdicts, so the reward decides
    assert not is_informative(group(Score(0.2), Score(0.2)), "correctness")
    assert not is_informative(group(Score(0.3), Score(0.1 + 0.2)), "reward")


def test_a_step_draws_until_it_is_full_and_reports_all_that_it_sampled(checkpoint):
    rollout = {"dynamic_sampling": "correctness", "max_draws": 30}
    _, recorder = fit(checkpoint("omni"), 1, 2, data={"prompts_per_step": 4}, rollout=rollout)
    (step,), (metrics,) = recorder.steps, recorder.metrics
    informative = [is_informative(group, "correctness") for group in step.groups]
    assert sum(informative[:-4]) < 4 == metrics["train/kept_groups"] <= sum(informative)
    assert 4 < len(step.groups) == 4 * metrics["train/draws"] == step.source.position
    scores = [rollout.score for group in step.groups for rollout in group.rollouts]
    assert metrics["train/accuracy"] == pytest.approx(statistics.fmean(score.correct for score in scores))
    assert [bool(group.encoded.media) for group in step.groups[1:]] == informative[1:]


def test_a_step_that_stays_short_says_so_and_still_checks_the_engine(checkpoint, caplog):
    data = {"prompts_per_step": 2, "rewards": [RewardSettings("first_match", options={"pattern": "never written"})]}
    module, recorder = fit(checkpoint("omni"), 1, 2, data=data, rollout={"dynamic_sampling": "reward", "max_draws": 3})
    (metrics,) = recorder.metrics
    assert [metrics[f"train/{name}"] for name in ("draws", "kept_groups", "grad_norm")] == [3, 0, 0]
    assert metrics["train/token_mult_prob_error"] == pytest.approx(1, abs=1e-4)
    assert module.global_step == 1
    assert "trains on 0 groups instead of 2: no more of the 6 sampled" in caplog.text
    assert metrics["train/no_answer_fraction"] == 1
    assert "dynamic sampling left out 6 of 6 groups" in caplog.text
    assert caplog.text.count("Likely cause") == 1
    assert "The reward `first_match` reads" in caplog.text


def test_a_resumed_run_draws_and_learns_the_same():
    """Eight prompts, 2 a step, stopped after 3 and after 4 steps."""
    rows = "".join(f"Which colour is number {n}?,red\n" for n in range(8))
    Path("rows.csv").write_text(f"question,answer\n{rows}")
    options = "fit -c tiny.yaml -c dapo.yaml --data.train rows.csv --data.prompts_per_step 2 --data.val_fraction 0"
    options += " --model.rollout.max_new_tokens 5 --model.rollout.group_size 3 --model.rollout.max_draws 3"
    options += " --model.optimizer.warmup_steps 6 --log.train_groups 6"
    rewards = [
        "--data.rewards",
        "[{name: first_match, options: {pattern: 'red|green|blue|yellow', with_thinking: true}}]",
    ]
    for folder, steps in (("whole", 8), ("parts", 3), ("parts", 4), ("parts", 8)):
        assert (
            run([*f"{options} --trainer.default_root_dir {folder} --trainer.max_steps {steps}".split(), *rewards]) == 0
        )

    def outcome(folder):
        metrics = [
            {k: v for k, v in r.items() if k.startswith("train/")} for r in read_jsonl(f"{folder}/metrics.jsonl")
        ]
        return metrics, [read_jsonl(path) for path in sorted(Path(folder, "rollouts").iterdir())]

    metrics, logged = outcome("whole")
    assert outcome("parts") == (metrics, logged)
    assert len({record["train/draws"] for record in metrics}) > 1
    whole, parts = (torch.load(f"{name}/checkpoints/step-000008.ckpt")["state_dict"] for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)

    for record, groups in zip(metrics, logged, strict=True):
        kept = [group["rollouts"] for group in groups if group["rollouts"][0]["advantage"] is not None]
        assert (len(kept), len(groups)) == (record["train/kept_groups"], 2 * record["train/draws"])
        for rollouts in kept:
            shaped = [2 * rollout["reward"] - 1 - (rollout["tokens"] == 5) for rollout in rollouts]
            assert [rollout["shaped_reward"] for rollout in rollouts] == shaped
            expected = [(reward - statistics.fmean(shaped)) / statistics.stdev(shaped) for reward in shaped]
            assert [rollout["advantage"] for rollout in rollouts] == pytest.approx(expected, abs=1e-4)
