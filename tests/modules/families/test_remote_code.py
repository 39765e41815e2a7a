"""A model that brings its own code, as that of helpsteer3.yaml and tulu3.yaml does."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from omni.app.commands import run
from tests import models, processes
from tests.helpers import ROOT, load_policy, read_jsonl

FIT = "fit --config tiny.yaml --method sft --data.train rows.csv --trainer.max_steps 2 --model.name_or_path"
TRUST = "--model.policy.trust_remote_code true --model.policy.activation_checkpointing true"


@pytest.fixture
def source(tmp_path):
    folder, words = tmp_path / "source", models.tokenizer()
    words.save_pretrained(folder)
    shutil.copy(ROOT / "tests/modules/families/remote_model.py", folder / "old.py")
    config = {"model_type": "old", "vocab_size": len(words), "hidden_size": 8, "tie_word_embeddings": False}
    config["auto_map"] = {"AutoConfig": "old.OldConfig", "AutoModelForCausalLM": "old.OldForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"lm_head.weight": (len(words), 8), "model.embed_tokens.weight": (len(words), 8)}
    for layer in ("model.layers.0.up_proj", "model.layers.1.up_proj"):
        shapes |= {f"{layer}.weight": (8, 8), f"{layer}.bias": (8,)}
    torch.manual_seed(0)
    safetensors.torch.save_file(
        {name: torch.randn(shape) for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    Path("rows.csv").write_text("question,answer\na,b\nc,d\n")
    return folder


def test_old_code_gets_its_weights_and_its_computed_buffers(source):
    model = load_policy(str(source), trust_remote_code=True).model
    torch.testing.assert_close(dict(model.state_dict()), safetensors.torch.load_file(source / "model.safetensors"))
    assert model.model.layers[1].frequencies.tolist() == pytest.approx([1 / n for n in range(1, 9)])


def test_it_trains_alike_whole_and_sharded_and_exports(source):
    assert run(f"{FIT} {source} {TRUST} --trainer.default_root_dir one".split()) == 0
    sharded = "--trainer.devices 2 --trainer.strategy fsdp --trainer.default_root_dir two"
    assert processes.omni(f"{FIT} {source} {TRUST} {sharded}", ranks=2) == 0
    one, two = ([record["train/loss"] for record in read_jsonl(f"{name}/metrics.jsonl")] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-5) and one[1] < one[0]
    assert run(["export", "two", "out"]) == 0
    assert Path("out/old.py").exists()


def test_it_runs_only_if_trusted_and_a_broken_import_is_explained(source, capsys):
    assert run(f"{FIT} {source}".split()) == 1
    assert "trust_remote_code" in capsys.readouterr().err
    (source / "old.py").write_text("from transformers import SomethingRemoved")
    assert run(f"{FIT} {source} {TRUST}".split()) == 1
    assert "SomethingRemoved" in capsys.readouterr().err
