"""What Qwen-Omni makes of clips and sounds, against transformers' processor and `get_rope_index`."""

import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from omni.datamodules.media.video import VideoFile
from omni.modules import PolicySettings
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.measuring import MeasuringEncoder
from omni.modules.families.qwen.omni.timeline import frames_at_whole_positions
from omni.modules.types.prompts import Message
from tests.conformance import reference
from tests.conformance.reference import TOLERANCE, distance, logprobs
from tests.helpers import encode, load_policy, picture
from tests.recordings import movie, sound, tone
from tests.tiny.qwen_omni import CLASSES, TEMPLATE, own_inputs, own_model

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in transformers' processor

SETTINGS = PolicySettings(video_frames=8, processor_kwargs={"video_processor": {"max_pixels": 96 * 64}})
SIZE = {"shortest_edge": 96 * 64, "longest_edge": 96 * 64}


@pytest.fixture(scope="module", params=CLASSES)
def folder(request, checkpoint):
    return checkpoint(request.param)


@cache
def policy_of(folder):
    return load_policy(folder, video_frames=SETTINGS.video_frames, processor_kwargs=SETTINGS.processor_kwargs)


thinker_of = cache(own_model)


def clip(frames, fps, seconds_of_sound=None, size=(48, 32)):
    track = None if seconds_of_sound is None else tone(seconds_of_sound)
    return VideoFile("clip", movie(frames, fps, size=size, sound=track), use_sound=track is not None)


def turn(*parts):
    return (Message("user", parts),)


def own_positions(folder, inputs):
    mask = inputs.get("feature_attention_mask")
    positions, _ = thinker_of(folder).get_rope_index(
        inputs["input_ids"],
        inputs.get("image_grid_thw"),
        inputs.get("video_grid_thw"),
        inputs["attention_mask"],
        inputs["use_audio_in_video"],
        None if mask is None else mask.sum(-1),
        inputs.get("video_second_per_grid"),
    )
    return positions[:, 0].float()


def assert_as_in_transformers(folder, messages):
    policy = policy_of(folder)
    inputs = own_inputs(folder, messages, SETTINGS, size=SIZE)
    encoded = reference.encoded_like(policy, messages, inputs)
    torch.testing.assert_close(encoded.positions.float(), own_positions(folder, inputs), atol=1e-4, rtol=0)
    expected = reference.own_logprobs(thinker_of(folder), inputs, policy.banned_ids)
    assert distance(logprobs(policy, encoded), expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("frames", "fps", "seconds_of_sound"),
    [(100, 30, None), (100, 30, 3.3), (9, 1, 9), (12, 2, 1.1), (3, 30, 2.5)],
    ids=["silent", "odd rate", "patches further apart than chunks", "sound ends first", "frames end first"],
)
def test_a_clip_has_the_tokens_and_times_of_transformers(folder, frames, fps, seconds_of_sound):
    assert_as_in_transformers(folder, turn("See:", clip(frames, fps, seconds_of_sound), "What?"))


def test_a_clip_with_sound_may_stand_among_images_and_other_sounds(folder):
    assert_as_in_transformers(folder, turn(sound(0.73), picture(), clip(6, 2, 3), sound(1.31, 300), picture(1), "?"))


def test_a_prompt_may_mix_clips_with_and_without_sound(folder):
    """transformers takes one kind or the other, so each of the two turns is compared with its own result."""
    first = turn(clip(6, 2), picture(), "and")
    second = turn(sound(), clip(8, 1, 8), "Which?")
    inputs = [own_inputs(folder, messages, SETTINGS, size=SIZE) for messages in (first, second)]
    ask = len("assistant:")
    earlier = own_positions(folder, inputs[0])[:, :-ask]
    positions = torch.cat([earlier, own_positions(folder, inputs[1]) + earlier[0, -1] + 1], dim=1)
    ids = torch.cat([inputs[0]["input_ids"][:, :-ask], inputs[1]["input_ids"]], dim=1)

    policy = policy_of(folder)
    encoded = reference.encoded_like(policy, first + second, {"input_ids": ids})
    assert encoded.positions.tolist() == positions.tolist()

    both = inputs[0] | inputs[1] | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    both |= {name: torch.cat([one[name] for one in inputs]) for name in ("pixel_values_videos", "video_grid_thw")}
    later = positions[:, -1:] + 1 + torch.arange(len(reference.RESPONSE))
    both["position_ids"] = torch.cat([positions, later], dim=1)[:, None]
    expected = reference.own_logprobs(thinker_of(folder), both, policy.banned_ids)
    assert distance(logprobs(policy, encoded), expected) <= TOLERANCE


def test_the_cache_tells_a_clip_with_its_sound_from_the_same_without(folder):
    data = movie(4, 2, sound=tone(2))
    encoder = Encoder(policy_of(folder), 2048, 16)
    silent, heard = (encoder.encode(turn(VideoFile("clip", data, use_sound=use))) for use in (False, True))
    sound_id = encoder.family.config.audio_token_id
    assert sound_id in heard.ids
    assert sound_id not in silent.ids


def test_omni_check_counts_the_tokens_of_training(folder):
    policy = policy_of(folder)
    messages = turn(clip(6, 2, 3), sound(), picture())
    assert MeasuringEncoder(policy.family, 2048, 16).encode(messages).ids.equal(encode(policy, messages).ids)


