"""Two real ranks under DDP give the gradients of one process. The ranks run this file as a script."""

import os
import subprocess
import sys

import pytest
import torch

from omni.modules import LossSettings, OptimizerSettings, PolicySettings
from tests.helpers import ROOT, assert_same_gradients, fit_given_rollouts, question

LENGTHS = (question(1), [(1, 1.0), (3, 0.0), (50, 0.2), (200, 1.0)])
TEXT = (question(0), [(40, 0.0), (90, 1.0), (120, 0.0)])
# A large epsilon keeps Adam from blowing rounding noise up into the weights that later updates start from.
TWO_UPDATES = OptimizerSettings(learning_rate=1e-2, eps=1e-2, max_grad_norm=None, rollouts_per_update=4)
CASES = {
    # Field report 12
    "one group, unequal micro-batch counts": ([LENGTHS], {"policy": PolicySettings(micro_batch_tokens=1)}),
    "a rank with nothing to train": (
        [(question(1), [(5, 1.0), (30, 0.0, True), (30, 0.0, True)])],
        {"loss": LossSettings(mask_truncated=True)},
    ),
    "two updates with a KL term": (
        [LENGTHS, TEXT],
        {"loss": LossSettings(kl_coefficient=0.1, aggregation="sequence"), "optimizer": TWO_UPDATES},
    ),
    "a trained tower and a rank without images": ([LENGTHS, TEXT], {"policy": PolicySettings(train_vision=True)}),
    # Field report 24
    "groups of 3, 1 and 4": ([TEXT, (question(2), [(7, 1.0)]), LENGTHS], {}),
}


def run_case(path, name, trainer=None):
    specs, settings = CASES[name]
    module = fit_given_rollouts(path, specs, trainer=trainer, **settings)
    metrics = {name: value for name, value in module.latest_metrics.items() if name.startswith("train/")}
    return {"gradients": module.gradients, "metrics": metrics, "trained": module.rollouts_seen("policy", True)}


@pytest.fixture(scope="module")
def ranks(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "-m", __name__, checkpoint("omni"), folder], cwd=ROOT, check=True, timeout=600)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one(checkpoint, ranks, name):
    expected = run_case(checkpoint("omni"), name)
    shares = [rank[name]["trained"] for rank in ranks]
    assert sum(shares) == expected["trained"]
    assert all(shares) == (name != "a rank with nothing to train")
    for rank in ranks:
        assert rank[name]["metrics"] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
        for actual, wanted in zip(rank[name]["gradients"], expected["gradients"], strict=True):
            assert_same_gradients(actual, wanted)


def test_a_group_of_one_is_not_trained_on(ranks):
    assert sum(rank["groups of 3, 1 and 4"]["trained"] for rank in ranks) == 7


if __name__ == "__main__":
    results = {name: run_case(sys.argv[1], name, {"devices": 2, "strategy": "ddp"}) for name in CASES}
    torch.save(results, f"{sys.argv[2]}/{os.environ['RANK']}.pt")
