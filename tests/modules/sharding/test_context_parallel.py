"""Sequences that are split over real ranks give the log-probs and gradients of one process."""

import os
import pickle
from dataclasses import dataclass, field, replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback

from omni.modules import (
    FSDP2Strategy,
    LoRASettings,
    LossSettings,
    OptimizerSettings,
    PolicySettings,
    RolloutSettings,
    ShardingSettings,
)
from omni.modules.errors import OmniError
from omni.modules.families.nemotron import mamba
from omni.modules.methods import base
from omni.modules.policy.batching import plain_batch, row_length
from omni.modules.sharding.zero import ZeROStrategy
from omni.modules.types.prompts import Message
from tests import processes
from tests.conformance.prompts import turn
from tests.helpers import assert_same_gradients, fit_given_rollouts, question

ROLLOUTS = [(1, 1.0), (3, 0.0), (48, 0.2), (55, 1.0)]  # the first has fewer tokens than a team has ranks
VIDEO = [(turn("video"), ROLLOUTS)]
TEXT = [(question(), ROLLOUTS)]
OPTIMIZER = {"learning_rate": 1e-2, "eps": 1e-2, "max_grad_norm": None}
TWO_UPDATES = {"optimizer": OptimizerSettings(**OPTIMIZER, rollouts_per_update=2)}
WITH_KL = TWO_UPDATES | {"loss": LossSettings(kl_coefficient=0.1)}
STRATEGIES = {"fsdp": FSDP2Strategy, "ddp": lambda: "ddp"} | {f"zero {n}": lambda n=n: ZeROStrategy(n) for n in (2, 3)}


@dataclass(frozen=True)
class Case:
    kind: str
    specs: list
    policy: dict = field(default_factory=dict)  # without a budget, every sample is split, and runs alone
    settings: dict = field(default_factory=dict)


SHARED = {"share_prompts": "always", "micro_batch_tokens": 64}
CASES = {
    "video": Case("omni", VIDEO),
    "text": Case("llama", TEXT),
    "qwen3.5": Case("qwen3.5", VIDEO),
    "odd heads": Case("six heads", TEXT),
    "shared text": Case("omni", [(question(text="Count on. " * 5), ROLLOUTS)], SHARED),
    "shared qwen3.5": Case("qwen3.5", [(question(text="Count on. " * 5), ROLLOUTS)], SHARED),
    "replay": Case(
        "omni",
        [(question(text="Count on. " * 5), ROLLOUTS)],
        SHARED | {"activation_checkpointing": True},
        WITH_KL | {"rollout": RolloutSettings(routing_replay="old_policy")},
    ),
    "adapters": Case("omni", VIDEO, {"activation_checkpointing": True}, WITH_KL | {"lora": LoRASettings(rank=3)}),
    "tower": Case("omni", [(turn("video"), ROLLOUTS[1:3]), *TEXT], {"train_vision": True}),
    "own code": Case(
        "decilm", TEXT, {"trust_remote_code": True, "activation_checkpointing": True, "micro_batch_tokens": 60}
    ),
    "long and short": Case(
        "llama",
        [((Message("user", ("Why?",)),), [(length, length % 3) for length in (900, 200, 201, 202, 203)])],
        {"micro_batch_tokens": 512},
    ),
}


@dataclass(frozen=True)
class Run:
    ranks: int
    case: str
    size: int  # of a team
    strategy: str = "fsdp"
    experts: int = 1

    def __str__(self):
        return f"{self.case}, {self.size} of {self.ranks}, {self.strategy}, experts over {self.experts}"


RUNS = [
    *(Run(ranks, case, ranks) for ranks in (2, 4) for case in ("video", "text", "qwen3.5")),
    Run(2, "replay", 2, experts=2),
    Run(2, "adapters", 2, "ddp"),
    Run(2, "own code", 2),
    Run(2, "tower", 2, "zero 2"),
    Run(2, "shared text", 2, "zero 3"),
    Run(4, "shared text", 4, experts=2),
    Run(4, "shared qwen3.5", 4),
    Run(4, "odd heads", 4),
    Run(4, "adapters", 2, experts=4),
    Run(4, "long and short", 2),
]


