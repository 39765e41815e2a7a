"""What is particular to Gemma's media. tests/conformance compares its log-probs with those of transformers and vLLM."""

import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers

from omni.modules import OmniError, PolicySettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines.vllm_engine import VLLMEngine
from omni.modules.families.loading import load_family, read_family
from omni.modules.families.text.given_template import write_template
from omni.modules.types.prompts import Message
from omni.modules.types.samples import Tokens
from tests.conformance import reference
from tests.conformance.prompts import clip, turn
from tests.conformance.test_vllm import SMALL, agrees, sampled
from tests.helpers import encode, load_policy, picture, question
from tests.recordings import sound
from tests.templates import template_text


def spans_of(policy, prompt):
    tokens = Tokens(prompt.ids[None], prompt.positions[:, None], prompt.is_media[None], prompt.media)
    return policy.family.decoder_inputs(policy.decoder, tokens)["spans"]


def test_pan_and_scan_gives_each_crop_a_span_of_its_own(checkpoint):
    folder = checkpoint("gemma3")
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}
    policy = load_policy(folder, processor_kwargs=options)
    image = picture(size=(192, 64))
    prompt = encode(policy, (Message("user", (image, "What is it?")),))
    assert prompt.is_media.sum() == 4 * 4
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = dict(processor(image.load(), prompt.text, add_special_tokens=False, return_tensors="pt", **options))
    expected = reference.own_logprobs(reference.own_model("gemma3", folder), inputs, policy.banned_ids)
    assert reference.distance(reference.logprobs(policy, prompt), expected) <= reference.TOLERANCE


@pytest.mark.parametrize("kind", ["gemma3", "gemma4-moe"])
def test_the_image_mask_shows_in_the_tiny_models(checkpoint, monkeypatch, kind):
    """So the comparisons with transformers would fail with the mask in the wrong layers."""
    policy = load_policy(checkpoint(kind))
    prompt = encode(policy, question(1, text="?"))
    right = reference.logprobs(policy, prompt)
    monkeypatch.setattr(policy.family, "spans_in_full_attention", not policy.family.spans_in_full_attention)
    assert reference.distance(reference.logprobs(policy, prompt), right) > reference.CLEARLY


def test_the_real_template_places_a_video_and_then_its_sound(checkpoint):
    write_template(template_text("gemma4"), shutil.copytree(checkpoint("gemma4"), Path("model")))
    family = read_family("model", PolicySettings())
    text = family.render((Message("user", (picture(), clip(0, has_sound=True), "What is it?")),))
    assert re.findall(r"<\|(\w+)\|>", text) == ["image", "video", "audio"]


def test_a_sound_that_the_processor_would_cut_is_refused(checkpoint):
    with pytest.raises(OmniError, match=r"lasts 31\.0 seconds, and Gemma 4 hears at most 30"):
        encode(load_policy(checkpoint("gemma4")), (Message("user", (sound(31),)),))


def test_what_vllm_never_samples_is_banned_in_training_too(checkpoint):
    shutil.copytree(checkpoint("gemma4"), "model")
    transformers.GenerationConfig(eos_token_id=256, suppress_tokens=[7]).save_pretrained("model")
    assert load_family("model", PolicySettings()).media_token_ids() == [7, *range(257, 264)]


def test_prompts_that_vllm_would_mask_otherwise_are_refused(checkpoint):
    gemma3, large, small = (load_policy(checkpoint(kind)) for kind in ("gemma3", "gemma4-moe", "gemma4"))
    prompt = encode(gemma3, question(1))
    gemma3.family.check_engine_prompt(prompt, on_gpu=True)
    with pytest.raises(OmniError, match=r"no such attention on a CPU. Use --model.engine torch"):
        gemma3.family.check_engine_prompt(prompt, on_gpu=False)
    with pytest.raises(OmniError, match="only if they fit the sliding window of 8"):
        large.family.check_engine_prompt(encode(large, question(1)), on_gpu=True)
    small.family.check_engine_prompt(encode(small, question(1)), on_gpu=False)


@pytest.mark.vllm
@pytest.mark.slow
def test_vllm_is_told_the_trainers_spans(checkpoint, monkeypatch):
    """Its CPU kernel gets them and ignores them. So all but that kernel is compared, with a trainer that is causal."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder

    policy = load_policy(checkpoint("gemma4-unified"))
    prompt = encode(policy, turn("video with sound"))
    ahead = spans_of(policy, prompt).ahead[0]
    starts = (ahead.diff() > 0).nonzero()[:, 0] + 1
    told = set()
    build = CPUAttentionMetadataBuilder.build

    def noting(builder, common_prefix_len, common_attn_metadata, **options):
        told.update(span for spans in (common_attn_metadata.mm_req_doc_ranges or {}).values() for span in spans)
        return build(builder, common_prefix_len, common_attn_metadata, **options)

    monkeypatch.setattr(CPUAttentionMetadataBuilder, "build", noting)
    monkeypatch.setattr(policy.family, "check_engine_prompt", lambda *_, **__: None)
    with closing(VLLMEngine(policy, SMALL, 1024, Ranks())) as engine:
        engine.refit()
        rollouts = sampled(engine, prompt)
    assert len(starts) > 1
    assert told == {(int(start), int(start + ahead[start])) for start in starts}
    assert not agrees(policy, prompt, rollouts)
    monkeypatch.setattr(policy.family, "is_in_span", lambda ids: torch.zeros_like(ids, dtype=torch.bool))
    assert agrees(policy, prompt, rollouts)
