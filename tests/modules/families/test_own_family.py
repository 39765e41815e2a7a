"""A family of the user's own, given by its path. The one that trains here is the example of docs/families.md."""

import re
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.datamodules.media.video import VideoFrames
from omni.modules import OmniError, PolicySettings
from omni.modules.families.family import Family
from omni.modules.families.layers import Layers, Recurrent, Router
from omni.modules.families.loading import load_family
from omni.modules.types.prompts import Message
from tests.helpers import ROOT, encode, load_policy, picture, read_jsonl

PAGE = (ROOT / "docs" / "families.md").read_text()


@pytest.fixture(autouse=True)
def _example(_isolated):
    for language, file in (("python", "llava_video.py"), ("yaml", "own.yaml")):
        Path(file).write_text(re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1])


def test_the_example_trains_on_video_and_exports(checkpoint, capsys):
    Path("reward.py").write_text("def even(response, answer):\n    return float(len(response) % 2 == 0)\n")
    options = f"fit --config tiny.yaml --config own.yaml --model.name_or_path {checkpoint('llava')}"
    options += " --data.train builtin:blinks --data.val null --data.val_fraction 0 --data.rewards reward.py:even"
    options += " --data.prompts_per_step 2 --trainer.max_steps 1 --trainer.default_root_dir"
    assert run(f"{options} general --model.policy.family null".split()) == 1
    assert "it has a video" in capsys.readouterr().err

    assert run(f"{options} run".split()) == 0
    metrics = read_jsonl("run/metrics.jsonl")[-1]
    assert metrics["train/grad_norm"] > 0
    assert metrics["train/prompt_sharing_saving"] > 2
    assert metrics["train/token_mult_prob_error"] < 1.0001
    assert run(["export", "run", "out"]) == 0


def test_the_example_shows_the_frames_as_images(checkpoint):
    policy = load_policy(checkpoint("llava"), family="llava_video.py:LlavaWithVideo", video_frames=2)
    clip = VideoFrames("clip", [picture(0), picture(1)])
    as_video = encode(policy, (Message("user", (clip, "Which?")),))
    as_images = encode(policy, (Message("user", ("0.0 s: ", picture(0), "1.0 s: ", picture(1), "Which?")),))
    assert torch.equal(as_video.ids, as_images.ids)
    torch.testing.assert_close(as_video.media[0].features, torch.cat([media.features for media in as_images.media]))


def test_the_page_names_members_that_exist():
    rows = [line for line in PAGE.partition("## What a family can change")[2].splitlines() if line.startswith("|")]
    named = {name.rpartition(".")[2] for row in rows for name in re.findall(r"`([\w.]+)`", row)}
    known = {name for owner in (Family, Layers, Router, Recurrent) for name in dir(owner)}
    assert named - known == {"Family", "Layers", "Router", "Experts", "Recurrent", "branches", "split"}


def test_a_module_path_overrides_what_the_config_would_choose(checkpoint, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    assert (
        type(load_family(checkpoint("llava"), PolicySettings(family="llava_video.LlavaWithVideo"))).__name__
        == "LlavaWithVideo"
    )


def test_the_general_family_still_freezes_the_routers_of_any_moe(checkpoint):
    policy = load_policy(checkpoint("mixtral"), freeze_router=True)
    frozen = {name for name, weight in policy.decoder.named_parameters() if not weight.requires_grad}
    assert frozen == {"layers.0.mlp.gate.weight", "layers.1.mlp.gate.weight"}


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("absent.py:Mine", "cannot import absent.py:Mine .FileNotFoundError"),
        ("broken.py:Mine", "cannot import broken.py:Mine .SyntaxError"),
        ("absent.Mine", "No module named 'absent'.*package.module.Class or file.py:Class"),
        ("", "cannot import"),
        ("llava_video.py:Absent", "names no subclass"),
        ("llava_video.py:Media", "names no subclass"),
        ("json.loads", "names no subclass"),
    ],
)
def test_a_bad_path_is_explained(checkpoint, path, complaint):
    Path("broken.py").write_text("class Mine(")
    with pytest.raises(OmniError, match=f"model.policy.family: .*{complaint}"):
        load_family(checkpoint("llama"), PolicySettings(family=path))
