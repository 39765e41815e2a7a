"""A model's weights keep the names that they have on disk."""

import pytest
import safetensors.torch
import torch

from omni.modules.families.transformers_compat import checkpoint_tensors
from tests.helpers import cut_as_on_disk, load_policy

KINDS = ("omni", "v2-moe", "v2-dense", "nemotron-h", "decilm", "smolvlm2", "qwen2.5-vl", "qwen3-vl", "llava", "llama")


@pytest.mark.parametrize("kind", KINDS)
def test_a_refit_and_an_export_use_the_names_on_disk(checkpoint, kind):
    policy = load_policy(checkpoint(kind), trust_remote_code=kind == "decilm")
    stored = safetensors.torch.load_file(f"{policy.family.path}/model.safetensors")
    sent = dict(policy.engine_weights())
    assert [(name, tensor.shape) for name, tensor in sent.items()] == list(policy.engine_shapes().items())
    sent = cut_as_on_disk(sent.items())
    if kind == "llama":  # its head is tied to the embeddings, and stored once
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"]
    torch.testing.assert_close(sent, {name: stored[name].float() for name in sent}, atol=0, rtol=0)
    trained = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
    assert checkpoint_tensors(policy.model, trained).keys() <= sent.keys()