class Credits(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.samples = [credit.sample for credit in outputs["credits"].values()]


def fit(path, case, run=None):
    credits = Credits()
    trainer = {"callbacks": [credits]}
    settings = {"optimizer": OptimizerSettings(**OPTIMIZER)} | case.settings
    policy = PolicySettings(**{"micro_batch_tokens": 1} | case.policy)
    if run:
        trainer |= {"devices": run.ranks, "strategy": STRATEGIES[run.strategy]()}
        settings["sharding"] = ShardingSettings(context_parallel_size=run.size, expert_parallel_size=run.experts)
    module = fit_given_rollouts(path, case.specs, trainer, policy=policy, **settings)
    trained = [batch for _, has_gradient, batch in module.passes if has_gradient and not batch.samples[0].masked]
    metrics = {name: value for name, value in module.latest_metrics.items() if name.startswith("train/")}
    del metrics["train/prompt_sharing_saving"]  # a team has room for more of a group
    shortest = plain_batch([module.policy.text_sample([1, 2, 3, 4])])  # the last of four ranks holds only padding
    with torch.no_grad():
        of_shortest = module.policy(replace(shortest, is_split=run is not None))
    return {
        "of three tokens": of_shortest,
        "logprobs": [sample.old_logprobs for sample in credits.samples],
        "routes": [sample.routes and tuple(vars(sample.routes).values()) for sample in credits.samples],
        "gradients": module.gradients,
        "metrics": metrics,
        "split": [batch.tokens.is_media for batch in trained if batch.is_split],
        "whole": [row_length(sample) for batch in trained if not batch.is_split for sample in batch.samples],
        "shares": any(batch.is_split and batch.shares_prefixes and len(batch.samples) > 1 for batch in trained),
    }


def without_exchange(mixer, hidden, branches, split):
    """Each rank's Mamba layer takes its part for a whole sequence."""
    return mixer.forward(hidden)


def with_a_wrong_gradient(mixer, hidden, branches, split, mix=mamba.mix_over_team):
    """The values are right."""
    return mix(mixer, 2 * hidden - hidden.detach(), branches, split)


def with_all_forward_passes_first(module, losses, ends_step, update=base.PolicyModule.update):
    assert pickle.loads(pickle.dumps(module.policy.team)) is None
    losses = list(losses)
    with torch.no_grad():
        module.policy(module.policy.filler())
    return update(module, losses, ends_step)


def fit_on_ranks(paths, folder):
    ranks = int(os.environ["WORLD_SIZE"])
    found = {str(run): fit(paths[CASES[run.case].kind], CASES[run.case], run) for run in RUNS if run.ranks == ranks}
    broken = (paths["omni"], replace(CASES["video"], policy={"share_prompts": "never"}), Run(ranks, "video", ranks))
    with patch.object(mamba, "mix_over_team", without_exchange):
        with pytest.raises(OmniError) as refusal:
            fit(*broken)
        with patch.object(base, "compare_split_pass"):
            found |= {"refusal": str(refusal.value), "without the exchange": fit(*broken)}
    if ranks == 2:
        with patch.object(mamba, "mix_over_team", with_a_wrong_gradient), pytest.raises(OmniError) as refusal:
            fit(*broken)
        found["refusal of the gradient"] = str(refusal.value)
        with patch.object(base.PolicyModule, "update", with_all_forward_passes_first):
            found["passes in between"] = fit(paths["decilm"], CASES["own code"], Run(2, "own code", 2, "ddp"))
    torch.save(found, folder / f"{os.environ['LOCAL_RANK']}.pt")


@pytest.fixture(scope="module")
def one_process(checkpoint):
    return cache(lambda name: fit(checkpoint(CASES[name].kind), CASES[name]))


@pytest.fixture(scope="module")
def on_ranks(checkpoint, tmp_path_factory):
    """Each rank's results. All runs on one number of ranks share a start."""

    @cache
    def launch(ranks):
        folder = tmp_path_factory.mktemp("ranks")
        paths = {case.kind: checkpoint(case.kind) for case in CASES.values()}
        status = processes.finish(processes.start(fit_on_ranks, paths, folder, ranks=ranks))
        return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)] if status == 0 else None

    def results(ranks, name):
        assert launch(ranks), "the ranks failed"
        return [found[str(name)] for found in launch(ranks)]

    return results


