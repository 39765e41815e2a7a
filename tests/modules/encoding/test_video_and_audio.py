"""Video and sound on the model's side, against the processors that will serve the export."""

import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers.video_utils import VideoMetadata

from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.video import VideoFile, VideoFrames
from omni.modules import OmniError, PolicySettings
from omni.modules.encoding.encoder import Encoder
from omni.modules.families.frames import frame_indices
from omni.modules.families.loading import empty_model, fill_model, load_family, load_model
from omni.modules.policy.batching import plain_batch
from omni.modules.types.prompts import Message
from tests.helpers import encode, gradients_of, load_policy, picture, sample
from tests.recordings import as_vllm_takes, everything, movie, number_of, recording, sound, tone, video
from tests.tiny.nemotron import vllm_processor


def turn(*parts):
    return (Message("user", (*parts, "What happens?")),)


@pytest.mark.parametrize(
    ("total", "wanted", "patch", "expected"),
    [
        (100, 8, 2, [0, 14, 28, 42, 57, 71, 85, 99]),
        (7, 32, 2, [0, 1, 2, 4, 5, 6]),
        (1, 32, 2, [0, 0]),
        (9, 1, 2, [0, 8]),
        (9, 1, 1, [0]),
    ],
)
def test_frames_span_the_video_in_whole_patches(total, wanted, patch, expected):
    assert frame_indices(total, wanted, patch) == expected


@pytest.mark.parametrize(("size", "expected"), [((1920, 1080), (384, 672)), ((640, 480), (448, 576))])
def test_frame_sizes_are_those_of_the_reference(checkpoint, size, expected):
    family = load_family(checkpoint("omni"), PolicySettings(processor_kwargs={"video_target_num_patches": 1024}))
    media = family.process_video(VideoFrames("frames", [picture(0, size), picture(1, (50, 90))]))
    assert media.inputs["pixel_values_videos"].shape == (2, 3, *expected)
    assert media.text.startswith("Frame 1 sampled at 0.00 seconds and frame 2 sampled at 1.00 seconds: <img><image>")


@pytest.mark.vllm
@pytest.mark.parametrize("kind", ["omni", "v2-moe", "v2-dense"])
@pytest.mark.parametrize(("count", "wanted"), [(300, 8), (1, 32), (3, 32), (5, 32)])
def test_ids_and_frames_equal_those_of_vllms_own_processor(checkpoint, kind, count, wanted):
    """Both sides must choose the same frames and timestamps, for very short clips too."""
    policy, clip = load_policy(checkpoint(kind), video_frames=wanted, train_vision=True), video(count)
    encoded = encode(policy, turn(clip))
    indices = frame_indices(count, wanted, 1 if kind == "v2-dense" else 2)
    frames, metadata = as_vllm_takes(clip, indices)
    assert [number_of(frame) for frame in frames] == indices
    theirs = vllm_processor(checkpoint(kind))(encoded.text, videos=[(frames, metadata)])
    assert encoded.ids.tolist() == theirs["input_ids"][0]
    ours = encoded.media[0].inputs["pixel_values_videos"]
    torch.testing.assert_close(ours, theirs["pixel_values_flat_video"], atol=1e-5, rtol=0)
    last = re.findall(r"at ([\d.]+) seconds", encoded.media[0].text)[-1]
    assert float(last) == pytest.approx((count - 1) / 30, abs=0.1)


@pytest.mark.vllm
@pytest.mark.parametrize("seconds", [0.05, 1.28, 2, 30, 30.01])
@torch.no_grad()
def test_ids_spectra_and_features_equal_those_of_vllms_own_processor(checkpoint, seconds):
    """The lengths must agree although vLLM pads and masks its clips. It runs transformers' tower."""
    policy = load_policy(checkpoint("omni"), train_audio=True)
    stereo = AudioFile("sound", recording([tone(seconds, pitch, 44100) for pitch in (440, 700)], 44100))
    encoded, samples = encode(policy, turn(stereo)), stereo.samples(16000)
    assert len(samples) == round(16000 * seconds)
    theirs = vllm_processor(checkpoint("omni"))(encoded.text, audios=[samples])
    assert encoded.ids.tolist() == theirs["input_ids"][0]
    spectra, mask = theirs["input_audio_features"], theirs["feature_attention_mask"]
    torch.testing.assert_close(encoded.media[0].inputs["input_features"], spectra[mask], atol=1e-3, rtol=0)
    heard = policy.model.audio_tower(spectra, mask)
    features = policy.model.embed_audio(heard.last_hidden_state)[heard.attention_mask.bool()]
    assert (encoded.media[0].features - features).norm() < 1e-3 * features.norm()


