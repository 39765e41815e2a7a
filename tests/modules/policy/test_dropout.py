"""`model.lora.dropout` changes the gradient, and nothing else."""

import pytest
import torch

from omni.datamodules.datamodule import Steps
from omni.modules import LoRASettings, LossSettings, OmniError, OptimizerSettings, PolicySettings
from omni.modules.policy.batching import plain_batch
from omni.modules.types.rollouts import Step
from tests.app.run.accidents import assert_same_state, fit, state, write_inputs
from tests.helpers import (
    assert_same_gradients,
    encode,
    fit_given_rollouts,
    gradients_of,
    question,
    quiet_trainer,
    sample,
)
from tests.modules.policy.test_adapters import adapted

GROUPS = [(question(), [(9, 1.0), (7, 0.0)]), (question(text="And?"), [(5, 0.0), (8, 1.0)])]


@pytest.mark.parametrize(("kind", "target"), [("llama", "q_proj"), ("omni", "experts"), ("qwen3-moe", "experts")])
def test_it_is_on_only_in_an_updates_passes_with_gradients_and_is_recomputed_alike(checkpoint, kind, target):
    policy = adapted(checkpoint(kind), targets=[target], dropout=0.5)
    batch = plain_batch([sample(encode(policy, question()), 12)])

    def passed(seed):
        policy.zero_grad()
        with policy.dropping_out(seed):
            logprobs = policy(batch)
            logprobs.sum().backward()
        return logprobs.detach(), gradients_of(policy)

    plain = policy(batch).detach()
    random_state = torch.get_rng_state()
    first, gradients = passed(1)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not torch.allclose(first, plain, atol=1e-3)
    assert not torch.allclose(first, passed(2)[0], atol=1e-3)
    with policy.dropping_out(1), torch.no_grad():
        torch.testing.assert_close(policy(batch), plain, atol=1e-5, rtol=0)
    assert torch.equal(policy(batch), plain)
    policy.decoder.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_gradients(passed(1)[1], gradients)


@pytest.mark.parametrize("sharing", ["always", "never"])
def test_it_is_taken_neither_for_a_change_of_the_policy_nor_for_a_fault_of_the_engine(checkpoint, sharing):
    def trained(dropout):
        return fit_given_rollouts(
            checkpoint("llama"),
            GROUPS,
            steps=2,
            lora=LoRASettings(rank=2, dropout=dropout),
            policy=PolicySettings(share_prompts=sharing),
            loss=LossSettings(importance_correction=True),
            optimizer=OptimizerSettings(learning_rate=0.01),
        )

    module, plain = trained(0.5), trained(0.0)
    for name in ("ratio_min", "ratio_max", "token_mult_prob_error", "importance_weight_mean"):
        assert module.latest_metrics[f"train/{name}"] == pytest.approx(1, abs=1e-4)
    assert module.policy.shares_prompts == (sharing == "always")
    with pytest.raises(AssertionError):
        assert_same_gradients(module.gradients[0], plain.gradients[0], tolerance=0.1)


def test_a_later_update_is_not_clipped_for_it(checkpoint):
    module = fit_given_rollouts(
        checkpoint("llama"),
        GROUPS,
        lora=LoRASettings(rank=2, dropout=0.5),
        optimizer=OptimizerSettings(learning_rate=0.01),
    )
    module.optimizer_settings = OptimizerSettings(learning_rate=0, rollouts_per_update=2)
    quiet_trainer(max_steps=1).fit(module, Steps(1, lambda _: Step(None, len(GROUPS))))
    assert [module.latest_metrics[f"train/ratio_{end}"] for end in ("min", "max")] == pytest.approx([1, 1], abs=1e-4)


def test_a_resumed_run_draws_the_same_masks(checkpoint):
    write_inputs(checkpoint("llama"))
    options = "--model.lora.rank 2 --model.lora.dropout 0.3 --model.optimizer.rollouts_per_update 4"
    options += " --trainer.limit_val_batches 0 --trainer.max_steps"
    assert [fit(f"{options} 2", "whole"), fit(f"{options} 1"), fit(f"{options} 2")] == [0, 0, 0]
    assert_same_state(state("run", 2), state("whole", 2))


def test_it_needs_adapters_and_adapters_need_a_higher_rate(checkpoint, caplog):
    with pytest.raises(OmniError, match="below 1"):
        LoRASettings(rank=2, dropout=1)
    with pytest.raises(OmniError, match="needs adapters"):
        fit_given_rollouts(checkpoint("llama"), GROUPS, lora=LoRASettings(dropout=0.1))
    for rate, remarks in ((1e-5, 0), (1e-6, 1)):
        optimizer = OptimizerSettings(learning_rate=rate)
        fit_given_rollouts(checkpoint("llama"), GROUPS, lora=LoRASettings(rank=2), optimizer=optimizer)
        assert caplog.text.count("a rate for whole weights") == remarks
