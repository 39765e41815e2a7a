"""Real ranks give the gradients and weights of one process."""

import os
from dataclasses import replace
from functools import cache, partial
from itertools import product

import pytest
import torch

from omni.modules import FSDP2Strategy, LoRASettings, LossSettings, OptimizerSettings, PolicySettings, ShardingSettings
from omni.modules.sharding.zero import ZeROStrategy
from omni.modules.training.startup.kernels import kernel_faults
from omni.modules.types.prompts import Message
from tests import processes
from tests.helpers import assert_same_gradients, fit_given_rollouts, picture, question, whole
from tests.recordings import sound, video

LENGTHS = (question(1), [(1, 1.0), (3, 0.0), (50, 0.2), (200, 1.0)])
TEXT = (question(0), [(40, 0.0), (90, 1.0), (120, 0.0)])
# A large epsilon keeps Adam from blowing rounding noise up, and makes the update depend on the gradient's scale.
OPTIMIZER = {"learning_rate": 1e-2, "eps": 1e-2, "max_grad_norm": 0.5, "weight_decay": 0.1}
IDLE_RANK = "a rank with nothing to train"
ONE_GROUP = "one group, unequal pass counts"
SINGLETON = "groups of 3, 1 and 4"
TWO_UPDATES = "two updates, KL term, activation checkpointing"
TOWERS = "trained towers and a rank without media"
ADAPTERS = "adapters, two updates, KL term"
CASES = {
    # The gradient must not depend on accumulation.
    ONE_GROUP: ([LENGTHS], {"policy": PolicySettings(micro_batch_tokens=1)}),
    IDLE_RANK: (
        [(question(1), [(5, 1.0), (30, 0.0, True), (30, 0.0, True)])],
        {"loss": LossSettings(mask_truncated=True)},
    ),
    TWO_UPDATES: (
        [LENGTHS, TEXT],
        {
            "loss": LossSettings(kl_coefficient=0.1, aggregation="sequence"),
            "optimizer": OptimizerSettings(**OPTIMIZER, rollouts_per_update=4),
            "policy": PolicySettings(activation_checkpointing=True),
        },
    ),
    # Text-only rows must not hang FSDP.
    TOWERS: (
        [((Message("user", (picture(), sound(), video(2), "Which?")),), LENGTHS[1]), TEXT],
        {"policy": PolicySettings(train_vision=True, train_audio=True)},
    ),
    # Uneven groups must not share a baseline.
    SINGLETON: ([TEXT, (question(2), [(7, 1.0)]), LENGTHS], {"policy": PolicySettings(freeze_router=True)}),
    # In the first update an adapter's first factor has no gradient, and the reference equals the policy.
    ADAPTERS: (
        [LENGTHS, TEXT],
        {
            "lora": LoRASettings(rank=3),
            "loss": LossSettings(kl_coefficient=0.1),
            "optimizer": OptimizerSettings(**OPTIMIZER, rollouts_per_update=4),
            "policy": PolicySettings(activation_checkpointing=True),
        },
    ),
}
EXPERTS_OVER_2 = ShardingSettings(expert_parallel_size=2)
EXPERTS = "fsdp, experts over 2, offloaded"
BY_PHASE = "fsdp, experts over 2, by phase, reduced once"
STRATEGIES = {
    2: {
        "ddp": (lambda: "ddp", ShardingSettings()),
        "fsdp": (FSDP2Strategy, ShardingSettings()),
        EXPERTS: (FSDP2Strategy, replace(EXPERTS_OVER_2, cpu_offload=True)),
        BY_PHASE: (FSDP2Strategy, replace(EXPERTS_OVER_2, offload_by_phase=True, reduce_once=True)),
        **{f"zero {stage}": (partial(ZeROStrategy, stage), ShardingSettings()) for stage in (1, 2, 3)},
    },
    4: {"fsdp, experts over 2": (FSDP2Strategy, EXPERTS_OVER_2)},
}
# `make test` runs these on two ranks: every strategy and every case at least once. All other pairs are slow.
QUICK = [
    ("ddp", SINGLETON),
    ("fsdp", ADAPTERS),
    (EXPERTS, TWO_UPDATES),
    (EXPERTS, IDLE_RANK),
    (BY_PHASE, ONE_GROUP),
    ("zero 1", TOWERS),
    ("zero 2", ONE_GROUP),
    ("zero 3", TWO_UPDATES),
]
# The pairs of one tuple share a start of the ranks.
LAUNCHES = [
    (2, tuple(QUICK)),
    (2, tuple(pair for pair in product(STRATEGIES[2], CASES) if pair not in QUICK)),
    (4, tuple(product(STRATEGIES[4], CASES))),
]