def test_a_tool_may_answer_with_a_clip_and_its_sound(folder):
    encoder = Encoder(policy_of(folder), 2048, 16)
    reply = Message("assistant", ("Show me.",))
    result = Message("user", (clip(6, 2, 3), "Here."))
    whole = encoder.encode([*turn("Hello."), reply, result])
    bridge = encoder.bridge(reply, [result], encoder.family.turn_end_id, None, 2048)
    start = len(whole) - len(bridge)
    assert bridge.ids.equal(whole.ids[start:])
    assert (bridge.positions + start).equal(whole.positions[:, start:])


def test_no_sound_is_too_long_or_too_short_to_be_heard(folder):
    """transformers would cut one for Qwen2.5-Omni at the extractor's ten seconds, and give a click no token."""
    policy = policy_of(folder)
    long, click = encode(policy, turn(sound(12), sound(0.001))).media
    assert len(long.features) == 12 * policy.family.config.position_id_per_seconds
    assert len(click.features) == 1
    assert click.features.isfinite().all()


def test_a_sound_is_processed_in_float32_under_autocast(folder):
    policy = load_policy(folder, train_audio=True)
    expected = encode(policy, turn(sound())).media[0].inputs["input_features"]
    with torch.autocast("cpu", torch.bfloat16):
        assert encode(policy, turn(sound())).media[0].inputs["input_features"].equal(expected)


@pytest.mark.parametrize(("total", "fps"), [(1, 30), (2, 30), (5, 4), (64, 240), (300, 29.97), (9000, 25), (7, 0.1)])
def test_frames_lie_at_the_times_that_their_positions_tell(total, fps):
    video = type("Timed", (), {"timing": lambda _: (total, fps)})()
    indices, rate = frames_at_whole_positions(video, 32, 2, 13)
    assert 2 * 13 / rate == pytest.approx(round(2 * 13 / rate))
    assert len(indices) in range(2, 33, 2)
    assert (indices[0], indices[-1]) == (0, total - 1)
    assert all(abs(index - step * fps / rate) < 0.501 for step, index in enumerate(indices) if index < total - 1)


def as_released(folder):
    """A copy with the releases' files: one for all three media, and the template in JSON."""
    copy = Path(shutil.copytree(folder, "released", ignore=shutil.ignore_patterns("processor_config.json", "*.jinja")))
    fields = {"processor_class": type(policy_of(folder).family.processor).__name__}
    fields |= {"image_processor_type": "Qwen2VLImageProcessor", "feature_extractor_type": "WhisperFeatureExtractor"}
    fields |= {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 16, "feature_size": 128, "chunk_length": 300}
    (copy / "preprocessor_config.json").write_text(json.dumps(fields))
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return str(copy)


def test_the_releases_files_give_the_tokens_of_transformers(folder):
    released = as_released(folder)
    messages = turn(picture(), clip(2, 2, 1), sound())
    reference.encoded_like(load_policy(released), messages, own_inputs(released, messages, PolicySettings()))


@pytest.mark.parametrize("limit", [{"max_pixels": 4096}, {"size": {"shortest_edge": 1024, "longest_edge": 4096}}])
def test_the_users_pixel_limit_holds_for_frames(folder, limit):
    """The processor's class has limits of its own for them, which it puts before those of its files."""
    policy = load_policy(as_released(folder), processor_kwargs=limit)
    image, frames = encode(policy, turn(picture(size=(256, 256)), clip(2, 2, size=(256, 256)))).media
    assert len(image.features) == len(frames.features) == 4


def test_a_template_for_texts_alone_gets_each_medium_between_its_own_tokens(folder):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content }}<end>{% endfor %}assistant:"
    given = load_policy(folder, **vars(replace(SETTINGS, chat_template=template)))
    messages = turn(sound(), clip(4, 2, 2), picture(), "Which?")
    assert encode(given, messages).ids.equal(encode(policy_of(folder), messages).ids)


def test_no_token_for_media_is_sampled_and_the_turn_ends_without_a_generation_config(folder):
    policy = policy_of(folder)
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id is None
    assert policy.stop_ids == [256]
    assert policy.banned_ids == list(range(257, 264))


def test_an_export_keeps_the_runs_pixel_limit_for_frames(folder):
    """It is loaded without settings, by `omni eval` and by a run that goes on from it."""
    released = as_released(folder)
    trained = load_policy(released, processor_kwargs={"video_processor": {"max_pixels": 4096}})
    trained.family.save_settings(Path(released))
    messages = turn(clip(2, 2, size=(256, 256)))
    assert len(encode(load_policy(released), messages).media[0].features) == 4
    assert len(encode(load_policy(released, processor_kwargs={"max_pixels": 9216}), messages).media[0].features) == 9


def test_the_older_file_of_an_export_has_the_runs_pixel_limit(folder):
    released = Path(as_released(folder))
    load_policy(str(released), processor_kwargs={"max_pixels": 4096}).family.save_settings(released)
    (released / "processor_config.json").unlink()  # which older libraries do not read
    assert transformers.Qwen2VLImageProcessor.from_pretrained(released).size["longest_edge"] == 4096
