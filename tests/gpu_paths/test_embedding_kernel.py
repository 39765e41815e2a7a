"""On a GPU, a Triton kernel of vLLM lays our features over the token embeddings. Here Triton's interpreter runs it."""

import importlib.util
from itertools import accumulate

import pytest
import torch

from tests.helpers import encode, question

pytestmark = pytest.mark.vllm


@pytest.fixture
def overlay(monkeypatch):
    """A private copy of the kernel's module, with Triton in place of the dummy that vLLM uses on a CPU."""
    import triton
    from vllm import triton_utils
    from vllm.v1.worker.gpu.model_states import prompt_embeds

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    spec = importlib.util.spec_from_file_location("interpreted_prompt_embeds", prompt_embeds.__file__)
    module = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        patch.setattr(triton_utils, "triton", triton)
        patch.setattr(triton_utils, "tl", triton.language)
        spec.loader.exec_module(module)
    return module


@torch.no_grad()
def test_the_kernel_gives_the_embeddings_that_the_trainer_computes_with(running, overlay):
    """In one pass: a whole prompt, and the rest of one whose prefill stopped within an image."""
    policy = running.policy
    prompts = [encode(policy, question(images), context=512) for images in (1, 2)]
    starts = [0, int(prompts[1].is_media.nonzero()[2])]
    inputs = [running.engine._input(prompt) for prompt in prompts]
    masks = [torch.tensor(given["prompt_is_token_ids"], dtype=torch.uint8) for given in inputs]
    embed = policy.decoder.get_input_embeddings()
    expected = []
    batch = []
    for prompt, given, start in zip(prompts, inputs, starts, strict=True):
        features = torch.cat([media.features for media in prompt.media])
        merged = policy.family.insert_features(embed(prompt.ids), prompt.is_media, features)
        expected.append(merged["inputs_embeds"][start:])
        batch.append(embed(torch.tensor(given["prompt_token_ids"][start:])))
    lengths = [len(rows) for rows in batch]
    batch = torch.cat(batch)
    assert not torch.equal(batch, torch.cat(expected))

    overlay._apply_prompt_embeds_kernel[len(prompts), -(-max(lengths) // overlay.TOKEN_BLOCK)](
        batch,
        batch.stride(0),
        torch.tensor([given["prompt_embeds"].data_ptr() for given in inputs], dtype=torch.uint64),
        torch.tensor([mask.data_ptr() for mask in masks], dtype=torch.uint64),
        torch.tensor([len(prompt) for prompt in prompts], dtype=torch.int32),
        torch.arange(len(prompts), dtype=torch.int32),
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        torch.tensor(starts, dtype=torch.int32),
        batch.shape[1],
        TOKEN_BLOCK=overlay.TOKEN_BLOCK,
        BLOCK_SIZE=1024,
    )
    assert torch.equal(batch, torch.cat(expected))