@pytest.mark.vllm
@pytest.mark.parametrize("kind", ["v2-moe", "v2-dense"])
@pytest.mark.parametrize("size", [(64, 64), (300, 200), (90, 400), (150, 150)], ids=str)
def test_v2_images_equal_those_of_vllms_own_processor(checkpoint, kind, size):
    policy, image = load_policy(checkpoint(kind), train_vision=True), picture(size=size)
    encoded = encode(policy, turn(image))
    theirs = vllm_processor(checkpoint(kind))("<image>", images=[image.load()])
    assert policy.family.tokenize(encoded.media[0].text) == theirs["input_ids"][0]
    if kind == "v2-dense":
        torch.testing.assert_close(encoded.media[0].inputs["pixel_values"], theirs["pixel_values_flat"])


@pytest.mark.vllm
def test_an_export_is_served_frames_of_the_size_it_was_trained_on(checkpoint):
    options = {"video_target_num_patches": 64, "video_maintain_aspect_ratio": False}
    policy = load_policy(checkpoint("omni"), processor_kwargs=options)
    shutil.copytree(checkpoint("omni"), "out")
    policy.family.save_processor(Path("out"))
    encoded = encode(policy, turn(video(2)))
    assert int(encoded.is_media.sum()) == 16
    theirs = vllm_processor("out")(encoded.text, videos=[as_vllm_takes(video(2), [0, 1])])
    assert encoded.ids.tolist() == theirs["input_ids"][0]


@torch.no_grad()
def test_smolvlm2_equals_its_own_processor_and_forward_pass(checkpoint):
    """Both must show the model the same frames and timestamps."""
    policy, clip, indices = load_policy(checkpoint("smolvlm2"), video_frames=3), video(300), [0, 150, 299]
    encoded = encode(policy, turn(clip))
    inputs = policy.family.processor(
        text=encoded.text,
        videos=[[as_vllm_takes(clip, indices)[0]]],
        video_metadata=[VideoMetadata(300, fps=30, duration=10, frames_indices=indices)],
        add_special_tokens=False,
        return_tensors="pt",
    )
    assert torch.equal(encoded.ids, inputs["input_ids"][0])
    assert "Frame from 00:09:" in encoded.media[0].text
    hidden = policy.hidden_states(plain_batch([sample(encoded, 1)]).tokens)
    torch.testing.assert_close(policy.head(hidden)[0, len(encoded) - 1], policy.model(**inputs).logits[0, -1])


def test_a_smolvlm2_export_keeps_its_frame_size(checkpoint):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 1}
    family = load_family(checkpoint("smolvlm2"), PolicySettings(processor_kwargs=sizes))
    shutil.copytree(checkpoint("smolvlm2"), "out")
    family.save_processor(Path("out"))
    for each in (family, load_family("out", PolicySettings())):
        media = each.process_video(video(2))
        assert (media.inputs["pixel_values"].shape, media.text.count("<image>")) == ((1, 2, 3, 32, 32), 2)


def test_every_kind_mixes_in_one_row_and_is_encoded_once(checkpoint, monkeypatch):
    """Only the video that asks for it is followed by its sound."""
    policy, calls = load_policy(checkpoint("omni")), Counter()
    for owner, name in ((VideoFile, "frames"), (AudioFile, "samples"), (policy, "run_tower")):
        use = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, use=use: calls.update([name]) or use(*a))
    encoder = Encoder(policy, 2048, 16)
    first, second = encoder.encode(everything()), encoder.encode(everything())
    assert "<video>\nand\n<image>\n<so_embedding>\n<video><so_embedding>\n<image>\nWhich?" in first.text
    assert calls == {"frames": 2, "samples": 2, "run_tower": 6}
    assert first.media == second.media
    assert [re.match(r"Frame|<\w+>", media.text)[0] for media in first.media] == [
        *("Frame", "<img>", "<so_start>", "Frame", "<so_start>", "<img>")
    ]
    assert all(tensor.numel() <= 2 for media in first.media for tensor in media.inputs.values())


