"""A long clip is encoded one run of frames at a time, with the features of the whole."""

import io
import weakref

import av
import pytest
import torch

from omni.datamodules.media.video import VideoFile, VideoFrames
from omni.modules import OmniError, PolicySettings
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.measuring import MeasuringEncoder
from omni.modules.families.loading import load_family, load_model
from omni.modules.families.nemotron.omni import Omni
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.policy import Policy
from omni.modules.types.prompts import Message
from tests.helpers import assert_same_gradients, encode, gradients_of, load_policy, picture, sample
from tests.recordings import movie, video

SMALL = {"video_frames": 256, "processor_kwargs": {"video_target_num_patches": 4}}
CONTEXT = 1 << 15


def turn(*parts):
    return (Message("user", (*parts, "What happens?")),)


def damaged_movie(count, frame):
    """Every frame is a key frame, and that one cannot be decoded."""
    data = bytearray(movie(count, options={"g": "1"}))
    with av.open(io.BytesIO(data)) as file:
        packet = [packet for packet in file.demux(video=0) if packet.size][frame]
        data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    return bytes(data)


def whole(policy):
    policy.family.frames_per_run = None
    return policy


def tower_calls(policy):
    """A list that gets the number of frames in each call for a video."""
    calls, run_tower = [], policy.run_tower

    def counted(media):
        if media.kind == "video":
            (pixels,) = media.inputs.values()
            calls.append(pixels.shape[-4])
        return run_tower(media)

    policy.run_tower = counted
    return calls


@pytest.mark.parametrize("kind", ["omni", "v2-dense", "smolvlm2"])
def test_runs_give_the_tokens_and_features_of_the_whole_clip(checkpoint, kind):
    """Frames of another shape take the first one's, in every run."""
    frames = VideoFrames("frames", [picture(seed, (30, 90) if seed else (96, 64)) for seed in range(35)])
    policy, messages = load_policy(checkpoint(kind), video_frames=70), turn(video(101), picture(), frames)
    calls = tower_calls(policy)
    found = encode(policy, messages, CONTEXT)
    assert calls == [32, 32, 6, 32, 2 if kind == "omni" else 3]
    expected = encode(whole(policy), messages, CONTEXT)
    assert found.ids.equal(expected.ids)
    for ours, theirs in zip(found.media, expected.media, strict=True):
        assert (ours.text, ours.kind, ours.inputs.keys()) == (theirs.text, theirs.kind, theirs.inputs.keys())
        torch.testing.assert_close(ours.features, theirs.features)


@pytest.mark.parametrize(("patches", "frames"), [(256, 32), (1024, 32), (3000, 10), (40000, 2)])
def test_a_run_of_larger_frames_has_fewer(checkpoint, patches, frames):
    settings = PolicySettings(processor_kwargs={"video_target_num_patches": patches})
    assert load_family(checkpoint("omni"), settings).frames_per_run == frames


@pytest.mark.parametrize("count", [64, 256])
def test_the_pixels_held_and_the_towers_batch_do_not_grow_with_the_clip(checkpoint, count):
    policy = load_policy(checkpoint("omni"), **SMALL)
    calls, process, alive, most = tower_calls(policy), policy.family.process_frames, weakref.WeakSet(), []

    def watched(frames):
        media = process(frames)
        alive.add(media.inputs["pixel_values_videos"])
        most.append(sum(map(len, alive)))
        return media

    policy.family.process_frames = watched
    encoder, messages = Encoder(policy, CONTEXT, 16), turn(video(count))
    assert encoder.encode(messages).media == encoder.encode(messages).media
    assert (max(most), calls) == (32, [32] * (count // 32))


def test_a_prompt_that_is_too_long_costs_one_frame(checkpoint):
    policy, clip, decoded = load_policy(checkpoint("omni"), **SMALL), video(64), []
    calls, frames = tower_calls(policy), clip.frames
    clip.frames = lambda indices: decoded.extend(indices) or frames(indices)
    assert encode(policy, turn(clip), context=512) is None
    assert (decoded, calls) == ([0], [])


def test_a_trained_tower_takes_each_run_under_its_own_checkpoint(checkpoint):
    settings = SMALL | {"train_vision": True, "activation_checkpointing": True}
    policy, plain = load_policy(checkpoint("omni"), **settings), whole(load_policy(checkpoint("omni"), **settings))
    calls = tower_calls(policy)
    for each in (policy, plain):
        each(plain_batch([sample(encode(each, turn(video(36)), CONTEXT), 3)])).sum().backward()
    assert calls == [32, 4, 32, 4, 4, 32]  # encoding, the forward pass, and the backward pass
    assert_same_gradients(gradients_of(policy), gradients_of(plain))


@pytest.mark.parametrize("method", ["process_video", "features"])
def test_a_subclass_with_its_own_way_gets_the_clip_whole(checkpoint, method):
    seen = []
    own = type("Own", (Omni,), {method: lambda *arguments: seen.append(1) or getattr(Omni, method)(*arguments)})
    family = load_family(checkpoint("omni"), PolicySettings(**SMALL))
    family.__class__ = own
    policy = Policy(family, load_model(family))
    calls = tower_calls(policy)
    encode(policy, turn(video(40)), CONTEXT)
    assert (seen, calls) == ([1], [40])


def test_training_and_omni_check_find_a_fault_in_a_late_run(checkpoint):
    policy = load_policy(checkpoint("omni"), **SMALL)
    measuring = MeasuringEncoder(policy.family, CONTEXT, 16)
    assert measuring.encode(turn(video(40))).ids.equal(encode(policy, turn(video(40)), CONTEXT).ids)
    messages, complaints = turn(VideoFile("clip", damaged_movie(40, 37))), set()
    plain = whole(load_policy(checkpoint("omni"), **SMALL))
    for encoder in (measuring, Encoder(policy, CONTEXT, 16), Encoder(plain, CONTEXT, 16)):
        with pytest.raises(OmniError, match="damaged") as raised:
            encoder.encode(messages)
        complaints.add(str(raised.value))
    assert len(complaints) == 1
