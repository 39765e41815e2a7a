"""Real ranks give the gradients and weights of one process."""

import os
from dataclasses import replace
from functools import cache, partial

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
IDLE_RANK, ONE_GROUP, SINGLETON = (
    "a rank with nothing to train",
    "one group, unequal pass counts",
    "groups of 3, 1 and 4",
)
CASES = {
    # The gradient must not depend on accumulation.
    ONE_GROUP: ([LENGTHS], {"policy": PolicySettings(micro_batch_tokens=1)}),
    IDLE_RANK: (
        [(question(1), [(5, 1.0), (30, 0.0, True), (30, 0.0, True)])],
        {"loss": LossSettings(mask_truncated=True)},
    ),
    "two updates, KL term, activation checkpointing": (
        [LENGTHS, TEXT],
        {
            "loss": LossSettings(kl_coefficient=0.1, aggregation="sequence"),
            "optimizer": OptimizerSettings(**OPTIMIZER, rollouts_per_update=4),
            "policy": PolicySettings(activation_checkpointing=True),
        },
    ),
    # Text-only rows must not hang FSDP.
    "trained towers and a rank without media": (
        [((Message("user", (picture(), sound(), video(2), "Which?")),), LENGTHS[1]), TEXT],
        {"policy": PolicySettings(train_vision=True, train_audio=True)},
    ),
    # Uneven groups must not share a baseline.
    SINGLETON: ([TEXT, (question(2), [(7, 1.0)]), LENGTHS], {"policy": PolicySettings(freeze_router=True)}),
    # In the first update an adapter's first factor has no gradient, and the reference equals the policy.
    "adapters, two updates, KL term": (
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
STRATEGIES = {
    2: {
        "ddp": (lambda: "ddp", ShardingSettings()),
        "fsdp": (FSDP2Strategy, ShardingSettings()),
        "fsdp, experts over 2, offloaded": (FSDP2Strategy, replace(EXPERTS_OVER_2, cpu_offload=True)),
        **{f"zero {stage}": (partial(ZeROStrategy, stage), ShardingSettings()) for stage in (1, 2, 3)},
    },
    4: {"fsdp, experts over 2": (FSDP2Strategy, EXPERTS_OVER_2)},
}


def run_case(path, name, count=1, strategy=lambda: "auto", sharding=None):
    specs, settings = CASES[name]
    settings = {"optimizer": OptimizerSettings(**OPTIMIZER), "sharding": sharding or ShardingSettings(), **settings}
    module = fit_given_rollouts(path, specs, trainer={"devices": count, "strategy": strategy()}, **settings)
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    blocks = module.policy.decoder.layers.named_parameters()
    return {
        "gradients": module.gradients,
        "weights": {name: whole(parameter) for name, parameter in trained.items()},
        "engine weights": dict(module.policy.engine_weights()),
        "held": sum(own_part(parameter).numel() for name, parameter in blocks if "lora" not in name),
        "metrics": {name: value for name, value in module.latest_metrics.items() if name.startswith("train/")},
        "trained": module.rollouts_seen("policy", with_gradient=True),
        "kernel faults": kernel_faults(module.policy, with_tower=True) if module.policy.trains_towers else None,
    }


def run_all_cases(path, folder):
    count = int(os.environ["WORLD_SIZE"])
    found = {
        strategy: {name: run_case(path, name, count, *arguments) for name in CASES}
        for strategy, arguments in STRATEGIES[count].items()
    }
    torch.save(found, folder / f"{os.environ['LOCAL_RANK']}.pt")


def own_part(parameter):
    return parameter.to_local() if hasattr(parameter, "to_local") else getattr(parameter, "ds_tensor", parameter)


@pytest.fixture(scope="module")
def results(checkpoint, tmp_path_factory):
    """For a number of ranks: each rank's results, by strategy and case."""

    @cache
    def launch(count):
        if count == 1:
            return {name: run_case(checkpoint("omni"), name) for name in CASES}
        folder = tmp_path_factory.mktemp("ranks")
        status = processes.finish(processes.start(run_all_cases, checkpoint("omni"), folder, ranks=count))
        return [torch.load(folder / f"{rank}.pt") for rank in range(count)] if status == 0 else None

    return launch


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("count", "strategy"), [(count, name) for count in STRATEGIES for name in STRATEGIES[count]])
def test_ranks_equal_one_process(results, count, strategy, name):
    assert results(count), "the ranks failed"
    expected, ranks = results(1)[name], [rank[strategy][name] for rank in results(count)]
    shares = [rank["trained"] for rank in ranks]
    assert sum(shares) == expected["trained"]
    assert all(shares) == (name != IDLE_RANK)
    assert name != SINGLETON or sum(shares) == 7
    for rank in ranks:
        assert not rank["kernel faults"]
        assert rank["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
        for actual, wanted in zip(rank["gradients"], expected["gradients"], strict=True):
            assert_same_gradients(actual, wanted)
        for kind in ("weights", "engine weights"):
            torch.testing.assert_close(rank[kind], expected[kind], atol=1e-6, rtol=1e-5)
        assert strategy in ("ddp", "zero 1", "zero 2") or rank["held"] < expected["held"] * (1 / count + 0.01)
