"""A tiny checkpoint with the traits of the published Omni: loaded, prompted, graded, trained and exported."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from omni.app.commands import run
from omni.modules import OmniError, PolicySettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.families.loading import empty_model, fill_model, load_family, load_model
from omni.modules.families.transformers_compat import checkpoint_tensors
from omni.modules.policy.policy import Policy
from omni.modules.rollout.collector import Collector, Sampling
from omni.modules.types.prompts import Message
from omni.modules.types.rollouts import Group, Rollout, Step
from tests.helpers import encode, load_policy, picture, prompt, question, read_jsonl
from tests.published_omni import STOP_IDS
from tests.recordings import video

LABELLED = "<image 1><image> <image 2><image>\n"


def family_of(folder):
    return load_family(str(folder), PolicySettings())


def user_text(family, *parts):
    return family.render([Message("user", parts)]).split("user\n")[1].split("<|im_end|>")[0]


def by_layer(family):
    model = empty_model(family)
    Policy(family, model)
    fill_model(model, family, torch.device("cpu"), lambda: None)
    return model


@pytest.mark.parametrize("load", [load_model, by_layer])
def test_it_loads_exactly_and_without_a_report(checkpoint, load, caplog, monkeypatch):
    folder = checkpoint("omni-published")
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    family = family_of(folder)
    model = load(family)
    assert "MISSING" not in caplog.text
    assert "UNEXPECTED" not in caplog.text
    stored = safetensors.torch.load_file(f"{folder}/model.safetensors")
    loaded = checkpoint_tensors(model, model.state_dict())
    assert all(torch.equal(loaded[name].float(), stored[name].float()) for name in stored.keys() & loaded.keys())
    assert all("featurizer" in name or "input_conditioner" in name for name in stored.keys() - loaded.keys())
    made_up = {name: loaded[name] for name in loaded.keys() - stored.keys()}
    assert made_up
    for name, tensor in made_up.items():
        assert tensor.tolist() == ([0, 1] if name.endswith("summary_idxs") else [1] * len(tensor)), name
    assert Policy(family, model).stop_ids == STOP_IDS


def test_opening_images_get_the_prompt_that_a_server_builds_from_parts(checkpoint):
    family = family_of(checkpoint("omni-published"))
    for count in (1, 2, 3):
        parts = [*[{"type": "image"}] * count, {"type": "text", "text": "Which?"}]
        served = family.apply_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        assert family.render([Message("user", (*map(picture, range(count)), "Which?"))]) == served
    assert user_text(family, picture(0), "\n", picture(1), "\nWhich?") == f"{LABELLED}Which?"
    assert user_text(family, picture(0), picture(1), video(2), "Which?") == f"{LABELLED}<video>\nWhich?"


def test_labelled_images_are_encoded_in_their_order(checkpoint):
    policy = load_policy(checkpoint("omni-published"))
    images = [picture(0), picture(1, (128, 64))]
    encoded = encode(policy, [Message("user", (*images, "Which?"))])
    first, second = (encode(policy, [Message("user", (image,))]).media[0] for image in images)
    assert f"<image 1>{first.text} <image 2>{second.text}\nWhich?" in policy.family.tokenizer.decode(encoded.ids)
    assert torch.equal(encoded.media[1].features, second.features)


def test_images_between_texts_stay_there_without_labels(checkpoint):
    family = family_of(checkpoint("omni-published"))
    assert user_text(family, picture(0), picture(1), "or", picture(2)) == "<image>\n<image>\nor\n<image>"
    assert user_text(family, "Compare", picture(0), picture(1)) == "Compare\n<image>\n<image>"


@pytest.mark.parametrize("content", [None, "{{ m.content }}", "{{ '' + m.content }}"])
def test_a_template_without_labels_gives_a_line_for_each_image(checkpoint, content):
    """The builtin one, and two that take only strings: one would print a list, and one fails on it."""
    family = family_of(checkpoint("omni"))
    if content:
        family.tokenizer.chat_template = "{% for m in messages %}user\n" + content + "<|im_end|>{% endfor %}"
    assert user_text(family, picture(0), picture(1), "Which?") == "<image>\n<image>\nWhich?"


@pytest.mark.parametrize("kind", ["omni-published", "omni-special-tags"])
def test_graders_see_the_reasoning_tags_and_no_other_special_token(checkpoint, kind):
    policy = load_policy(checkpoint(kind))
    family = policy.family
    assert family.tokenizer.added_tokens_decoder[13].special == (kind == "omni-special-tags")
    family.check_reasoning_tags()
    ids = torch.tensor(family.tokenize("<s>Hm<|im_start|>.</think><SPECIAL_3></img>1<|im_end|>"))
    engine = TorchEngine(policy)
    engine.generate = lambda *_: [[Rollout(ids, ids * 0.0, False)]]
    collector = Collector(Encoder(policy, 512, 16), engine, Ranks())
    step = Step(None, 1)
    groups = [Group(prompt(question()), encode(policy, question()), ())]
    collector.collect(step, collector.submit_groups(step, groups, [0], Sampling(1, 1.0, 16), seed=0, version=0))
    assert step.groups[0].rollouts[0].text == "<think>Hm.</think>1"


def fit(source, more=""):
    options = "--trainer.max_steps 2 --data.prompts_per_step 4 --data.val_fraction 0 --trainer.default_root_dir run"
    return run(f"fit --config tiny.yaml --model.name_or_path {source} {options} {more}".split())


def test_a_tag_that_decoding_loses_stops_the_run_before_its_first_step(checkpoint, capsys):
    settings = shutil.copytree(checkpoint("omni-published"), Path("source")) / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"pad_token": "</think>"}))
    with pytest.raises(OmniError, match="turns </think> into ''"):
        family_of("source").check_reasoning_tags()
    assert fit("source") == 1
    assert "turns </think> into ''" in capsys.readouterr().err


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_it_trains_and_exports(checkpoint, engine):
    source = Path(checkpoint("omni-published"))
    small = "--model.vllm.engine_kwargs.kv_cache_memory_bytes 67108864 --model.vllm.engine_kwargs.max_num_seqs 32"
    assert fit(source, f"--model.engine {engine} {small} --model.optimizer.learning_rate 0.01") == 0
    steps = [record for record in read_jsonl("run/metrics.jsonl") if "train/loss" in record]
    assert len(steps) == 2
    assert all(step["train/grad_norm"] > 0 and step["train/token_mult_prob_error"] < 1.001 for step in steps)

    assert run(["export", "run", "out"]) == 0
    before, after = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (source, Path("out")))
    assert {name: t.dtype for name, t in after.items()} == {name: t.dtype for name, t in before.items()}
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"language_model"}
    for name in ("config.json", "generation_config.json", "chat_template.jinja"):
        assert Path("out", name).read_text() == (source / name).read_text()
    trained = torch.load("run/checkpoints/step-000002.ckpt")["state_dict"]
    exported = load_policy("out").state_dict()
    assert all(torch.equal(exported[name.removeprefix("policy.")], t.bfloat16().float()) for name, t in trained.items())
