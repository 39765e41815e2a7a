"""Ranks share out the runs of long clips, and get what one process gets."""

import os
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from omni.datamodules import PromptDataModule
from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.reader import MediaReader
from omni.datamodules.media.video import VideoFile
from omni.modules import GRPO, SFT, FSDP2Strategy, PolicySettings, RolloutSettings
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.encoding import sharing
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.prompts import encode_at_home
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.rollout.collector import Collector
from omni.modules.sharding.zero import ZeROStrategy
from omni.modules.types.prompts import Message
from omni.modules.types.rollouts import Step
from tests import processes
from tests.datamodules.samples import serving
from tests.helpers import Recorder, load_policy, picture, prompt, quiet_trainer
from tests.modules.encoding.test_long_clips import damaged_movie, turn
from tests.recordings import movie, video

SMALL = {"video_frames": 16, "processor_kwargs": {"video_target_num_patches": 4}}
RUN = 4  # frames, so that a clip of 16 has four runs


@contextmanager
def counting():
    """Counts the frames that this process decodes, the sounds, and its collectives."""
    counts = Counter()

    def counted(owner, name, amount=lambda *_: 1):
        method = getattr(owner, name)
        return patch.object(owner, name, lambda *given: counts.update({name: amount(*given)}) or method(*given))

    with (
        patch("omni.modules.families.nemotron.video._RUN_FRAMES", RUN),
        counted(VideoFile, "frames", lambda _, indices: len(indices) // RUN * RUN),  # a plan's one frame counts as none
        counted(AudioFile, "samples"),
        counted(Ranks, "gather"),
        counted(Ranks, "exchange"),
    ):
        yield counts


@cache
def policy_of(path, **settings):
    return load_policy(path, **SMALL, feature_cache_mib=0, **settings)


def features_of(encoded):
    return [media.features for media in encoded.media] if encoded is not None and encoded.media else None


def collected(path, ranks, parts, homes, context=4096):
    """Encodes a prompt for each tuple of `parts`, as carried groups are."""
    with counting() as counts, patch("omni.modules.rollout.collector.note_unusable") as noted:
        policy = policy_of(path)
        collector = Collector(Encoder(policy, context, 16), TorchEngine(policy), ranks)
        prompts = [prompt(turn(*each), f"row {number}") for number, each in enumerate(parts)]
        found = collector.encode(Step(None, 0), prompts, [home % ranks.count for home in homes])
    return {"features": list(map(features_of, found)), "unusable": noted.call_args.args[1:3], "counts": dict(counts)}


def downloaded(path, ranks):
    asked, data = [], movie(16)
    with patch.dict(os.environ, no_proxy="127.0.0.1"), serving(lambda to: asked.append(1) or to.reply(data)) as address:
        clip = MediaReader(None, allow_urls=True).open("video", f"{address}/clip.mp4")
        return collected(path, ranks, [(clip,)], [0]) | {"downloads": len(asked)}


def taught(path, ranks):
    """The second clip comes to light only after the first has been encoded, in a tool's result."""
    messages = (*turn(video(16)), Message("assistant", ("More.",)), Message("tool", (video(17),)))
    with counting() as counts:
        encoder = Encoder(policy_of(path, train_vision=True), 4096, 1)
        encode = partial(conversation_samples, encoder)
        ((sample,),) = encode_at_home([prompt(messages)], [0], encode, ranks, encoder.clips)
    return {"features": [features_of(sample.tail)], "counts": dict(counts)}


def fitted(path, folder, ranks, method, strategy):
    """One step on one clip, and a validation on another."""
    rows = [{"question": "Which?", "answer": "1", "video": Path(folder, f"{count}.mp4")} for count in (16, 17)]
    data = PromptDataModule(rows[:1], val=rows[1:], prompts_per_step=1, media_roots=[str(folder)])
    policy = PolicySettings(**SMALL, train_vision=method is SFT)
    options = {"rollout": RolloutSettings(group_size=2, max_new_tokens=2)} if method is GRPO else {}
    module, recorder = method(path, policy=policy, **options), Recorder()
    hardware = {"devices": 2, "strategy": strategy()} if ranks.count > 1 else {}
    with counting() as counts:
        trainer = quiet_trainer(max_steps=1, val_check_interval=1, callbacks=[recorder], **hardware)
        trainer.fit(module, datamodule=data)
    metrics = recorder.metrics[0] | {name: float(value) for name, value in trainer.callback_metrics.items()}
    names = ("train/loss", "train/grad_norm", "val/loss") if method is SFT else ()
    return {
        "features": [features_of(group.encoded) for group in recorder.steps[0].groups],
        "metrics": {name: metrics[name] for name in names},
        "counts": dict(counts),
    }


def run_cases(path, folder, ranks):
    heard = video(16, use_sound=True)
    return {
        "grpo": fitted(path, folder, ranks, GRPO, FSDP2Strategy),  # it also starts the process group
        "sft": fitted(path, folder, ranks, SFT, lambda: ZeROStrategy(3)),
        "one clip": collected(path, ranks, [(heard, picture()), (picture(),)], [1, 0]),
        "same clip": collected(path, ranks, [(video(16),), (picture(), video(16))], [0, 1]),
        "a clip each": collected(path, ranks, [(video(16),), (video(17),)], [0, 1]),
        "damaged": collected(path, ranks, [(VideoFile("clip", damaged_movie(16, 13)),), (picture(),)], [0, 1]),
        "too long": collected(path, ranks, [(video(16),)], [0], context=64),
        "short": collected(path, ranks, [(video(4),), (picture(),)], [0, 1]),
        "download": downloaded(path, ranks),
        "two turns": taught(path, ranks),
    }


def run_rank(path, folder):
    rank = int(os.environ["LOCAL_RANK"])
    torch.save(run_cases(path, folder, Ranks(rank, 2)), folder / f"{rank}.pt")


@pytest.fixture(scope="module")
def cases(checkpoint, tmp_path_factory):
    """By name: what one process found, and what each of two ranks did."""
    folder = tmp_path_factory.mktemp("ranks")
    for count in (16, 17):
        (folder / f"{count}.mp4").write_bytes(movie(count))
    ranks = processes.start(run_rank, checkpoint("omni"), folder, ranks=2)
    try:
        alone = run_cases(checkpoint("omni"), folder, ALONE)
    finally:
        assert processes.finish(ranks) == 0
    found = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    return {name: (alone[name], [each[name] for each in found]) for name in alone}


def count(on_ranks, name):
    return [each["counts"].get(name, 0) for each in on_ranks]


@pytest.mark.slow
def test_two_ranks_get_what_one_process_gets_and_only_the_home_holds_it(cases):
    for name, (alone, on_ranks) in cases.items():
        for expected, *found in zip(alone["features"], *(each["features"] for each in on_ranks), strict=True):
            held = [features for features in found if features is not None]
            torch.testing.assert_close({name: held}, {name: [] if expected is None else [expected]})
        for each in on_ranks:
            assert each.get("unusable") == alone.get("unusable"), name
            assert each.get("metrics", {}) == pytest.approx(alone.get("metrics", {}), rel=1e-4), name
    assert "row 0: cannot read the video clip (it is damaged" in cases["damaged"][0]["unusable"][0][0]
    assert cases["too long"][0]["unusable"] == ([], ["row 0"])


@pytest.mark.slow
def test_each_rank_decodes_its_share_and_nothing_twice(cases):
    assert {name: count(on_ranks, "frames") for name, (_, on_ranks) in cases.items()} == {
        "grpo": [16, 16],
        "sft": [16, 16],
        "one clip": [8, 8],
        "same clip": [8, 8],
        "a clip each": [16, 16],
        "damaged": [12, 8],  # the home meets the fault again, in the other rank's run
        "too long": [0, 0],
        "short": [4, 0],
        "download": [16, 0],
        "two turns": [16, 16],
    }
    assert count(cases["one clip"][1], "samples") == [0, 1]
    assert [each["downloads"] for each in cases["download"][1]] == [1, 0]


@pytest.mark.slow
def test_only_runs_that_must_travel_cost_an_exchange(cases):
    collectives = {name: count(cases[name][1], "gather") + count(cases[name][1], "exchange") for name in cases}
    assert collectives["short"] == collectives["too long"] == collectives["download"] == [1, 1, 0, 0]
    assert collectives["a clip each"] == [2, 2, 0, 0]


@pytest.mark.parametrize(
    ("homes", "ranks", "expected"),
    [([2] * 4, 8, [2, 0, 1, 3]), ([0] * 4 + [1] * 2, 3, [0, 0, 2, 2, 1, 1]), ([0, 0, 1, 1], 2, [0, 0, 1, 1])],
)
def test_a_home_keeps_its_share_and_the_least_busy_ranks_get_the_rest(homes, ranks, expected):
    assert sharing.choose_ranks(homes, ranks) == expected


def test_an_exchange_is_bounded_however_many_clips_and_homes_there_are():
    runs = tuple(range(40))
    common = [sharing.Waiting(home, (sharing.WantedClip("common", 0, runs),)) for home in range(20)]
    own = [sharing.Waiting(0, (sharing.WantedClip(f"own {number}", 0, runs),)) for number in range(3)]
    row = prompt(turn(video(1)))
    jobs = sharing._jobs([(row, each) for each in common + own])
    turns = sharing._turns(jobs, sharing.choose_ranks([job.homes[0] for job in jobs], 64))
    assert sorted(index for turn in turns for index in turn.values()) == list(range((3 + 3) * 40))
    for each in turns:
        parcels = [(rank, home) for rank, index in each.items() for home in jobs[index].homes if home != rank]
        assert all(max(Counter(side).values()) <= 8 for side in zip(*parcels, strict=True))
