"""Real ranks give the gradients and weights of one process. The ranks run this file as a script."""

import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from omni.modules import FSDP2Strategy, LossSettings, OptimizerSettings, PolicySettings, ShardingSettings
from tests.helpers import ROOT, assert_same_gradients, fit_given_rollouts, question, whole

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
    # Field report 12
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
    # Field report 11
    "a trained tower and a rank without images": ([LENGTHS, TEXT], {"policy": PolicySettings(train_vision=True)}),
    # Field report 24
    SINGLETON: ([TEXT, (question(2), [(7, 1.0)]), LENGTHS], {}),
}
STRATEGIES = {
    2: {
        "ddp": None,
        "fsdp": ShardingSettings(),
        "fsdp, experts over 2, offloaded": ShardingSettings(expert_parallel_size=2, cpu_offload=True),
    },
    4: {"fsdp, experts over 2": ShardingSettings(expert_parallel_size=2)},
}


def run_case(path, name, count=1, sharding=None):
    specs, settings = CASES[name]
    trainer = {"devices": count, "strategy": FSDP2Strategy() if sharding else "ddp" if count > 1 else "auto"}
    settings = {"optimizer": OptimizerSettings(**OPTIMIZER), "sharding": sharding or ShardingSettings(), **settings}
    module = fit_given_rollouts(path, specs, trainer=trainer, **settings)
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    return {
        "gradients": module.gradients,
        "weights": {name: whole(parameter) for name, parameter in trained.items()},
        "engine weights": dict(module.policy.engine_weights()),
        "held": sum((p.to_local() if sharding else p).numel() for p in trained.values()),
        "metrics": {name: value for name, value in module.latest_metrics.items() if name.startswith("train/")},
        "trained": module.rollouts_seen("policy", with_gradient=True),
    }


@pytest.fixture(scope="module")
def results(checkpoint, tmp_path_factory):
    """For a number of ranks: each rank's results, by strategy and case."""

    @cache
    def launch(count):
        if count == 1:
            return {name: run_case(checkpoint("omni"), name) for name in CASES}
        folder = tmp_path_factory.mktemp("ranks")
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--rdzv-backend=c10d"]
        command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", __name__, checkpoint("omni"), folder]
        status = subprocess.run(command, cwd=ROOT, timeout=600).returncode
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
        assert rank["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
        for actual, wanted in zip(rank["gradients"], expected["gradients"], strict=True):
            assert_same_gradients(actual, wanted)
        for kind in ("weights", "engine weights"):
            torch.testing.assert_close(rank[kind], expected[kind], atol=1e-6, rtol=1e-5)
        assert strategy == "ddp" or rank["held"] < expected["held"] * (1 / count + 0.15)


if __name__ == "__main__":
    count = int(os.environ["WORLD_SIZE"])
    found = {
        strategy: {name: run_case(sys.argv[1], name, count, sharding) for name in CASES}
        for strategy, sharding in STRATEGIES[count].items()
    }
    torch.save(found, f"{sys.argv[2]}/{os.environ['RANK']}.pt")
