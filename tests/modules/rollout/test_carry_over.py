"""Rollouts that go on in a later step: what that saves, and that their tokens, log-probs and versions are true."""

import copy
import json
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from omni.app.commands import run
from omni.datamodules import PromptDataModule, RewardSettings
from omni.modules import GRPO, LossSettings, OptimizerSettings, RolloutSettings
from omni.modules.policy.batching import plain_batch
from omni.modules.types.samples import Sample
from tests import processes
from tests.full_size.lengths import CLEVR, draw_groups
from tests.helpers import Recorder, load_policy, quiet_trainer, read_jsonl
from tests.modules.rollout.clock import replayed_steps, seconds_per_token

RECORDED = json.loads(Path(__file__).with_name("recorded_lengths.json").read_text())["groups"]
DRAWN = [group.lengths for group in draw_groups(CLEVR, 512, group_size=16, limit=4096, seed=0)]
CORRECTED = LossSettings(importance_correction=True)

LIMIT = 48
RUN = "fit --config tiny.yaml --data.prompts_per_step 2 --data.val_fraction 0 --model.rollout.group_size 3"
RUN += f" --model.rollout.max_new_tokens {LIMIT} --model.rollout.carry_over 1 --model.loss.importance_correction true"
RUN += " --log.train_groups 8 --checkpoint.every_n_steps 1"


@pytest.fixture(scope="module")
def policy(checkpoint):
    """For the clock, where no one reads a response. Decoding millions of tokens would take most of the time."""
    policy = load_policy(checkpoint("llama"))
    policy.family.response_text = lambda ids, prompt: ""
    return policy


@pytest.fixture(scope="module")
def terse(checkpoint, tmp_path_factory):
    """The tiny Omni with more stop tokens, so that rollouts end at different times well within `LIMIT` tokens."""
    folder = shutil.copytree(checkpoint("omni"), tmp_path_factory.mktemp("terse") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(160, 184))}))
    return str(folder)


@pytest.mark.parametrize(
    ("groups", "share"), [(RECORDED, 2), pytest.param(DRAWN, 1, marks=pytest.mark.slow)], ids=["recorded", "drawn"]
)
def test_on_long_tailed_lengths_generation_takes_a_third_less(policy, groups, share):
    """As in clevr.yaml: four engines, each for 8 groups of 16. Time is per token trained on, so no dropping helps."""
    settings = RolloutSettings(group_size=16, max_new_tokens=4096)
    plain, carried = (
        seconds_per_token(policy, replace(settings, carry_over=each), groups, engines=4, size=8, steps=24)
        for each in (0, share)
    )
    print(f"carrying over saves {1 - carried / plain:.0%}")
    assert carried <= 2 / 3 * plain


@pytest.mark.parametrize("share", [0.5, 1.5, 2])
def test_every_prompt_is_trained_on_once_and_whole_and_none_waits_too_long(policy, share):
    settings = RolloutSettings(group_size=16, max_new_tokens=4096, carry_over=share, max_carried_steps=2)
    ages = {}
    for version, (step, _) in enumerate(islice(replayed_steps(policy, settings, DRAWN.__getitem__, 4), 20)):
        assert (len(step.groups), step.metrics["carried_groups"]) == (4, 4 * share)
        for group in step.groups:
            number = int(group.prompt.id)
            assert number not in ages
            ages[number] = version - group.rollouts[0].policy_version
            assert [rollout.ids.tolist() for rollout in group.rollouts] == [
                [token] * length for token, length in enumerate(DRAWN[number])
            ]
    assert set(range(4 * 18)) <= ages.keys()
    assert set(ages.values()) == {0, 1, 2}


