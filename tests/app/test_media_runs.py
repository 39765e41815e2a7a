"""Whole runs on video and sound, and on checkpoints labelled `NemotronH_Nano_VL_V2`."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.datamodules.generated.clips import Beeps
from omni.datamodules.samples import write_samples
from omni.modules import OmniError
from omni.modules.families.nemotron.v2 import OmniV2, TiledV2
from omni.modules.policy.batching import plain_batch
from tests import processes
from tests.app.export.test_export import tensors, train, trained_policy
from tests.helpers import encode, load_policy, question, read_jsonl, sample, write_jsonl

ANYWHERE = "{pattern: 'red|green|blue|yellow|[0-9]', with_thinking: true}"
ANY_ANSWER = ["--data.rewards", f"[{{name: first_match, options: {ANYWHERE}}}]"]


def options(text):
    return [*text.split(" "), "--trainer.default_root_dir", "run"]


def steps():
    return [record for record in read_jsonl("run/metrics.jsonl") if "train/loss" in record]


@pytest.mark.vllm
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_file_that_mixes_every_kind_trains_with_vllm(ranks):
    """Under FSDP2 both towers are trained, and a rank whose batch needs neither must not hang the others."""
    rows = write_samples(Path("samples"), rounds=2)
    text = f"fit --config tiny.yaml --data.train {rows} --data.val_fraction 0 --data.prompts_per_step 5"
    text += " --data.shuffle false --model.rollout.group_size 16 --model.engine vllm --trainer.max_steps 2"
    if ranks == 1:
        assert run([*options(text), *ANY_ANSWER]) == 0
    else:
        text += " --trainer.devices 2 --trainer.strategy fsdp"
        text += " --model.policy.train_vision true --model.policy.train_audio true"
        assert processes.omni("", *options(text), *ANY_ANSWER, ranks=2) == 0
    assert [(record["step"], record["train/dropped_prompts"]) for record in steps()] == [(1, 0), (2, 0)]
    assert all(record["train/grad_norm"] > 0 and record["train/token_mult_prob_error"] < 1.001 for record in steps())


def test_samples_overwrite_nothing():
    Path("mine.txt").touch()
    with pytest.raises(OmniError, match="not empty"):
        write_samples(Path())


@pytest.mark.parametrize("recipe", ["video", "video-long", "audio", pytest.param("video-demo", marks=pytest.mark.slow)])
def test_a_recipe_runs_under_tiny(recipe):
    text = f"fit --config {recipe}.yaml --config tiny.yaml --model.engine torch --trainer.max_steps 2"
    assert run(options(f"{text} --data.prompts_per_step 4 --data.max_val_prompts 2")) == 0
    assert [(record["step"], record["train/dropped_prompts"]) for record in steps()] == [(1, 0), (2, 0)]
    assert max(record["train/grad_norm"] for record in steps()) > 0


@pytest.mark.slow
def test_a_run_on_images_resumes_with_videos():
    """The video embedder is trained, but has had no gradient when the run is saved."""
    name = "policy.model.vision_model.embeddings.video_patch_projection.weight"
    _, images, video, *_ = read_jsonl(write_samples(Path("samples"), rounds=1))
    write_jsonl("samples/rows.jsonl", [row | {"answer": "red"} for row in (images, images, video, video)])
    text = (
        "fit --config tiny.yaml --model.policy.train_vision true --model.engine torch --data.train samples/rows.jsonl"
    )
    text += " --data.shuffle false --data.val_fraction 0 --data.prompts_per_step 2"
    text += " --model.rollout.group_size 32 --checkpoint.keep null"
    moments = []
    for step in (1, 2):
        assert run([*options(f"{text} --trainer.max_steps {step}"), *ANY_ANSWER]) == 0
        saved = torch.load(f"run/checkpoints/step-{step:06d}.ckpt")
        shape = saved["state_dict"][name].shape
        moments += [s["exp_avg"] for s in saved["optimizer_states"][0]["state"].values() if s["exp_avg"].shape == shape]
    assert [bool(moment.any()) for moment in moments] == [False, True]


@pytest.mark.parametrize("shuffled", [False, True], ids=["own sounds", "shuffled sounds"])
@pytest.mark.slow
def test_tiny_omni_learns_from_the_sound(monkeypatch, shuffled):
    if shuffled:
        example, others = Beeps.example, random.Random(0).sample(range(2048), 2048)
        monkeypatch.setattr(
            Beeps, "example", lambda self, row: replace(example(self, row), media=example(self, others[row]).media)
        )
    text = "fit --config tiny.yaml --data.train builtin:beeps --model.engine torch --trainer.max_steps 30"
    text += " --model.rollout.group_size 16 --model.rollout.max_new_tokens 1 --model.rollout.val_temperature 0"
    text += " --model.optimizer.rollouts_per_update null --data.max_val_prompts 100 --trainer.val_check_interval 30"
    assert run(options(f"{text} --trainer.num_sanity_val_steps 0 --seed_everything 3")) == 0
    accuracy = read_jsonl("run/metrics.jsonl")[-1]["val/accuracy"]
    assert accuracy < 0.65 if shuffled else accuracy > 0.9  # chance is 0.5


@pytest.mark.parametrize(
    ("kind", "family"), [("v2-moe", OmniV2), pytest.param("v2-dense", TiledV2, marks=pytest.mark.slow)]
)
def test_a_v2_checkpoint_trains_exports_and_reloads(checkpoint, kind, family):
    train(checkpoint(kind), "--model.engine torch --model.policy.train_vision true")
    assert steps()[0]["train/grad_norm"] > 0
    assert run(["export", "run", "out", "--float32"]) == 0
    assert tensors("out").keys() == tensors(checkpoint(kind)).keys()
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "NemotronH_Nano_VL_V2"
    policies = load_policy("out"), trained_policy(checkpoint(kind), 1), load_policy(checkpoint(kind))
    assert type(policies[0].family) is family
    exported, trained, initial = (policy(plain_batch([sample(encode(policy, question(2)), 8)])) for policy in policies)
    assert torch.equal(exported, trained)
    assert not torch.allclose(exported, initial, atol=0.01)
