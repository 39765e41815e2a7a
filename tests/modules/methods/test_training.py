"""Whole runs through the Python API and a stock Trainer."""

import gc
import random
from dataclasses import replace
from types import SimpleNamespace

import datasets
import pytest
import torch

from omni.datamodules import DatasetSettings, PromptDataModule, RewardSettings
from omni.datamodules.generated.scenes import Colors
from omni.datamodules.media.images import ImageFile
from omni.modules import (
    GRPO,
    GuardSettings,
    LossSettings,
    OmniError,
    OptimizerSettings,
    PolicySettings,
    RolloutSettings,
    VLLMSettings,
)
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.engines.vllm_engine import VLLMEngine
from omni.modules.families.nemotron.omni import Omni
from omni.modules.policy.policy import Policy
from omni.modules.training.guards import Guard
from tests.helpers import Recorder, blank_sample, quiet_trainer


def fit(path, steps, group_size=8, data=None, trainer=None, rollout=None, **settings):
    rollout = RolloutSettings(group_size=group_size, max_new_tokens=4, val_temperature=0, **rollout or {})
    settings.setdefault("optimizer", OptimizerSettings(learning_rate=1e-3))
    module, recorder = GRPO(path, rollout=rollout, **settings), Recorder()
    datamodule = PromptDataModule("builtin:colors", **{"max_val_prompts": 4} | (data or {}))
    quiet_trainer(max_steps=steps, callbacks=[recorder], **trainer or {}).fit(module, datamodule=datamodule)
    return module, recorder