class Snapshots(Callback):
    """The policy as each step found it."""

    def __init__(self):
        self.policies = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.policies.append(copy.deepcopy(module.policy))


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])])
def test_each_token_has_the_log_prob_of_the_weights_that_sampled_it(terse, engine):
    rollout = RolloutSettings(group_size=3, max_new_tokens=LIMIT, carry_over=1.0)
    optimizer = OptimizerSettings(learning_rate=1e-3)
    module = GRPO(terse, engine=engine, rollout=rollout, loss=CORRECTED, optimizer=optimizer)
    rewards = [RewardSettings(f"{__name__}.by_length", workers=0)]
    data = PromptDataModule(prompts_per_step=2, val_fraction=0, rewards=rewards)
    recorder = Recorder()
    snapshots = Snapshots()
    quiet_trainer(max_steps=5, callbacks=[recorder, snapshots]).fit(module, datamodule=data)

    pairs = [(group, rollout) for step in recorder.steps for group in step.groups for rollout in group.rollouts]
    resumed = [(group, rollout) for group, rollout in pairs if rollout.resumptions]
    assert len(resumed) >= 3
    for group, rollout in resumed:
        batch = plain_batch([Sample.of_response(group.encoded, rollout.ids)])
        with torch.no_grad():
            by_version = torch.stack([policy(batch) for policy in snapshots.policies])
        versions = rollout.policy_versions
        torch.testing.assert_close(rollout.logprobs, by_version.gather(0, versions[None])[0], atol=1e-3, rtol=0)
        assert (rollout.logprobs - by_version[versions[-1]]).abs().max() > 1e-2
        assert rollout.truncated == (int(rollout.ids[-1]) not in module.policy.stop_ids)
        assert not rollout.truncated or len(rollout.ids) == LIMIT
    assert max(metrics["train/rollout_age"] for metrics in recorder.metrics) > 0


def by_length(response, answer):
    return len(response) % 7 / 7


def outcome(folder):
    records = read_jsonl(f"{folder}/metrics.jsonl")
    metrics = [{name: value for name, value in record.items() if name.startswith("train/")} for record in records]
    return metrics, [read_jsonl(path) for path in sorted(Path(folder, "rollouts").iterdir())]


def fit(options, folder, steps, ranks=1):
    arguments = f"{RUN} {options} --trainer.devices {ranks} --trainer.default_root_dir {folder}"
    arguments += f" --trainer.max_steps {steps}"
    assert (processes.omni(arguments, ranks=ranks) if ranks > 1 else run(arguments.split())) == 0


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("", 1),
        pytest.param("--model.rollout.dynamic_sampling reward --model.rollout.max_draws 2", 1, marks=pytest.mark.slow),
        pytest.param("--trainer.strategy fsdp", 2, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_goes_on_with_the_same_rollouts(terse, options, ranks):
    options += f" --model.name_or_path {terse}"
    fit(options, "whole", 5, ranks)
    for steps in (2, 5):
        fit(options, "parts", steps, ranks)
    metrics, logged = outcome("whole")
    assert outcome("parts") == (metrics, logged)
    rollouts = [rollout for groups in logged[2:] for group in groups for rollout in group["rollouts"]]
    assert any(rollout["policy_version"] < 2 and "resumptions" in rollout for rollout in rollouts)
    assert any(record["train/grad_norm"] > 0 for record in metrics)


@pytest.mark.slow
def test_carried_groups_are_finished_on_fewer_ranks_and_without_the_option(terse):
    options = f"--model.name_or_path {terse} --data.shuffle false"
    fit(options, "run", 2, ranks=2)
    fit(f"{options} --model.rollout.carry_over 0", "run", 5)
    _, logged = outcome("run")
    rows = [int(group["id"].split()[-1]) for groups in logged for group in groups]
    assert sorted(rows) == list(range(min(rows), min(rows) + 10))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--model.loss.importance_correction false", "Set model.loss.importance_correction"),
        ("--model.rollout.routing_replay engine", "routing_replay to `old_policy`"),
        ("--model.engine server --model.server.urls [http://127.0.0.1:1]", "model.rollout.max_age"),
        ("--model.rollout.carry_over -0.5", "carry_over"),
        ("--model.rollout.carry_over 3.5", "3 steps of max_carried_steps"),
    ],
)
def test_what_cannot_be_carried_is_refused(capsys, options, remedy):
    assert run(f"{RUN} {options}".split()) != 0
    assert remedy in capsys.readouterr().err