def run_case(path, name, count=1, strategy=lambda: "auto", sharding=None):
    specs, settings = CASES[name]
    settings = {"optimizer": OptimizerSettings(**OPTIMIZER), "sharding": sharding or ShardingSettings(), **settings}
    module = fit_given_rollouts(path, specs, trainer={"devices": count, "strategy": strategy()}, **settings)
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    blocks = module.policy.decoder.layers.named_parameters()
    metrics = {name: value for name, value in module.latest_metrics.items() if name.startswith("train/")}
    return {
        "saving": metrics.pop("train/prompt_sharing_saving"),  # it falls when a group is cut between ranks
        "gradients": module.gradients,
        "weights": {name: whole(parameter) for name, parameter in trained.items()},
        "engine weights": dict(module.policy.engine_weights()),
        "held": sum(own_part(parameter).numel() for name, parameter in blocks if "lora" not in name),
        "metrics": metrics,
        "trained": module.rollouts_seen("policy", with_gradient=True),
        "kernel faults": kernel_faults(module.policy, with_tower=True) if module.policy.trains_towers else None,
    }


def run_pairs(path, pairs, folder):
    count = int(os.environ["WORLD_SIZE"])
    found = {(strategy, name): run_case(path, name, count, *STRATEGIES[count][strategy]) for strategy, name in pairs}
    torch.save(found, folder / f"{os.environ['LOCAL_RANK']}.pt")


def own_part(parameter):
    return parameter.to_local() if hasattr(parameter, "to_local") else getattr(parameter, "ds_tensor", parameter)


@pytest.fixture(scope="module")
def one_process(checkpoint):
    return cache(lambda name: run_case(checkpoint("omni"), name))


@pytest.fixture(scope="module")
def launch(checkpoint, tmp_path_factory):
    """Each rank's results, by strategy and case."""

    @cache
    def run(count, pairs):
        folder = tmp_path_factory.mktemp("ranks")
        status = processes.finish(processes.start(run_pairs, checkpoint("omni"), pairs, folder, ranks=count))
        return [torch.load(folder / f"{rank}.pt") for rank in range(count)] if status == 0 else None

    return run


def in_tiers(launches):
    """A test's parameters for every pair. Only those of the first launch are quick."""
    return [
        pytest.param(count, pairs, *pair, id="-".join((str(count), *pair)), marks=[pytest.mark.slow] if index else [])
        for index, (count, pairs) in enumerate(launches)
        for pair in pairs
    ]


def test_the_quick_pairs_leave_nothing_out():
    assert [set(column) for column in zip(*QUICK, strict=True)] == [set(STRATEGIES[2]), set(CASES)]


@pytest.mark.parametrize(("count", "pairs", "strategy", "name"), in_tiers(LAUNCHES))
def test_ranks_equal_one_process(one_process, launch, count, pairs, strategy, name):
    assert launch(count, pairs), "the ranks failed"
    expected = one_process(name)
    ranks = [rank[strategy, name] for rank in launch(count, pairs)]
    shares = [rank["trained"] for rank in ranks]
    assert sum(shares) == expected["trained"]
    assert all(shares) == (name != IDLE_RANK)
    assert name != SINGLETON or sum(shares) == 7
    for rank in ranks:
        assert not rank["kernel faults"]
        assert rank["saving"] == ranks[0]["saving"] >= 1
        assert rank["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
        for actual, wanted in zip(rank["gradients"], expected["gradients"], strict=True):
            assert_same_gradients(actual, wanted)
        for kind in ("weights", "engine weights"):
            torch.testing.assert_close(rank[kind], expected[kind], atol=1e-6, rtol=1e-5)
        assert strategy in ("ddp", "zero 1", "zero 2") or rank["held"] < expected["held"] * (1 / count + 0.01)
