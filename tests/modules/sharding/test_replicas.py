"""Six ranks cannot share out eight experts, so they hold three copies of the model, of two shards each."""

import os
from pathlib import Path

import pytest
import torch

from omni.modules import FSDP2Strategy, OptimizerSettings, ShardingSettings
from omni.modules.sharding.store import StoredCheckpoint
from tests import processes
from tests.helpers import assert_same_gradients, fit_given_rollouts, whole
from tests.modules.sharding.test_ranks import LENGTHS, OPTIMIZER, TEXT


def fit(path, sharding, **trainer):
    optimizer = OptimizerSettings(**OPTIMIZER)
    module = fit_given_rollouts(path, [LENGTHS, TEXT], trainer, optimizer=optimizer, sharding=sharding)
    weights = {name: whole(weight) for name, weight in module.named_parameters() if weight.requires_grad}
    return module, {"gradients": module.gradients[0], "weights": weights, "metrics": module.latest_metrics}


def fit_and_save(path, folder):
    strategy = FSDP2Strategy()
    module, found = fit(path, ShardingSettings(expert_parallel_size=2), devices=6, strategy=strategy)
    module.trainer.save_checkpoint(folder / "saved.ckpt")
    experts = module.policy.decoder.layers[1].mixer.experts.up_proj
    assert len(experts.to_local()) == 4
    for group in experts.device_mesh.get_all_groups():
        assert group._get_backend(torch.device("cpu")).options._timeout == strategy.timeout
    torch.save(found, folder / f"{os.environ['LOCAL_RANK']}.pt")


@pytest.mark.slow
def test_copies_train_like_one_process_and_store_each_row_once(checkpoint):
    assert processes.finish(processes.start(fit_and_save, checkpoint("omni"), Path.cwd(), ranks=6)) == 0
    _, expected = fit(checkpoint("omni"), ShardingSettings())
    for rank in range(6):
        found = torch.load(f"{rank}.pt")
        assert_same_gradients(found["gradients"], expected["gradients"])
        assert found["metrics"]["train/grad_norm"] == pytest.approx(expected["metrics"]["train/grad_norm"], rel=1e-5)
        torch.testing.assert_close(found["weights"], expected["weights"], atol=1e-6, rtol=1e-5)
    stored = StoredCheckpoint(Path("saved.ckpt")).whole()["state_dict"]
    torch.testing.assert_close(stored, expected["weights"], atol=1e-6, rtol=1e-5)
