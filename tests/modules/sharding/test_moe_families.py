"""Real ranks on MoE models whose experts have biases, are stored transposed, or whose router has layers of its own."""

import os
import shutil

import pytest
import safetensors.torch
import torch

from omni.modules import (
    FSDP2Strategy,
    LoRASettings,
    LossSettings,
    OptimizerSettings,
    PolicySettings,
    RolloutSettings,
    ShardingSettings,
)
from omni.modules.families.layers.moe_blocks import is_router_part
from omni.modules.sharding.zero import ZeROStrategy
from tests import processes
from tests.helpers import assert_same_gradients, fit_given_rollouts, load_policy, question
from tests.tiny import gemma, moe

pytestmark = pytest.mark.slow

SPECS = [(question(0), [(4, 0.0), (9, 1.0), (12, 0.0), (2, 0.5)]), (question(0, text="Why?"), [(3, 1.0), (7, 0.0)])]
SPREAD = {"strategy": FSDP2Strategy, "experts": 2}
CASES = {
    "biases, adapters": {"kind": "gpt-oss", "lora": 3, **SPREAD},
    "transposed": {"kind": "transposed", **SPREAD},
    "layers in the router, bf16": {"kind": "gemma", "precision": "bf16-mixed", **SPREAD},
    "uneven shards": {"kind": "uneven", "strategy": FSDP2Strategy},
    "zero 3": {"kind": "deepseek-moe", "strategy": lambda: ZeROStrategy(3)},
}


def fitted(path, case, devices=1):
    """Two updates with replayed routes and a KL term. Returns the second's gradient, and the routers' dtypes."""
    trainer = {"devices": devices, "precision": case.get("precision", "32-true")}
    trainer |= {"strategy": case["strategy"]()} if devices > 1 else {}
    dtypes = set()

    def record(module, inputs, outputs):
        if is_router_part(module):
            dtypes.update(weight.dtype for weight in module.parameters(recurse=False))

    with torch.nn.modules.module.register_module_forward_hook(record):
        module = fit_given_rollouts(
            path,
            SPECS,
            trainer=trainer,
            policy=PolicySettings(activation_checkpointing=True),
            rollout=RolloutSettings(routing_replay="old_policy"),
            loss=LossSettings(kl_coefficient=0.1),
            lora=LoRASettings(rank=case.get("lora", 0)),
            optimizer=OptimizerSettings(learning_rate=1e-2, eps=1e-2, rollouts_per_update=3),
            sharding=ShardingSettings(expert_parallel_size=case.get("experts", 1) if devices > 1 else 1),
        )
    return module, dtypes


def fit_on_ranks(paths, folder):
    for name, case in CASES.items():
        module, dtypes = fitted(paths[case["kind"]], case, devices=2)
        torch.save((module.gradients[-1], dtypes), folder / f"{name}-{os.environ['LOCAL_RANK']}.pt")


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def stacks_of(folder):
    weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
    return {name: weight for name, weight in weights.items() if ".experts." in name}


@pytest.fixture(scope="module")
def paths(checkpoint, tmp_path_factory):
    """The `transposed` model has its `down_proj` as the released Qwen3-VL stores it. Its `gate_up_proj` is square."""
    folder = tmp_path_factory.mktemp("transposed")
    shutil.copytree(checkpoint("qwen3-vl-moe"), folder, dirs_exist_ok=True)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights |= {name: weight.mT.contiguous() for name, weight in stacks_of(folder).items() if "down" in name}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    all_experts = gemma.EXPERTS | {"top_k_experts": 4}  # or bf16's rounding would decide some choices
    own = {
        "transposed": folder,
        "uneven": moe.with_experts("Qwen3Moe", tmp_path_factory.mktemp("uneven"), **moe.QWEN | {"num_experts": 11}),
        "gemma": gemma.gemma4(tmp_path_factory.mktemp("gemma"), **gemma.LARGE, **all_experts),
    }
    return {case["kind"]: str(own.get(case["kind"]) or checkpoint(case["kind"])) for case in CASES.values()}


@pytest.fixture(scope="module")
def two_ranks(paths, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    processes.finish(processes.start(fit_on_ranks, paths, folder, ranks=2))
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_gradient_of_one(paths, two_ranks, name):
    case = CASES[name]
    module, _ = fitted(paths[case["kind"]], case)
    for rank in range(2):
        gradient, router_dtypes = torch.load(two_ranks / f"{name}-{rank}.pt", weights_only=False)
        assert router_dtypes == {torch.float32}
        if "precision" not in case:
            assert_same_gradients(gradient, module.gradients[-1], 1e-4)
            continue
        # Rounding moves this model's gradient by about a twentieth, on one rank as on two.
        exact = flat(fitted(paths[case["kind"]], case | {"precision": "32-true"})[0].gradients[-1])
        assert (flat(gradient) - exact).norm() < 2 * (flat(module.gradients[-1]) - exact).norm() < 0.5 * exact.norm()


@pytest.mark.parametrize("lora", [0, 3])
def test_an_export_keeps_the_experts_as_they_were_stored(paths, lora):
    module, _ = fitted(paths["transposed"], {"lora": lora})
    module.save_pretrained("out")
    before, after = stacks_of(paths["transposed"]), stacks_of("out")
    assert {name: stack.shape for name, stack in after.items()} == {name: stack.shape for name, stack in before.items()}
    assert not any(torch.equal(after[name], before[name]) for name in before)
    exported = dict(load_policy("out").engine_weights())
    torch.testing.assert_close(exported, dict(module.policy.engine_weights()))