def in_tier(ranks, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] if ranks > 2 else [], id=str(values[0]))


def assert_same_logprobs(found, expected):
    torch.testing.assert_close(found["logprobs"], expected["logprobs"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("run", [in_tier(run.ranks, run) for run in RUNS])
def test_a_team_equals_one_process(on_ranks, one_process, run):
    expected = one_process(run.case)
    results = on_ranks(run.ranks, run)
    assert any(found["split"] for found in results)
    assert any(found["shares"] for found in results) or "share_prompts" not in CASES[run.case].policy
    torch.testing.assert_close(results[0]["of three tokens"], expected["of three tokens"], atol=1e-5, rtol=0)
    for found in results:
        assert_same_logprobs(found, expected)
        for actual, wanted in zip(found["gradients"], expected["gradients"], strict=True):
            assert_same_gradients(actual, wanted)
        assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
        torch.testing.assert_close(found["routes"], expected["routes"])


@pytest.mark.parametrize("ranks", [in_tier(ranks, ranks) for ranks in (2, 4)])
@pytest.mark.parametrize("case", ["video", "text", "qwen3.5"])
def test_those_rows_do_not_come_out_even_and_borders_run_through_media(on_ranks, case, ranks):
    found = on_ranks(ranks, Run(ranks, case, ranks))[0]
    assert len(found["split"]) == len(ROLLOUTS) and not found["whole"]
    assert any(is_media.shape[1] % ranks for is_media in found["split"])
    pairs = [is_media[0, part - 1 :][::part] & is_media[0, part:][::part] for is_media, part in borders(found, ranks)]
    assert any(pair.any() for pair in pairs) == (case != "text")


def borders(found, ranks):
    """Each row up to the token after its last border, and the length of a rank's part."""
    for is_media in found["split"]:
        part = -(-is_media.shape[1] // ranks)
        yield is_media[:, : part * (ranks - 1) + 1], part


@pytest.mark.slow
def test_one_team_splits_a_long_sample_while_the_other_runs_short_ones_whole(on_ranks):
    results = on_ranks(4, Run(4, "long and short", 2))
    assert [len(found["split"]) for found in results] == [1, 1, 0, 0]
    assert all(found["whole"] for found in results[2:])


@pytest.mark.parametrize("ranks", [in_tier(ranks, ranks) for ranks in (2, 4)])
def test_the_comparison_fails_without_mambas_exchange(on_ranks, one_process, ranks):
    found = on_ranks(ranks, "without the exchange")[0]
    with pytest.raises(AssertionError):
        assert_same_logprobs(found, one_process("video"))
    with pytest.raises(AssertionError):
        assert_same_gradients(found["gradients"][0], one_process("video")["gradients"][0], tolerance=1e-3)


def test_such_a_run_stops_at_its_start_on_all_ranks(on_ranks):
    for message in on_ranks(2, "refusal"):
        assert "cannot split a sequence over ranks: in a trial, its log-probs differ" in message
    for message in on_ranks(2, "refusal of the gradient"):
        assert "in a trial, the gradient of a rank's part is off by 1 of its norm" in message


def test_a_models_own_code_recomputes_a_block_as_it_was_split_whatever_has_run_since(on_ranks, one_process):
    for found in on_ranks(2, "passes in between"):
        assert_same_gradients(found["gradients"][0], one_process("own code")["gradients"][0])
