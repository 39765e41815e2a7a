"""Loading a policy, what it trains, and where it must not round."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from omni.modules import OmniError, PolicySettings
from omni.modules.families.loading import load_family
from omni.modules.policy.batching import plain_batch, shared_batch
from omni.modules.types.samples import Sample
from tests.helpers import cut_as_on_disk, encode, load_policy, question


def test_the_released_folder_loads_without_its_remote_code(checkpoint):
    released = checkpoint("omni")
    with pytest.raises(RuntimeError, match="must not run"):  # so the folder would notice
        transformers.AutoConfig.from_pretrained(released, trust_remote_code=True)
    ours = load_policy(released, trust_remote_code=True).model
    native = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint("omni-native"), dtype=torch.float32)
    torch.testing.assert_close(ours.state_dict(), native.state_dict(), atol=0, rtol=0)
    kinds = {type(module).__name__ for module in native.modules()}
    assert {"NemotronHMamba2Mixer", "NemotronHAttention", "NemotronHMoE", "RadioModel", "ParakeetEncoder"} <= kinds


def test_engine_weights_are_the_language_weights_on_disk(checkpoint):
    stored = safetensors.torch.load_file(f"{checkpoint('omni')}/model.safetensors")
    language = {name: tensor.float() for name, tensor in stored.items() if name.startswith("language_model.")}
    assert any(name.endswith("e_score_correction_bias") for name in language)
    sent = dict(load_policy(checkpoint("omni")).engine_weights())
    assert len([name for name in sent if ".experts." in name]) == 2 * 2  # two stacks in each of two layers
    torch.testing.assert_close(cut_as_on_disk(sent.items()), language, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ({}, {"language_model"}),
        ({"train_vision": True}, {"language_model", "vision_model", "multi_modal_projector"}),
        ({"train_audio": True}, {"language_model", "audio_tower", "embed_audio"}),
    ],
)
def test_each_tower_is_frozen_unless_asked(checkpoint, settings, trained):
    model = load_policy(checkpoint("omni"), **settings).model
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.requires_grad} == trained
    assert not model.vision_model.training
    assert not model.audio_tower.training


def test_the_reference_copies_only_what_is_trained(checkpoint):
    policy = load_policy(checkpoint("omni"))
    pairs = zip(policy.parameters(), policy.frozen_copy().parameters(), strict=True)
    assert all((ours is theirs) != ours.requires_grad and not theirs.requires_grad for ours, theirs in pairs)


@torch.no_grad()
def test_a_media_token_in_a_response_gets_no_features(checkpoint):
    """A sampled image token stands for no image."""
    policy = load_policy(checkpoint("omni"))
    encoded = encode(policy, question(1))
    ids = torch.tensor([65, *policy.family.tokenize("<image><so_embedding>"), *policy.stop_ids])
    embeddings = policy.decoder.embeddings(torch.cat([encoded.ids, ids]))
    embeddings[: len(encoded)][encoded.is_media] = encoded.media[0].features
    logits = policy.model.language_model(inputs_embeds=embeddings[None]).logits[0, len(encoded) - 1 : -1]
    logits[:, policy.banned_ids] = -torch.inf
    expected = logits.log_softmax(-1).gather(1, ids[:, None])[:, 0]
    assert expected.isinf().tolist() == [False, True, True, False]
    for batch in (plain_batch, shared_batch):
        torch.testing.assert_close(policy(batch([Sample.of_response(encoded, ids)])), expected)


@torch.no_grad()
def test_chunked_mamba_equals_the_plain_recurrence(checkpoint):
    """Five chunks, with time steps small enough for transformers' clamp to bite."""
    mixer = load_policy(checkpoint("omni")).decoder.layers[0].mixer
    mixer.dt_bias[::2] = -9.0
    hidden = torch.randn(5 * mixer.chunk_size + 3, 64, generator=torch.Generator().manual_seed(0))
    gate, mixed, dt = mixer.in_proj(hidden).split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], dim=-1)
    mixed = torch.nn.functional.silu(mixer.conv1d(mixed.T)[:, : len(hidden)].T)
    width = mixer.n_groups * mixer.ssm_state_size
    x, b, c = mixed.double().split([mixer.intermediate_size, width, width], dim=-1)
    x = x.view(-1, mixer.num_heads, mixer.head_dim, 1)
    repeats = mixer.num_heads // mixer.n_groups
    b, c = (part.view(len(hidden), mixer.n_groups, 1, -1).repeat_interleave(repeats, 1) for part in (b, c))
    dt = torch.nn.functional.softplus(dt + mixer.dt_bias).double()[..., None, None]
    state, outputs = 0, []
    for t in range(len(hidden)):
        state = state * torch.exp(-mixer.A_log.exp()[:, None, None] * dt[t]) + dt[t] * x[t] * b[t]
        outputs.append(((state * c[t]).sum(-1) + mixer.D[:, None] * x[t, ..., 0]).flatten())
    expected = mixer.out_proj(mixer.norm(torch.stack(outputs).float(), gate))
    torch.testing.assert_close(mixer(hidden[None])[0], expected, atol=1e-5, rtol=1e-5)


def test_the_router_stays_in_float32_under_bf16(checkpoint):
    policy = load_policy(checkpoint("omni"), torch.bfloat16)
    with policy.autocast():
        logits, *_ = policy.decoder.layers[1].mixer.gate(torch.randn(3, 64))
    assert logits.dtype == torch.float32


def test_missing_weights_are_an_error(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("omni"), tmp_path / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["mlp1.1.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(OmniError, match=r"lacks 1 of the model's weights.*linear_1"):
        load_policy(str(folder))


def test_remote_code_needs_consent(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}})
    )
    with pytest.raises(OmniError, match="trust_remote_code"):
        load_family(str(tmp_path), PolicySettings())


@pytest.mark.parametrize("kind", ["omni", "idefics"])
def test_a_mistyped_processor_option_is_refused(checkpoint, kind):
    with pytest.raises(OmniError, match="do_image_spliting"):
        load_family(checkpoint(kind), PolicySettings(processor_kwargs={"do_image_spliting": False}))