@pytest.mark.parametrize("shuffled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["own", "shuffled"])
def test_tiny_omni_learns_from_the_image(checkpoint, monkeypatch, shuffled):
    if shuffled:
        example, others = Colors.example, random.Random(0).sample(range(2048), 2048)
        monkeypatch.setattr(
            Colors, "example", lambda self, row: replace(example(self, others[row]), answer=example(self, row).answer)
        )
    module, _ = fit(checkpoint("omni"), 40, group_size=16, data={"max_val_prompts": 100})
    accuracy = module.latest_metrics["val/accuracy"]
    assert accuracy < 0.4 if shuffled else accuracy > 0.9  # chance is 0.25


def test_a_subclass_may_keep_a_log_of_rollouts_and_change_its_settings_before_a_fit(checkpoint):
    class Logging(GRPO):
        def __init__(self, path):
            super().__init__(path)
            self.rollouts = []
            self.rollout_settings = RolloutSettings(group_size=3, max_new_tokens=2, temperature=0.3)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.rollouts += [rollout for group in batch.groups for rollout in group.rollouts]

    module = Logging(checkpoint("omni"))
    quiet_trainer(max_steps=1).fit(module, datamodule=PromptDataModule(prompts_per_step=2, val_fraction=0))
    assert len(module.rollouts) == 6
    assert module.latest_metrics["train/token_mult_prob_error"] < 1.001


def test_min_steps_carries_a_run_past_the_end_of_its_loader(checkpoint):
    trainer = {"limit_train_batches": 1, "min_steps": 2}
    _, recorder = fit(checkpoint("omni"), 2, group_size=2, data={"val_fraction": 0}, trainer=trainer)
    assert len(recorder.steps) == 2


@pytest.mark.parametrize("group_size", [2, 16])
def test_the_tower_runs_once_per_image_whatever_the_group_size(checkpoint, monkeypatch, group_size):
    """That holds through generation, the old, reference and training passes, and three validations."""
    towers, processed = [], []
    run_tower, process = Policy.run_tower, Omni.process_image
    monkeypatch.setattr(Policy, "run_tower", lambda *args: towers.append(1) or run_tower(*args))
    monkeypatch.setattr(Omni, "process_image", lambda *args: processed.append(1) or process(*args))
    _, recorder = fit(
        checkpoint("omni"),
        2,
        group_size,
        data={"prompts_per_step": 3},
        trainer={"val_check_interval": 1, "num_sanity_val_steps": -1},
        policy=PolicySettings(micro_batch_tokens=64),
        loss=LossSettings(kl_coefficient=0.1),
        optimizer=OptimizerSettings(rollouts_per_update=2),
    )
    assert len(towers) == len(processed) == 2 * 3 + 4
    assert [len(group.rollouts) for step in recorder.steps for group in step.groups] == [group_size] * 6


@pytest.mark.slow
def test_memory_is_flat_over_fifty_steps(checkpoint, monkeypatch):
    """Beyond the bounded cache, nothing of a step outlives it."""
    alive = []

    def count_objects(recorder, trainer, *_):
        if trainer.global_step in (10, 50):
            gc.collect()
            alive.append(sum(type(item) in (torch.Tensor, ImageFile) for item in gc.get_objects()))

    monkeypatch.setattr(Recorder, "on_train_batch_end", count_objects)
    fit(checkpoint("omni"), 50, 2, data={"prompts_per_step": 2}, policy=PolicySettings(feature_cache_mib=0))
    assert alive[1] - alive[0] < 40  # less than one object a step


@pytest.mark.vllm
@pytest.mark.slow
def test_without_refit_the_run_stops_with_an_explanation(checkpoint, monkeypatch):
    settings = {
        "engine": "vllm",
        "optimizer": OptimizerSettings(learning_rate=3e-2),
        "guard": GuardSettings(patience=2),
    }
    _, recorder = fit(checkpoint("omni"), 4, **settings)
    assert all(metrics["train/token_mult_prob_error"] < 1.001 for metrics in recorder.metrics)
    assert [step.groups[0].rollouts[0].policy_version for step in recorder.steps] == [0, 1, 2, 3]

    refit = VLLMEngine.refit
    monkeypatch.setattr(VLLMEngine, "refit", lambda engine: engine._has_weights or refit(engine))
    with pytest.raises(OmniError, match="Engine and trainer have disagreed for 2 steps"):
        fit(checkpoint("omni"), 4, **settings)


@pytest.mark.slow
@pytest.mark.vllm
def test_an_engine_that_disagrees_from_the_start_stops_the_run_before_any_update(checkpoint, monkeypatch):
    def doubled(engine):
        engine.load_weights((name, 2 * weight) for name, weight in engine.policy.engine_weights())

    monkeypatch.setattr(VLLMEngine, "refit", doubled)
    monkeypatch.setattr(GRPO, "update", lambda *_: pytest.fail("an update was made"))
    with pytest.raises(OmniError, match=r"from the start.*order: --model.vllm.prefix_caching false; --model.engine"):
        fit(checkpoint("omni"), 1, engine="vllm")


def test_a_few_disagreeing_rollouts_do_not_stop_the_start():
    samples, sizes = [blank_sample(1, generation_logprobs=torch.zeros(1)) for _ in range(64)], []

    def score(probes):
        sizes.append(len(probes))
        return {probe: torch.tensor([-1.0 if samples.index(probe) % 8 == 7 else 0.0]) for probe in probes}

    Guard(GuardSettings(), print).compare_engine_once(samples, SimpleNamespace(logprobs=score), VLLMSettings())
    assert sizes == [8, 64]


@pytest.mark.parametrize("max_age", [0, 1])
def test_old_rollouts_are_named_as_a_cause_of_disagreement(max_age):
    sample = blank_sample(1, generation_logprobs=torch.zeros(1), old_logprobs=-torch.ones(1))
    with pytest.raises(OmniError, match="have disagreed") as error:
        Guard(GuardSettings(patience=1), print).check_agreement([sample], max_age)
    assert ("model.rollout.max_age" in str(error.value)) == bool(max_age)


def test_the_engine_sleeps_while_the_trainer_works(checkpoint, monkeypatch):
    events = []
    generate, update = TorchEngine.generate, GRPO.update
    monkeypatch.setattr(TorchEngine, "refit", lambda *_: events.append("refit"))
    monkeypatch.setattr(TorchEngine, "sleep", lambda _: events.append("sleep") or True)
    monkeypatch.setattr(TorchEngine, "close", lambda _: events.append("close"))
    monkeypatch.setattr(TorchEngine, "generate", lambda *args: events.append("generate") or generate(*args))
    monkeypatch.setattr(GRPO, "update", lambda *args: events.append("update") or update(*args))
    fit(checkpoint("omni"), 2, trainer={"val_check_interval": 1})
    step, validation = ["generate", "sleep", "update"], ["refit", "generate"]
    assert events == ["refit", *step, *validation, *step, *validation, "close"]


def test_a_step_survives_an_engine_that_emits_media_tokens(checkpoint, monkeypatch, caplog):
    """Such a token stands for no image."""
    generate = TorchEngine.generate

    def with_media_tokens(engine, *args):
        results = generate(engine, *args)
        ids = torch.tensor(engine.policy.family.tokenize("a<image><so_embedding><|im_end|>"))
        results[0][0] = replace(results[0][0], ids=ids, logprobs=-torch.ones(4), truncated=False)
        return results

    monkeypatch.setattr(TorchEngine, "generate", with_media_tokens)
    _, recorder = fit(checkpoint("omni"), 1, group_size=32)
    assert recorder.metrics[0]["train/masked_fraction"] == 1 / 256
    assert 0 < recorder.metrics[0]["train/grad_norm"] < torch.inf
    assert "banned media token" in caplog.text


def fragile_reward(response, answer, fails_on):
    if any(word in response for word in fails_on):
        raise ZeroDivisionError("bad luck")
    return 0.5


def test_grader_failures_are_counted_and_stop_the_run_if_most_fail(checkpoint, caplog):
    def rewards(*words):
        return {
            "rewards": [RewardSettings(f"{__name__}.fragile_reward", options={"fails_on": words}, workers=0)],
            "val_fraction": 0,
        }

    _, recorder = fit(checkpoint("omni"), 5, data=rewards("red"))
    assert 0 < recorder.metrics[0]["train/grader_error_fraction"] == recorder.metrics[0]["train/masked_fraction"]
    assert "ZeroDivisionError: bad luck" in caplog.text
    assert "nothing to learn from" in caplog.text  # a failure is no 0 that the others would stand out from
    assert recorder.metrics[0]["train/reward"] == 0.5
    with pytest.raises(OmniError, match=r"failed for 64 of 64 rollouts.*builtin:colors train row"):
        fit(checkpoint("omni"), 1, data=rewards(""))


def test_a_data_set_whose_grader_keeps_failing_stops_a_mixed_run(checkpoint):
    broken = [RewardSettings(f"{__name__}.fragile_reward", options={"fails_on": [""]}, workers=0)]
    mixture = {
        "a": DatasetSettings("builtin:colors", weight=3),
        "b": DatasetSettings("builtin:colors", weight=1, rewards=broken),
    }
    module = GRPO(checkpoint("omni"), rollout=RolloutSettings(group_size=64, max_new_tokens=1))
    with pytest.raises(OmniError, match="most of the last 256 rollouts of `b`"):
        quiet_trainer(max_steps=5).fit(module, datamodule=PromptDataModule(mixture, prompts_per_step=4, val_fraction=0))
    assert module.global_step == 2


def has_even_length(response, answer):
    return float(len(response) % 2 == 0)


def test_a_text_only_model_trains(checkpoint, tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"What is {n} - {n}?,a\n" for n in range(16)))
    rewards = [RewardSettings(f"{__name__}.has_even_length", workers=0)]  # so that every step has something to learn
    module = GRPO(checkpoint("llama"), rollout=RolloutSettings(max_new_tokens=16))
    recorder = Recorder()
    data = PromptDataModule(str(tmp_path / "sums.csv"), rewards=rewards, val_fraction=0)
    quiet_trainer(max_epochs=2, callbacks=[recorder]).fit(module, datamodule=data)
    assert module.global_step == 4
    assert all(metrics["train/grad_norm"] > 0 for metrics in recorder.metrics)


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list, torch.utils.data.DataLoader])
def test_rows_without_a_data_module_are_refused_before_the_model_loads(wrap):
    module = GRPO("builtin:tiny-omni")
    with pytest.raises(OmniError, match="PromptDataModule"):
        quiet_trainer(max_steps=1).fit(module, wrap([{"question": "1 + 1?", "answer": "2"}]))
    assert not module.policies
