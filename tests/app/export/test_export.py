"""An export is complete, and is the trained model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from omni.app.commands import run
from omni.modules import build_tiny_omni
from omni.modules.engines.engine import Request
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.policy.batching import plain_batch
from omni.modules.types.samples import Sample
from tests.helpers import ROOT, encode, load_policy, question


def train(source, options="", steps=1):
    options += f" --trainer.max_steps {steps} --data.val_fraction 0 --trainer.default_root_dir run"
    options += " --data.prompts_per_step 2 --model.optimizer.weight_decay 10 --model.optimizer.learning_rate 0.01"
    assert run(["fit", "--config", "tiny.yaml", "--model.name_or_path", str(source), *options.split()]) == 0


def trained_policy(source, step, **settings):
    policy = load_policy(str(source), **settings)
    weights = torch.load(f"run/checkpoints/step-{step:06d}.ckpt")["state_dict"]
    assert not policy.load_state_dict(
        {name.removeprefix("policy."): t for name, t in weights.items()}, False
    ).unexpected_keys
    return policy


def tensors(folder):
    return {
        name: t for file in Path(folder).glob("*.safetensors") for name, t in safetensors.torch.load_file(file).items()
    }


@pytest.fixture
def source_in_shards(tmp_path):
    """The released layout, with a layer's experts spread over several files."""
    folder = build_tiny_omni(tmp_path / "source", label="released")
    stored = tensors(folder)
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(stored)}
    for file in set(files.values()):
        safetensors.torch.save_file({name: stored[name] for name in stored if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


@pytest.mark.parametrize("train_vision", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_export_has_the_sources_layout_and_the_trained_weights(source_in_shards, train_vision):
    train(source_in_shards, f"--model.policy.train_vision {train_vision}")
    assert run(["export", "run", "out"]) == 0
    assert {file.name for file in Path("out").iterdir()} == {
        "omni_export.json",
        "README.md",
        *(f.name for f in source_in_shards.iterdir()),
    }
    before, after = tensors(source_in_shards), tensors("out")
    assert {name: t.dtype for name, t in after.items()} == {name: t.dtype for name, t in before.items()}
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"language_model", *(("vision_model", "mlp1") if train_vision else ())}
    expected = trained_policy(source_in_shards, 1, train_vision=train_vision).bfloat16().float()
    torch.testing.assert_close(load_policy("out").state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "kind", [pytest.param("llama", marks=pytest.mark.slow), "qwen2.5-vl", pytest.param("llava", marks=pytest.mark.slow)]
)
def test_other_families_export(checkpoint, kind):
    Path("rows.csv").write_text("question,answer\na,b\n")
    train(checkpoint(kind), "--data.train rows.csv")
    assert run(["export", "run", "out"]) == 0
    expected = trained_policy(checkpoint(kind), 1).state_dict()
    torch.testing.assert_close(load_policy("out").state_dict(), expected, atol=0, rtol=0)


def test_a_tied_head_that_the_source_stores_twice_stays_tied(checkpoint):
    source = shutil.copytree(checkpoint("llama"), Path("source"))
    stored = tensors(source)
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(stored, source / "model.safetensors", {"format": "pt"})
    Path("rows.csv").write_text("question,answer\na,b\n")
    train(source, "--data.train rows.csv")
    assert run(["export", "run", "out"]) == 0
    exported = tensors("out")
    assert torch.equal(exported["lm_head.weight"], exported["model.embed_tokens.weight"])
    assert not torch.equal(exported["lm_head.weight"], stored["lm_head.weight"])


@pytest.mark.vllm
@pytest.mark.slow
def test_plain_transformers_and_vllm_reproduce_the_trainer(checkpoint, tmp_path):
    omni = build_tiny_omni(tmp_path / "source", layers="M-M*-")
    cases = {
        "idefics": trained_and_exported(checkpoint("idefics"), "idefics", question(1), do_image_splitting=False),
        # vLLM cannot take Omni's pixels in float32, and looks for one field under a name that transformers replaces.
        "omni": trained_and_exported(omni, "omni", question(0))
        | {
            "engine": {
                "hf_overrides": {"vit_hidden_size": 64},
                "limit_mm_per_prompt": {"image": 0, "video": 0, "audio": 0},
            }
        },
    }
    assert_plain_libraries_agree(cases)


def trained_and_exported(source, out, messages, **processor):
    shutil.rmtree("run", ignore_errors=True)
    train(source, f"--model.policy.processor_kwargs {json.dumps(processor, separators=',:')}")
    assert run(["export", "run", out, "--float32"]) == 0
    policy = trained_policy(source, 1, processor_kwargs=processor)
    policy.banned_ids, policy._banned = [], policy._banned[:0]  # a plain server bans nothing
    encoded = encode(policy, messages)
    ((rollout,),) = TorchEngine(policy).generate([Request(encoded, 1, 6)], 0, seed=0)
    case = {"text": encoded.text, "prompt": encoded.ids.tolist(), "ids": rollout.ids.tolist()}
    if encoded.media:
        messages[0].parts[1].load().save(case.setdefault("image", f"{out}.png"))
    return case | {"logprobs": policy(plain_batch([Sample.of_rollout(encoded, rollout)])).tolist()}


def assert_plain_libraries_agree(cases):
    Path("cases.json").write_text(json.dumps(cases))
    subprocess.run([sys.executable, ROOT / "tests/app/export/plain_libraries.py"], check=True, timeout=600)
    for folder, case in cases.items():
        plain = json.loads(Path(f"{folder}.json").read_text())
        assert (plain["prompt"], plain["ids"]) == (case["prompt"], case["ids"])
        assert plain["transformers"] == pytest.approx(case["logprobs"], abs=1e-4)
        assert plain["vllm"] == pytest.approx(case["logprobs"], abs=1e-4)


def test_average_takes_exactly_the_named_steps(checkpoint, capsys):
    train(checkpoint("omni-native"), "--checkpoint.every_n_steps 1 --checkpoint.keep null", steps=3)
    shutil.copy("run/checkpoints/step-000002.ckpt", "run/checkpoints/step-000010.ckpt")
    assert run(["average", "run", "out", "--steps", "1,3", "--float32"]) == 0
    first, third = (trained_policy(checkpoint("omni-native"), step).model.state_dict() for step in (1, 3))
    averaged = transformers.AutoModelForImageTextToText.from_pretrained("out")
    assert averaged.dtype == torch.float32
    expected = {name: ((first[name] + third[name]) / 2).to(first[name].dtype) for name in first}
    torch.testing.assert_close(averaged.state_dict(), expected, atol=0, rtol=0)
    assert json.loads(Path("out/omni_export.json").read_text())["steps"] == [1, 3]
    assert run(["export", "run", "other", "--step", "100"]) == 1
    assert "It has: 1, 2, 3, 10" in capsys.readouterr().err


def test_nothing_is_overwritten_unless_asked_and_then_only_an_export(trained_run):
    shutil.copytree(trained_run, "run")
    assert [run(["export", "run", "out", *flag]) for flag in ([], [], ["--overwrite"])] == [0, 1, 0]
    assert run(["export", "run", "run", "--overwrite"]) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["out", "run"]
    assert Path("run/checkpoints/step-000001.ckpt").exists()
