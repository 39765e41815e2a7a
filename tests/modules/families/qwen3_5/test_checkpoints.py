"""Qwen3.5 as it is released and as people save it: its files, its sharding, and its limits in vLLM."""

import os
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from omni.modules import FSDP2Strategy, LoRASettings, OmniError, PolicySettings, VLLMSettings
from omni.modules.engines.vllm_engine import engine_arguments
from omni.modules.sharding.zero import ZeROStrategy
from tests import processes
from tests.helpers import assert_same_gradients, fit_given_rollouts, load_policy, question
from tests.tiny import qwen3_5

SPECS = [(question(), [(2, 1.0), (11, 0.0), (70, 0.3), (5, 0.6)])]
RECOMPUTING = PolicySettings(activation_checkpointing=True)


def assert_export_has_the_layout_of(source, module):
    module.save_pretrained("out", float32=True)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (source, "out"))
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any("linear_attn.in_proj_qkv" in name for name in changed)
    assert not any(name.startswith("mtp.") for name in changed)
    return changed


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2], ids=["full", "lora"])
def test_an_export_keeps_the_stacked_experts_and_the_weights_that_transformers_skips(checkpoint, rank):
    source = checkpoint("qwen3.5-moe")
    assert "mtp.fc.weight" in load_file(f"{source}/model.safetensors")
    changed = assert_export_has_the_layout_of(source, fit_given_rollouts(source, SPECS, lora=LoRASettings(rank=rank)))
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in changed


@pytest.mark.parametrize("kind", ["qwen3.5", "qwen3.5-moe"])
def test_a_language_model_that_transformers_took_out_of_the_release_is_exported(checkpoint, kind):
    """Its weights keep the names that they had beside the tower."""
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        auto.from_pretrained(checkpoint(kind)).save_pretrained("text")
    assert "model.language_model.norm.weight" in load_file("text/model.safetensors")
    assert_export_has_the_layout_of("text", fit_given_rollouts("text", SPECS))


def test_vllm_is_given_only_what_its_kernels_take(checkpoint, tmp_path):
    arguments = partial(engine_arguments, settings=VLLMSettings(), context_length=64)
    with pytest.raises(OmniError, match=r"float32.*bf16-mixed"):
        arguments(load_policy(checkpoint("qwen3.5")), on_gpu=True)
    narrow = load_policy(str(qwen3_5.text_only("Qwen3_5", tmp_path, linear_key_head_dim=32)), torch.bfloat16)
    with pytest.raises(OmniError, match=r"32 and 64.*engine torch"):
        arguments(narrow, on_gpu=False)
    assert arguments(narrow, on_gpu=True)["gdn_prefill_backend"] == "triton"


def fit_on_ranks(path, strategy, precision, folder):
    trainer = {"devices": 2, "strategy": strategy(), "precision": precision}
    module = fit_given_rollouts(path, SPECS, trainer, policy=RECOMPUTING)
    torch.save(module.gradients[0], folder / f"{os.environ['LOCAL_RANK']}.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "precision", "tolerance"),
    [(partial(ZeROStrategy, 3), "32-true", 1e-5), (FSDP2Strategy, "bf16-mixed", 0.1)],
    ids=["zero 3", "fsdp in bf16"],
)
def test_sharded_ranks_give_the_gradient_of_one(checkpoint, tmp_path, strategy, precision, tolerance):
    """The layer reads the weights of its convolution itself, and its decay is gathered apart in float32."""
    path = checkpoint("qwen3.5")
    assert processes.finish(processes.start(fit_on_ranks, path, strategy, precision, tmp_path, ranks=2)) == 0
    assert_same_gradients(torch.load(tmp_path / "0.pt"), fit_given_rollouts(path, SPECS).gradients[0], tolerance)
