"""Qwen-VL's video, beyond the conformance test: against transformers' processor and forward pass."""

import json
import logging
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from omni.datamodules.media.views import VideoStretch
from omni.modules import OmniError, PolicySettings
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.families.loading import load_family
from omni.modules.types.prompts import Message
from tests.conformance import reference
from tests.conformance.reference import CLEARLY, TOLERANCE, distance, logprobs
from tests.helpers import disagreement, encode, load_policy, picture
from tests.recordings import video
from tests.templates import template_text
from tests.tiny import qwen_vl

TIMED = ["qwen2.5-vl", "qwen3-vl"]  # by positions, and by time stamps
RELEASED = template_text("qwen3-vl").replace("<|im_end|>", "<end>")
FOR_TEXTS = "{% for m in messages %}{{ m.content + '<end>' }}{% endfor %}"


def turn(*parts):
    return (Message("user", (*parts, "Which?")),)


@pytest.fixture(scope="module")
def policy_of(checkpoint):
    return cache(lambda kind: load_policy(checkpoint(kind), video_frames=6))


@pytest.mark.parametrize("kind", ["qwen2-vl", *TIMED])
def test_images_and_clips_of_any_length_mix_in_one_prompt(checkpoint, policy_of, kind):
    """The clips have one frame, an odd number, and more than are taken. Their rates differ."""
    policy = policy_of(kind)
    clips = [video(1), video(5, fps=3, size=(36, 64)), video(40, fps=10)]
    messages = turn(clips[0], picture(), clips[1], clips[2], "and", picture(1, (64, 128)))
    inputs = qwen_vl.own_inputs(checkpoint(kind), messages, policy.settings)
    assert inputs["video_grid_thw"][:, 0].tolist() == [1, 2, 3]
    expected = reference.own_logprobs(reference.own_model(kind, checkpoint(kind)), inputs, policy.banned_ids)
    assert distance(logprobs(policy, reference.encoded_like(policy, messages, inputs)), expected) <= TOLERANCE
    swapped = turn(clips[0], picture(), clips[2], clips[1], "and", picture(1, (64, 128)))
    assert distance(logprobs(policy, encode(policy, swapped)), expected) > CLEARLY


def test_positions_count_the_seconds_between_the_frames_that_were_taken(policy_of):
    """Six frames of twelve seconds are three patches, four seconds apart. A second has 25 positions."""
    policy = policy_of("qwen2.5-vl")
    whole = video(120, fps=10)
    for clip, times in [(whole, [0, 100, 200]), (VideoStretch(whole, range(30, 90)), [0, 50, 100])]:
        encoded = encode(policy, turn(clip))
        found = encoded.positions[0, encoded.is_media].unique()
        assert (found - found[0]).tolist() == times


def test_a_stretch_has_the_time_stamps_of_its_whole_video(policy_of):
    """Its frames come at 3.0, 3.2, ... 4.0 seconds, and a stamp is the mean of two."""
    text = policy_of("qwen3-vl").family.process_video(VideoStretch(video(60, fps=10), range(30, 41))).text
    assert [piece.partition("<")[2] for piece in text.replace("<|", "").split(" seconds>")[:-1]] == [
        "3.1",
        "3.5",
        "3.9",
    ]


def test_a_response_goes_on_from_the_last_token_although_time_has_run_further(checkpoint, caplog):
    policy = load_policy(checkpoint("qwen2.5-vl"))
    with caplog.at_level(logging.WARNING):
        encode(policy, turn(picture(), video(2)))
        assert not caplog.text
        encoded, _ = (encode(policy, turn(video(8, fps=1))) for _ in range(2))
    assert caplog.text.count("A plain vLLM server places that text later") == 1
    assert encoded.positions.max() > encoded.next_position == encoded.positions[0, -1] + 1
    assert disagreement(policy, TorchEngine(policy), encoded).max() < 1e-4


