"""Whole runs on four ranks, as two copies of two shards: they equal one process, and payloads stay at home."""

import io
import os
import pickle
import zlib
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from omni.app.commands import run
from omni.datamodules import PromptDataModule
from omni.modules import GRPO, RolloutSettings
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.sharding.store import StoredCheckpoint
from omni.modules.training.homes import Homes
from omni.modules.types.rollouts import Rollout
from tests import processes
from tests.helpers import quiet_trainer, random_ids, read_jsonl

pytestmark = pytest.mark.slow

PROMPTS = 8
RUN = f"fit --config tiny.yaml --data.prompts_per_step {PROMPTS} --data.max_val_prompts 3 --trainer.max_steps 2"
# A large epsilon keeps Adam from blowing rounding noise up.
RUN += " --model.optimizer.eps 1e-2 --model.optimizer.learning_rate 1e-2 --model.policy.micro_batch_tokens 128"
GRPO_RUN = f"{RUN} --model.guard.max_prob_error null --model.rollout.group_size 3 --log.train_groups {PROMPTS}"
GRPO_RUN += f' --data.rewards [{{"name":"{__name__}.reward","workers":0}}]'
CASES = {
    "grpo": f"{GRPO_RUN} --model.optimizer.rollouts_per_update 12 --model.loss.kl_coefficient 0.1",
    "reinforce++": f"{GRPO_RUN} --config reinforce-plus-plus.yaml",
    "sft": f"{RUN} --method sft --model.optimizer.rollouts_per_update null",
}
TWO_BY_TWO = "--trainer.devices 4 --trainer.strategy fsdp --model.sharding.shard_group_size 2"
LAYOUTS = {
    "grpo": f"{TWO_BY_TWO} --model.sharding.expert_parallel_size 2 --model.sharding.reduce_once true",
    "reinforce++": TWO_BY_TWO,
    "sft": f"{TWO_BY_TWO} --model.sharding.expert_parallel_size 2",
}


def reward(response, answer):
    return zlib.crc32(response.encode()) / 2**32


def scripted(engine, requests, temperature, seed):
    """Rollouts that follow from the prompt's text alone, so that the number of ranks does not change them."""

    def rollout(request, number):
        key = zlib.crc32(f"{request.prompt.text}{number}".encode()) % 1000
        ids = random_ids(1 + key % 16, key)
        return Rollout(ids, torch.full(ids.shape, -5.0), truncated=True)

    return [[rollout(request, number) for number in range(request.count)] for request in requests]


class TensorCounter(pickle.Pickler):
    values = 0

    def reducer_override(self, item):
        if isinstance(item, torch.Tensor) and not item.is_meta:
            self.values += item.numel()
        return NotImplemented


def fit(options, folder):
    """Also notes, for each GRPO step, what this rank has told all others, held and fetched."""
    steps = []
    gather = torch.distributed.all_gather_object
    fetch = Homes.fetch

    def counted_gather(outcomes, outcome):
        counter = TensorCounter(io.BytesIO())
        counter.dump(outcome)
        if steps:
            steps[-1]["broadcast values"] += counter.values
        gather(outcomes, outcome)

    def counted_fetch(homes, wanted):
        found = fetch(homes, wanted)
        if steps:
            steps[-1]["fetched"].append((len(found), sum(map(len, wanted))))
        return found

    def begin(module, step, index):
        whole = [group for group in step.groups if not group.encoded.is_outline or not group.rollouts[0].ids.is_meta]
        steps.append({"held": len(whole), "broadcast values": 0, "fetched": []})

    torch.distributed.all_gather_object = counted_gather
    Homes.fetch = counted_fetch
    GRPO.on_train_batch_start = begin
    TorchEngine.generate = scripted
    status = run([*options.split(), "--trainer.default_root_dir", folder])
    torch.save(steps, f"{folder}-{os.environ.get('LOCAL_RANK')}.pt")
    return status


def learned(folder):
    """The metrics that do not depend on how the work is split."""
    records = read_jsonl(f"{folder}/metrics.jsonl")
    return [{k: v for k, v in r.items() if k.startswith(("train/", "val/")) and "sharing" not in k} for r in records]


@pytest.mark.parametrize("case", CASES)
def test_two_copies_of_two_shards_equal_one_process(case):
    assert processes.finish(processes.start(fit, CASES[case], "one")) == 0
    assert processes.finish(processes.start(fit, f"{CASES[case]} {LAYOUTS[case]}", "four", ranks=4)) == 0
    for found, expected in zip(learned("four"), learned("one"), strict=True):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert all(record.get("train/grad_norm", 1) > 0 for record in learned("one"))
    expected = torch.load("one/checkpoints/step-000002.ckpt")["state_dict"]
    found = StoredCheckpoint(Path("four/checkpoints/step-000002.ckpt")).whole()["state_dict"]
    torch.testing.assert_close(found, dict(expected), atol=1e-6, rtol=1e-5)
    if case == "sft":
        return

    logs = [read_jsonl(f"{folder}/rollouts/train-000002.jsonl") for folder in ("four", "one")]
    texts = [[rollout["text"] for group in groups for rollout in group["rollouts"]] for groups in logs]
    assert texts[0] == texts[1]
    for rank in range(4):
        _, step = torch.load(f"four-{rank}.pt")  # the first has the comparisons at start-up
        assert step["held"] == PROMPTS // 4
        assert step["broadcast values"] == 0
        own, of_all = map(sum, zip(*step["fetched"], strict=True))
        assert 0 < own < of_all / 2


def fit_with_a_callback_on_the_first_rank(path):
    texts = []

    def read(trainer, module, outputs, step, index):
        texts.extend(group.encoded.text for group in step.groups)

    is_first = os.environ["LOCAL_RANK"] == "0"
    callbacks = [LambdaCallback(on_train_batch_end=read)] if is_first else []
    module = GRPO(path, rollout=RolloutSettings(group_size=2, max_new_tokens=2))
    trainer = quiet_trainer(max_steps=1, devices=2, strategy="ddp", callbacks=callbacks)
    trainer.fit(module, datamodule=PromptDataModule(prompts_per_step=4, val_fraction=0))
    assert sum(map(bool, texts)) == 4 * is_first


def test_a_users_callback_reads_the_groups_of_all_ranks(checkpoint):
    assert processes.finish(processes.start(fit_with_a_callback_on_the_first_rank, checkpoint("omni"), ranks=2)) == 0
