"""NCCL: sharded training, a rank whose experts get no token, a rank that fails, and the refit of a server."""

import os
import shutil
import time
from pathlib import Path

import pytest
import safetensors.torch
from lightning.pytorch import Callback

from omni.modules.sharding.store import StoredCheckpoint
from tests import processes
from tests.gpu.commands import TINY, fit_three_steps, omni, started
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("two_gpus")

EXPERTS_OVER_2 = "--trainer.strategy fsdp --model.sharding.expert_parallel_size 2"


@pytest.mark.parametrize(
    "options",
    [
        "--trainer.strategy ddp",
        "--trainer.strategy deepspeed_stage_3",
        f"{EXPERTS_OVER_2} --model.sharding.cpu_offload true --model.vllm.tensor_parallel_size 2",
        f"{EXPERTS_OVER_2} --model.sharding.offload_by_phase true --model.vllm.tensor_parallel_size 2"
        " --model.vllm.enforce_eager false",
        f"{EXPERTS_OVER_2} --model.sharding.context_parallel_size 2 --model.policy.micro_batch_tokens 64",
    ],
    ids=["ddp", "zero 3", "offloaded for good", "as the large recipes", "split sequences"],
)
def test_two_ranks_train_with_vllm(options):
    fit_three_steps(f"--trainer.devices 2 --model.engine vllm {options}")


def test_a_rank_whose_experts_get_no_token_keeps_step(checkpoint):
    shutil.copytree(checkpoint("omni"), "starved")
    weights = safetensors.torch.load_file("starved/model.safetensors")
    for name, bias in weights.items():
        if name.endswith("e_score_correction_bias"):
            bias[len(bias) // 2 :] = -100  # the second rank's experts
    safetensors.torch.save_file(weights, "starved/model.safetensors", {"format": "pt"})

    fit_three_steps(f"--model.name_or_path starved --trainer.devices 2 --model.engine torch {EXPERTS_OVER_2}")
    stored = StoredCheckpoint(Path("run/checkpoints/step-000003.ckpt")).whole()
    states = stored["optimizer_states"][0]["state"]
    experts = [states[index]["exp_avg"] for index, name in enumerate(stored["state_dict"]) if ".experts." in name]
    assert experts
    for mean_gradient in experts:
        fed, starved = mean_gradient.chunk(2)
        assert fed.any() and not starved.any()


class FailOnSecondRank(Callback):
    def on_before_backward(self, trainer, module, loss):
        if trainer.global_rank == 1:
            Path("failed").touch()
            raise RuntimeError("planted")


def test_an_exception_on_one_rank_ends_the_run():
    options = (
        f"--trainer.devices 2 --model.engine vllm {EXPERTS_OVER_2} --trainer.callbacks {__name__}.FailOnSecondRank"
    )
    assert omni(f"fit {TINY} {options}", PYTHONPATH=str(ROOT)) == 1
    assert time.time() - Path("failed").stat().st_mtime < 30


def test_a_server_is_refitted_over_nccl(monkeypatch):
    monkeypatch.setenv("OMNI_SERVER_TOKEN", "made up for this test")
    port = processes.reserve_port()
    with started(f"serve {TINY} --port {port}", CUDA_VISIBLE_DEVICES=visible_gpu(1)):
        options = (
            f"--model.engine server --model.server.urls [http://127.0.0.1:{port}] --model.server.weight_transfer nccl"
        )
        fit_three_steps(options, CUDA_VISIBLE_DEVICES=visible_gpu(0))


def visible_gpu(index):
    """Its number on the machine, of which a job may have been given any."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[index]