@pytest.mark.parametrize("template", [RELEASED, FOR_TEXTS], ids=["released", "for texts"])
def test_a_given_template_marks_videos_as_the_model_does(checkpoint, template):
    policy = load_policy(checkpoint("qwen3-vl"), chat_template=template)
    encoded = encode(policy, turn(video(2), picture()))
    assert "<|vision_start|><|video_pad|><|vision_end|><|vision_start|><|image_pad|><|vision_end|>" in encoded.text
    assert [media.kind for media in encoded.media] == ["video", "image"]


@pytest.mark.parametrize("kind", TIMED)
def test_settings_for_video_alone_reach_the_run_and_its_export(checkpoint, kind):
    def tokens(family):
        media = (family.process_image(picture(size=(128, 128)).load(), None), family.process_video(clip))
        return [item.text.count("_pad|>") for item in media]

    clip = video(2, size=(128, 64))
    plain = load_family(checkpoint(kind), PolicySettings())
    options = {"video_processor": {"max_pixels": 2 * 32 * 32}}
    family = load_family(checkpoint(kind), PolicySettings(processor_kwargs=options))
    assert tokens(family)[0] == tokens(plain)[0]
    assert tokens(family)[1] < tokens(plain)[1]

    folder = Path(shutil.copytree(checkpoint(kind), "out"))
    family.save_settings(folder)
    assert tokens(load_family(str(folder), PolicySettings())) == tokens(family)
    size = {"shortest_edge": 32 * 32, "longest_edge": 2 * 32 * 32}
    assert dict(transformers.AutoProcessor.from_pretrained(folder).video_processor.size) == size
    assert json.loads((folder / "video_preprocessor_config.json").read_text())["size"] == size
    assert plain.processor_differences(folder) == {"video_processor": {"size": size}}
    assert family.processor_differences(folder) == {}


@pytest.mark.parametrize(("kind", "limits_frames"), [("qwen2.5-vl", True), ("qwen3-vl", False)])
@pytest.mark.parametrize("options", [{"max_pixels": 4096}, {"size": {"longest_edge": 4096}}], ids=["pixels", "size"])
def test_a_limit_on_pixels_wins_over_that_of_the_released_files(checkpoint, kind, limits_frames, options):
    """Qwen3-VL's limit for video is on all frames together, so that `max_pixels` is not for it."""
    folder = Path(shutil.copytree(checkpoint(kind), "released"))
    fields = json.loads((folder / "processor_config.json").read_text())
    fields["image_processor"] |= {"min_pixels": 1024, "max_pixels": 1 << 20}
    (folder / "processor_config.json").write_text(json.dumps(fields))
    family = load_family(str(folder), PolicySettings(processor_kwargs=options))
    image = picture(size=(256, 256)).load()
    assert family.process_image(image, None).text == "<|image_pad|>" * 4
    family.save_settings(folder)
    exported = transformers.AutoProcessor.from_pretrained(folder)
    assert exported.image_processor(image)["image_grid_thw"].tolist() == [[1, 4, 4]]
    assert (exported.video_processor.size["longest_edge"] == 4096) == (limits_frames or "size" in options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 2}, "set model.policy.video_frames"),
        ({"video_processor": {"num_frames": 8}}, "set model.policy.video_frames"),
        ({"video_processor": {"max_pixel": 8}}, "max_pixel is no setting"),
        ({"video_processor": {"size": 8}}, "whole numbers of pixels"),
        ({"video_processor": {"max_pixels": "many"}}, "whole numbers of pixels"),
        ({"max_pixels": 0}, "whole numbers of pixels"),
        ({"min_pixels": 1 << 20}, "Raise max_pixels"),
        ({"video_processor": 8}, "must map names to values"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(checkpoint, options, message):
    with pytest.raises(OmniError, match=message):
        load_family(checkpoint("qwen3-vl"), PolicySettings(processor_kwargs=options))


def test_a_trained_tower_gets_gradients_from_a_video(checkpoint):
    policy = load_policy(checkpoint("qwen3-vl"), train_vision=True, activation_checkpointing=True)
    encoded = encode(policy, turn(video(4)))
    with torch.enable_grad():
        logprobs.__wrapped__(policy, encoded).sum().backward()
    assert all(weight.grad.any() for weight in policy.model.model.visual.parameters())
