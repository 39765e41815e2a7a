"""On two real ranks, distillation gives the gradients and the metrics of one process."""

import os
from dataclasses import replace
from functools import cache

import pytest
import torch

from omni.modules import FSDP2Strategy, LoRASettings, PolicySettings, ShardingSettings, build_tiny_omni
from omni.modules.sharding.zero import ZeROStrategy
from tests import processes
from tests.helpers import assert_same_gradients
from tests.modules.rollout.episodes.playing import DIGITS, Gallery
from tests.modules.sharding.test_ranks import own_part
from tests.modules.training.teachers.teaching import distil, pictured

EXPERTS = "fsdp, experts over 2, by phase"
SPLIT = "fsdp, sequences over 2"
STRATEGIES = {
    "ddp": (lambda: "ddp", ShardingSettings()),
    "fsdp": (FSDP2Strategy, ShardingSettings()),
    EXPERTS: (FSDP2Strategy, ShardingSettings(expert_parallel_size=2, offload_by_phase=True)),
    SPLIT: (FSDP2Strategy, ShardingSettings(context_parallel_size=2)),
    "zero 3": (lambda: ZeROStrategy(3), ShardingSettings()),
}
CASES = [
    ("ddp", "one rollout"),
    ("fsdp", "itself, with adapters"),
    ("fsdp", "episodes, sampled token"),
    (EXPERTS, "two teachers, one without experts"),
    ("zero 3", "one rollout"),
    (SPLIT, "two teachers, one without experts"),
    (SPLIT, "episodes, sampled token"),
]


def run_case(path, teachers, name, strategy=None):
    other, dense = teachers
    teacher, rows, options = {"name_or_path": other}, pictured(0, 1, 2, hint="Blue."), {}
    if name == "one rollout":
        rows, options = rows[:1], {"rollout": {"group_size": 1}}
    elif name == "itself, with adapters":
        teacher, options = {"name_or_path": "self", "context": "{hint}"}, {"lora": LoRASettings(rank=2)}
    elif name == "episodes, sampled token":
        teacher |= {"divergence": "sampled"}
        options = {"rollout": {"stop": list(DIGITS), "max_turns": 3, "max_new_tokens": 24}}
        options |= {"policy": PolicySettings(chat_template_kwargs={"enable_thinking": False})}
    else:
        teacher |= {"by_dataset": {"text": dense}, "divergence": "jsd"}
        rows = {"pictures": rows[:1], "text": [{"question": "Why?"}]}
    data = {"environment": Gallery if "episodes" in name else None, "val": rows}
    if strategy:
        make, sharding = STRATEGIES[strategy]
        options |= {"trainer": {"devices": 2, "strategy": make()}, "sharding": sharding}
    if strategy == SPLIT:  # the samples with pictures then exceed a rank's budget
        options["policy"] = replace(options.get("policy", PolicySettings()), micro_batch_tokens=48, head_chunk_tokens=8)
    module = distil(path, teacher, rows, data=data, **options)
    metrics = module.metrics | module.latest_metrics
    blocks = [weight for model in module.models for weight in model.policy.decoder.layers.parameters()]
    return {
        "gradients": module.gradients,
        "metrics": {key: value for key, value in metrics.items() if "teacher_" in key or key == "train/loss"},
        "splits": any(batch.is_split for batch in module.teacher_passes),
        "held": sum(own_part(weight).numel() for weight in blocks),
    }


def run_cases(path, teachers, folder):
    found = {(strategy, name): run_case(path, teachers, name, strategy) for strategy, name in CASES}
    torch.save(found, folder / f"{os.environ['LOCAL_RANK']}.pt")


@pytest.fixture(scope="module")
def teachers(other_omni, tmp_path_factory):
    return other_omni, str(build_tiny_omni(tmp_path_factory.mktemp("dense"), layers="M-*", seed=2))


@pytest.fixture(scope="module")
def on_ranks(checkpoint, teachers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "0")
        assert processes.finish(processes.start(run_cases, checkpoint("omni"), teachers, folder, ranks=2)) == 0
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def alone(checkpoint, teachers):
    return cache(lambda name: run_case(checkpoint("omni"), teachers, name))


@pytest.mark.parametrize(("strategy", "name"), CASES)
def test_two_ranks_equal_one(on_ranks, alone, strategy, name):
    expected = alone(name)
    assert {"train/teacher_kl", "val/teacher_kl"} <= expected["metrics"].keys()
    for found in (results[strategy, name] for results in on_ranks):
        assert_same_gradients(found["gradients"], expected["gradients"], tolerance=1e-4)
        assert found["splits"] == (strategy == SPLIT)
        assert found["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)
        assert found["held"] == expected["held"] if strategy == "ddp" else found["held"] < 0.6 * expected["held"]
