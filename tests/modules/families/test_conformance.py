"""What every family must do: equal the model's own forward pass, share prompts exactly, and keep the stored names."""

import pytest
import safetensors.torch
import torch

from omni.modules.families.loading import FAMILIES
from omni.modules.families.nemotron.images import TiledImages
from omni.modules.families.transformers_compat import checkpoint_tensors
from omni.modules.policy.batching import plain_batch, shared_batch
from tests.helpers import (
    assert_same_gradients,
    cut_as_on_disk,
    encode,
    gradients_of,
    load_policy,
    question,
    random_ids,
    sample,
)

# A tiny model of tests/models.py, and the family that must be chosen for it.
KINDS = {
    "omni": "Omni",
    "v2-moe": "OmniV2",
    "v2-dense": "TiledV2",
    "nemotron-h": "NemotronH",
    "decilm": "LlamaNemotron",
    "smolvlm2": "SmolVLM2",
    "qwen2.5-vl": "MultiAxis",
    "qwen3-vl": "MultiAxis",
    "idefics": "VisionLanguage",
    "llava": "VisionLanguage",
    "llama": "Family",
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def policy(checkpoint, kind):
    return load_policy(checkpoint(kind), trust_remote_code=kind == "decilm")


def own_inputs(family, encoded, images):
    """What the model's own processor makes of the whole prompt."""
    if not images:
        return {"input_ids": torch.tensor([family.tokenize(encoded.text)])}
    if hasattr(family, "processor"):
        inputs = family.processor(text=encoded.text, images=images, add_special_tokens=False, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name != "attention_mask"}
    if isinstance(family.images, TiledImages):  # transformers has no processor for these, and takes each as an image
        tiles = torch.cat([family.process_image(image, None).inputs["pixel_values"] for image in images])
        grids = torch.tensor([[4, 4]] * len(tiles))
        patches = tiles.unfold(2, 16, 16).unfold(3, 16, 16).permute(0, 2, 3, 1, 4, 5).reshape(-1, 3 * 16 * 16)
        return {"input_ids": encoded.ids[None], "pixel_values": patches, "image_grid_hw": grids}
    inputs = dict(family.images.processor(images=images, return_tensors="pt"))
    first, *rest = encoded.text.split("<image>")
    counts = (inputs["image_grid_hw"].prod(1) // 4).tolist()
    text = first + "".join(f"<img>{'<image>' * count}</img>{after}" for count, after in zip(counts, rest, strict=True))
    return {"input_ids": torch.tensor([family.tokenize(text)]), **inputs}


@torch.no_grad()
def assert_own_logprobs(policy, images):
    messages = question(images)
    encoded = encode(policy, messages)
    inputs = own_inputs(
        policy.family, encoded, [part.load() for part in messages[0].parts if not isinstance(part, str)]
    )
    assert inputs["input_ids"][0].tolist() == encoded.ids.tolist()

    ids = random_ids(9)
    inputs["input_ids"] = torch.cat([encoded.ids, ids])[None]
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, 9))
    logits = policy.model(**inputs).logits[0, len(encoded) - 1 : -1]
    logits[:, policy.banned_ids] = -torch.inf
    expected = (logits / 0.7).log_softmax(-1).gather(1, ids[:, None])[:, 0]
    for batch in (plain_batch, shared_batch) if policy.can_share_prompts else (plain_batch,):
        torch.testing.assert_close(policy(batch([sample(encoded, 9)]), temperature=0.7), expected, atol=1e-4, rtol=1e-5)


def test_no_family_is_left_out():
    assert set(KINDS.values()) == {family.__name__ for family in FAMILIES}


def test_the_config_decides_the_family(policy, kind):
    assert type(policy.family).__name__ == KINDS[kind]
    assert policy.can_share_prompts == (kind != "decilm")


def test_logprobs_equal_the_models_own(policy):
    assert_own_logprobs(policy, images=0)
    if policy.family.image_placeholder:
        assert_own_logprobs(policy, images=3)


@pytest.mark.slow
def test_logprobs_equal_those_of_a_pretrained_model(checkpoint):
    assert_own_logprobs(load_policy(checkpoint("smolvlm"), processor_kwargs={"do_image_splitting": False}), images=2)


def test_the_fastest_path_gives_the_gradient_of_one_sample_at_a_time(policy):
    encoded = encode(policy, question(1 if policy.family.image_placeholder else 0))
    samples = [sample(encoded, length) for length in (1, 2, 7)]
    together = shared_batch if policy.can_share_prompts else plain_batch
    gradients = []
    for batches in ([together(samples)], [plain_batch([item]) for item in samples]):
        policy.zero_grad()
        for batch in batches:
            policy(batch).sum().backward()
        gradients.append(gradients_of(policy))
    assert_same_gradients(*gradients)


def test_a_refit_and_an_export_use_the_names_on_disk(policy, kind):
    stored = safetensors.torch.load_file(f"{policy.family.path}/model.safetensors")
    sent = dict(policy.engine_weights())
    assert [(name, tensor.shape) for name, tensor in sent.items()] == list(policy.engine_shapes().items())
    sent = cut_as_on_disk(sent.items())
    if kind == "llama":  # its head is tied to the embeddings, and stored once
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"]
    torch.testing.assert_close(sent, {name: stored[name].float() for name in sent}, atol=0, rtol=0)
    trained = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
    assert checkpoint_tensors(policy.model, trained).keys() <= sent.keys()
