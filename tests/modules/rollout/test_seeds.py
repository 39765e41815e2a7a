"""A rollout's random numbers follow from the run's seed, its step, its prompt's position and its index, and no more."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.modules import RolloutSettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.distributed.seeds import training_seed, validation_seed
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.engine import Request
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.rollout.carry_over import CarryOver
from omni.modules.rollout.collector import Collector, Sampling
from omni.modules.rollout.dynamic_sampling import draw_until_full
from omni.modules.rollout.lookahead import Lookahead
from omni.modules.types.rollouts import Step
from tests import processes
from tests.helpers import encode, load_policy, prompt, question, read_jsonl
from tests.modules.encoding.test_encoding import Cycle

RUN = "fit --config tiny.yaml --trainer.max_steps 3 --data.prompts_per_step 4 --data.max_val_prompts 3"
RUN += " --model.rollout.val_temperature 1 --log.train_groups 4"
# A large epsilon keeps Adam from blowing rounding noise up.
RUN += " --model.optimizer.eps 1e-2 --model.optimizer.learning_rate 1e-2"
SETTINGS = RolloutSettings(group_size=3, max_new_tokens=24)


def sampled(folder):
    """The texts of a run's training steps and last validation."""
    files = [*sorted(Path(folder).glob("rollouts/train-*")), Path(folder, "rollouts/val-000003.jsonl")]
    return [[[rollout["text"] for rollout in group["rollouts"]] for group in read_jsonl(file)] for file in files]


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    assert run([*RUN.split(), "--trainer.default_root_dir", str(folder)]) == 0
    assert any(record.get("train/grad_norm") for record in read_jsonl(folder / "metrics.jsonl")[:3])
    return sampled(folder)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("--model.policy.micro_batch_tokens 64", 1),
        pytest.param("--model.policy.share_prompts never --trainer.val_check_interval 1", 1, marks=pytest.mark.slow),
        pytest.param("--trainer.devices 2 --trainer.strategy ddp", 2, marks=pytest.mark.slow),
    ],
)
def test_how_the_work_is_divided_does_not_change_a_runs_rollouts(default_run, options, ranks):
    command = f"{RUN} {options} --trainer.default_root_dir run"
    assert (processes.omni(command, ranks=ranks) if ranks > 1 else run(command.split())) == 0
    assert sampled("run") == default_run


def test_each_run_step_and_batch_of_validation_has_its_own_seed(monkeypatch):
    seeds = []
    for run_seed in range(3):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(run_seed))
        seeds += [training_seed(step) for step in range(3)]
        seeds += [validation_seed(step, batch) for step in range(3) for batch in range(3)]
    assert len(set(seeds)) == len(seeds)


@pytest.fixture
def collector(checkpoint):
    """Its policy gives all tokens the same probability, so a rollout shows its random numbers and nothing else."""
    policy = load_policy(checkpoint("llama"))
    torch.nn.init.zeros_(policy.head.weight)
    policy.stop_ids = [-1]
    return Collector(Encoder(policy, 512, SETTINGS.max_new_tokens), TorchEngine(policy), Ranks())


def one_row():
    """A source that hands out the same object over and over."""
    return Cycle([prompt(question())])


def tokens(steps):
    return [rollout.ids.tolist() for step in steps for group in step.groups for rollout in group.rollouts]


def assert_independent(rollouts):
    """No four tokens in a row come twice. Of 257 tokens, they would by chance in one of a thousand such tests."""
    stretches = [tuple(ids[start : start + 4]) for ids in rollouts for start in range(len(ids) - 3)]
    assert len(set(stretches)) == len(stretches) > 100


def filled(collector, settings, source, versions):
    lookahead = Lookahead(settings)
    steps = [Step(source, 2) for _ in versions]
    for version, step in zip(versions, steps, strict=True):
        step.seconds["refit"] = 0.0
        add_draw = partial(lookahead.fill, collector, step, version, versions.stop - version)
        add_draw()
        draw_until_full(step, settings, add_draw)
    return steps


@pytest.mark.parametrize("reads_request_seeds", [True, False], ids=["seeds each rollout", "has one generator"])
def test_one_row_gets_other_numbers_in_each_rollout_group_draw_and_step(collector, reads_request_seeds):
    if not reads_request_seeds:  # as a user's own engine may
        generate = collector.engine.generate
        collector.engine.generate = lambda requests, *rest: generate([replace(r, seed=None) for r in requests], *rest)
    settings = replace(SETTINGS, dynamic_sampling="correctness", max_draws=2)
    rollouts = tokens(filled(collector, settings, Cycle([prompt(question(), answer="never")]), range(2)))
    assert len(rollouts) == 2 * 2 * 2 * 3
    assert_independent(rollouts)


def test_a_step_gets_the_same_numbers_when_it_is_generated_ahead_or_after_a_resume(collector):
    in_step = tokens(filled(collector, SETTINGS, one_row(), range(4)))
    assert_independent(in_step)
    ahead = replace(SETTINGS, max_age=2)
    assert tokens(filled(collector, ahead, one_row(), range(4))) == in_step
    resumed = one_row()
    resumed.position = 2
    assert tokens(filled(collector, ahead, resumed, range(1, 4))) == in_step[6:]


def test_a_dropped_prompt_does_not_shift_the_numbers_of_those_after_it(collector):
    short = prompt(question())
    steps = [Step(Cycle([short, second, short]), 3) for second in (short, prompt(question(text="Why? " * 200)))]
    for step in steps:
        collector.collect(step, collector.submit(step, Sampling(1, 1.0, 8), seed=0, policy_version=0))
    first, _, third = tokens(steps[:1])
    assert tokens(steps[1:])[:2] == [first, third]


def test_rollouts_that_are_carried_over_go_on_with_new_numbers(collector):
    collector.engine.policy.stop_ids = list(range(0, 256, 32))
    settings = replace(SETTINGS, max_new_tokens=64, carry_over=1.5)
    carry_over = CarryOver(settings)
    source = one_row()
    steps = [Step(source, 2) for _ in range(6)]
    for version, step in enumerate(steps):
        carry_over.fill(collector, step, training_seed(version), version)
    rollouts = [rollout for step in steps for group in step.groups for rollout in group.rollouts]
    assert sum(len(each.ids) - each.resumptions[0].after >= 4 for each in rollouts if each.resumptions) >= 3
    assert_independent(tokens(steps))


def test_requests_that_ranks_divide_are_seeded_before_that(collector, monkeypatch):
    """Else the first request of every rank would get the same seed."""
    requests = [Request(encode(collector.engine.policy, question()), 2, 24)] * 4
    together = collector.submit_requests(requests, 1.0, seed=0)()
    monkeypatch.setattr(Ranks, "share", lambda ranks, items, size: items[1::2])
    share = collector.submit_requests(requests, 1.0, seed=0)()
    ids = [[[rollout.ids.tolist() for rollout in group] for group in groups] for groups in (together, share)]
    assert ids[0][1::2] == ids[1]
    assert_independent([rollout for group in ids[0] for rollout in group])