def test_images_shrink_to_make_room_for_a_video_which_is_never_cut(checkpoint):
    policy, messages = load_policy(checkpoint("omni")), turn(video(4), picture(size=(192, 192)))
    whole = encode(policy, messages)
    tight = encode(policy, messages, context=len(whole))
    assert tight.media[0].text == whole.media[0].text
    assert len(tight.media[1].features) < len(whole.media[1].features)
    assert encode(policy, messages, context=100) is None


@pytest.mark.parametrize(
    ("setting", "reached"),
    [("train_vision", "video_patch_projection"), ("train_audio", "audio_tower.subsampling.layers.0.weight")],
)
def test_only_the_trained_tower_gets_a_gradient(checkpoint, setting, reached):
    policy, frozen = load_policy(checkpoint("omni"), **{setting: True}), load_policy(checkpoint("omni"))
    logprobs, expected = (each(plain_batch([sample(encode(each, everything()), 4)])) for each in (policy, frozen))
    torch.testing.assert_close(logprobs, expected)
    logprobs.sum().backward()
    towers = {name: gradient for name, gradient in gradients_of(policy.model).items() if "language_model" not in name}
    assert {"audio" in name for name in towers} == {setting == "train_audio"}
    assert all(gradient.isfinite().all() for gradient in towers.values())
    assert next(gradient for name, gradient in towers.items() if reached in name).norm() > 0


@torch.no_grad()
def test_a_causal_mask_of_four_axes_leaves_the_features_in_place(checkpoint):
    policy = load_policy(checkpoint("v2-dense"))
    tokens = plain_batch([sample(encode(policy, turn(picture(), video(2))), 3)]).tokens
    causal = torch.ones(tokens.ids.shape[1], tokens.ids.shape[1], dtype=torch.bool).tril()[None, None]
    seen = []
    policy.decoder.forward = lambda inputs_embeds, **_: (
        seen.append(inputs_embeds) or SimpleNamespace(last_hidden_state=0)
    )
    for mask in (torch.ones_like(tokens.ids), causal):
        policy.hidden_states(tokens, attention_mask=mask)
        assert torch.equal(seen[-1][tokens.is_media], torch.cat([media.features for media in tokens.media]))


@pytest.mark.parametrize("kind", ["v2-moe", "v2-dense"])
def test_a_v2_checkpoint_loads_the_sharded_way_too(checkpoint, kind):
    family = load_family(checkpoint(kind), PolicySettings())
    model = empty_model(family)
    fill_model(model, family, torch.device("cpu"), lambda: None)
    torch.testing.assert_close(model.state_dict(), load_model(family).state_dict(), atol=0, rtol=0)


def test_pruning_is_switched_off_with_one_notice(checkpoint, caplog):
    pruning, plain = load_policy(checkpoint("v2-moe")), load_policy(checkpoint("omni"))
    encode(pruning, turn(picture()))
    assert "pruning" not in caplog.text
    for count in (4, 6):
        ours, expected = (encode(policy, turn(video(count))).media[0].features for policy in (pruning, plain))
        assert torch.equal(ours, expected)
    assert caplog.text.count("video_pruning_rate of 0.7 is switched off") == 1


@pytest.mark.parametrize(
    ("kind", "part", "complaint"),
    [
        ("llama", video, "a video, but .* text-only"),
        ("idefics", video, r"a video \(clip\), which .* cannot be given"),
        ("llava", video, "a video .* cannot be given"),
        ("smolvlm2", sound, "a sound .* cannot be given"),
        ("v2-dense", lambda: video(use_sound=True), r"a sound \(clip\)"),
    ],
)
def test_a_model_refuses_what_it_cannot_take(checkpoint, kind, part, complaint):
    with pytest.raises(OmniError, match=complaint):
        encode(load_policy(checkpoint(kind)), turn(part()))


def test_the_video_placeholder_is_plain_text_where_it_is_typed(checkpoint):
    policy = load_policy(checkpoint("omni"))
    assert len(encode(policy, turn("The <video> tag", picture())).media) == 1
    encoded = encode(policy, turn("The <video> tag", VideoFile("clip", movie(2))))
    assert len(encoded.media) == 1
    assert "The <video> tag" in policy.family.tokenizer.decode(encoded.ids)
