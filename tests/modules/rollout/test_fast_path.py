"""An engine whose fast path is wrong, as CUDA graphs can be, and one that reports its groups early."""

from dataclasses import replace

import pytest
import torch

from omni.datamodules import PromptDataModule
from omni.modules import GRPO, LossSettings, OmniError, RolloutSettings
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.rollout import collector
from tests.helpers import Recorder, quiet_trainer


class WithGraphs(TorchEngine):
    """Its log-probs are off while `fault` says so."""

    def __init__(self, policy, fault):
        super().__init__(policy)
        self.fault = fault
        self.has_graphs = True
        self.calls = 0

    def can_fall_back(self):
        return self.has_graphs

    def fall_back(self):
        self.has_graphs = False

    def generate(self, requests, temperature, seed):
        self.calls += 1
        results = super().generate(requests, temperature, seed)
        if not self.fault(self):
            return results
        return [[replace(rollout, logprobs=rollout.logprobs - 1) for rollout in rollouts] for rollouts in results]


def fit(path, fault, carry_over=0.0, **trainer):
    rollout = RolloutSettings(group_size=4, max_new_tokens=12, carry_over=carry_over)
    module = GRPO(path, rollout=rollout, loss=LossSettings(importance_correction=True))
    engines = []
    module.start_engine = lambda: engines.append(WithGraphs(module.policy, fault)) or engines[0]
    recorder = Recorder()
    data = PromptDataModule(prompts_per_step=2, max_val_prompts=2)
    quiet_trainer(max_steps=2, callbacks=[recorder], limit_val_batches=1, **trainer).fit(module, datamodule=data)
    groups = [group for step in recorder.steps for group in step.groups]
    return engines[0], [group.prompt.id for group in groups], [r.logprobs for group in groups for r in group.rollouts]


@pytest.mark.parametrize("options", [{}, {"carry_over": 1.0}, {"num_sanity_val_steps": 1}], ids=str)
def test_wrong_graphs_are_left_and_the_run_is_that_of_a_healthy_engine(checkpoint, caplog, options):
    healthy, prompts, logprobs = fit(checkpoint("omni"), lambda engine: False, **options)
    assert healthy.has_graphs
    assert "CUDA graphs" not in caplog.text

    faulty, *found = fit(checkpoint("omni"), lambda engine: engine.has_graphs, **options)
    assert caplog.text.count("With CUDA graphs, vLLM and the trainer disagree") == 1
    assert (faulty.has_graphs, faulty.calls) == (False, healthy.calls + 1)
    assert found[0] == prompts
    torch.testing.assert_close(found[1], logprobs, atol=0, rtol=0)


def test_a_resumed_run_tries_its_graphs_until_it_has_seen_their_rollouts(checkpoint, caplog):
    """All four groups end with their only token, so the second step takes two that are finished, and samples none."""
    rollout = RolloutSettings(group_size=4, max_new_tokens=1, carry_over=1.0)

    def fit_until(steps, fault, saved=None):
        module = GRPO(checkpoint("omni"), rollout=rollout, loss=LossSettings(importance_correction=True))
        module.start_engine = lambda: WithGraphs(module.policy, fault)
        trainer = quiet_trainer(max_steps=steps)
        trainer.fit(module, datamodule=PromptDataModule(prompts_per_step=2, val_fraction=0), ckpt_path=saved)
        trainer.save_checkpoint("saved.ckpt")

    fit_until(1, lambda engine: False)
    fit_until(3, lambda engine: engine.has_graphs, "saved.ckpt")
    assert caplog.text.count("With CUDA graphs, vLLM and the trainer disagree") == 1


def test_an_engine_that_is_wrong_without_graphs_too_stops_the_run(checkpoint, monkeypatch):
    monkeypatch.setattr("omni.modules.engines.choice.EngineFactory.runs_the_policy_itself", False)
    with pytest.raises(OmniError, match="disagree from the start"):
        fit(checkpoint("omni"), lambda engine: True)


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])])
def test_a_finished_group_is_graded_once_while_the_others_generate(checkpoint, monkeypatch, engine):
    events = []
    start = collector.Grading.start
    finish = collector.Progress.finish
    monkeypatch.setattr(collector.Grading, "start", lambda *args: events.append("grade") or start(*args))
    monkeypatch.setattr(collector.Progress, "finish", lambda *args: events.append("returned") or finish(*args))
    module = GRPO(checkpoint("omni"), engine=engine, rollout=RolloutSettings(group_size=2, max_new_tokens=32))
    quiet_trainer(max_steps=1).fit(module, datamodule=PromptDataModule(prompts_per_step=4, val_fraction=0))
    assert events == [*["grade"] * 4, "returned"]
