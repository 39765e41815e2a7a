"""A model that is fitted more than once: which checkpoint is meant, what its card states, and how it is asked."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import peft
import pytest
import safetensors.torch
import transformers

from omni.app.commands import run
from omni.modules import GRPO, SFT, OmniError, OptimizerSettings, RolloutSettings
from tests.modules.methods.export.saving import FAST, LORA, card, contents, fitted, rows, stock_trainer

FRAMING = {"system_prompt": "Be brief.", "prompt_template": "{question} In digits."}
FRAMED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why? In digits."}]
GREEDY = {"temperature": 0, "max_new_tokens": 8}
NO_VALIDATION = {"val": None, "val_fraction": 0}
VERSION = "lightning_logs/version_1"


@pytest.fixture(scope="module")
def _two_stages(checkpoint, tmp_path_factory):
    """Three supervised steps, then two of GRPO, and then a validation with other data and another reward."""
    folder = tmp_path_factory.mktemp("stages")
    with chdir(folder):
        fitted(checkpoint("llama"), steps=3, lora=LORA, data={"max_val_prompts": 2})
        rollout = {"group_size": 2, "max_new_tokens": 4, "stop": ["END"], "val_temperature": 0.5, "val_top_k": 7}
        optimizer = {"class_path": "torch.optim.SGD"}
        module = GRPO.load_from_checkpoint(
            "lightning_logs/version_0", engine="torch", rollout=rollout, optimizer=optimizer
        )
        others = rows(rewards=[lambda response: 0.75], max_val_prompts=2)
        own = rows(rewards=[lambda response: 0.25], max_val_prompts=2, **FRAMING)
        stock_trainer(2).fit(module, datamodule=own)
        stock_trainer(logger=False).validate(module, datamodule=others, verbose=False)
    return module, folder


@pytest.fixture
def module(_two_stages):
    module, folder = _two_stages
    shutil.copytree(folder / "lightning_logs", "lightning_logs")
    return module


def test_the_card_states_each_stage_and_only_what_training_did(module):
    module.save_pretrained("out", adapter=True)
    header, text = card("out")
    assert header["tags"] == ["omni-grpo", "sft", "grpo", "lora"]
    whole, first, second, results, use = text.split("\n## ")
    assert "supervised fine-tuning, then GRPO" in whole
    assert all(part in first for part in ("supervised", "3, up to step 3", "`optimizer: AdamW`"))
    assert all(part in second for part in ("GRPO", "2, up to step 5", "torch.optim.SGD", "learning_rate: 0.03"))
    assert "**Rewards:** an unnamed Python function\n" in second
    assert "| Before stage 2 | `rows` | 2 | 0.250 |" in results
    assert "| After step 5 | `rows` | 2 | 0.250 |" in results
    assert "system_prompt = 'Be brief.'\nprompt_template = '{question} In digits.'" in use
    assert "temperature = 0.5\ntop_k = 7\nmax_new_tokens = 4\nstop = ['END']" in use
    assert "GenerationConfig" not in use
    untrained = GRPO.load_from_checkpoint(VERSION, rollout={"group_size": 16}, optimizer=OptimizerSettings())
    assert (untrained.rollout_settings.group_size, untrained.rollout_settings.max_new_tokens) == (16, 4)
    untrained.save_pretrained("loaded", adapter=True)
    assert contents("loaded") == contents("out")


def test_a_text_is_framed_as_in_the_latest_fit(module):
    for each in (module, GRPO.load_from_checkpoint(VERSION)):
        text, framed, bare = each.generate(["Why?", FRAMED, [{"role": "user", "content": "Why?"}]], **GREEDY)
        assert text == framed != bare


def test_the_commands_take_a_trainers_folder_or_name_the_remedy(module, capsys):
    assert run(["export", VERSION, "out", "--step", "5", "--adapter"]) == 0
    assert run(["export", VERSION, "other", "--step", "2"]) == 1
    assert "It has: 5." in capsys.readouterr().err
    for place, title in {VERSION: "step=2.ckpt at step 5", f"{VERSION} --step 0": "at step 0", "out": "out"}.items():
        assert run(["chat", *place.split(), "Why?", "--max-new-tokens", "1"]) == 0
        shown = capsys.readouterr().err
        assert all(part in shown for part in (f"{title}, on", "'Be brief.'", "In digits.", "'END'"))
    for place in (VERSION, f"{VERSION}/checkpoints", *Path(VERSION).glob("*/*.ckpt")):
        assert run(["eval", str(place)]) == 1
        assert f"`omni export {place} OUT`" in capsys.readouterr().err


def test_the_later_fit_is_exported_and_another_training_is_not_taken_for_it(checkpoint, capsys, caplog):
    module = fitted(checkpoint("llama"), steps=2, trainer={"logger": False}, data=NO_VALIDATION)
    stock_trainer(1, logger=False).fit(module, datamodule=rows(**NO_VALIDATION))
    os.utime("checkpoints/epoch=0-step=1.ckpt", (0, 0))  # as a copy may leave it
    assert run(["export", "checkpoints", "out"]) == 0
    assert "Wrote step 3 of checkpoints/epoch=0-step=1.ckpt" in capsys.readouterr().err + caplog.text
    fitted(checkpoint("llama"), steps=2, trainer={"logger": False}, data=NO_VALIDATION)
    for flags in ([], ["--step", "2"]):
        assert run(["export", "checkpoints", "other", *flags]) == 1
        assert "checkpoints/epoch=0-step=2-v1.ckpt (step 2), which was written later" in capsys.readouterr().err


def test_weights_that_were_changed_in_an_export_are_set_aside(module):
    module.save_pretrained("out", adapter=True)
    written = contents("out")
    file = Path("out/adapter_model.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    next(iter(tensors.values()))[0, 0] += 1
    changed = safetensors.torch.save(tensors, {"format": "pt"})
    file.write_bytes(changed)
    module.save_pretrained("out", adapter=True)
    assert contents("out") == written | {f"{file.name}.1.kept": changed}


def test_an_export_of_another_base_model_is_replaced_only_if_asked(module):
    module.save_pretrained("out")
    record = json.loads(Path("out/omni_export.json").read_text())
    for same in ({"source": "moved"}, {"base_fingerprint": "trained anew"}):
        Path("out/omni_export.json").write_text(json.dumps(record | same))
        module.save_pretrained("out")
    Path("out/omni_export.json").write_text(json.dumps(record | {"source": "other", "base_fingerprint": "other"}))
    with pytest.raises(OmniError, match=r"was trained from other.*overwrite=True"):
        module.save_pretrained("out")
    module.save_pretrained("out", overwrite=True)


def test_the_cards_code_stops_at_the_end_of_a_turn_where_the_base_model_would_not(checkpoint):
    shutil.copytree(checkpoint("llama"), "base")
    transformers.GenerationConfig(eos_token_id=0).save_pretrained("base")
    module = fitted("base", steps=1, lora=LORA, data=NO_VALIDATION)
    assert module.family.turn_end_id
    module.save_pretrained("THIS_MODEL", adapter=True)
    names = {}
    exec(card("THIS_MODEL")[1].split("```python")[1].split("```")[0], names)
    assert module.family.turn_end_id in names["model"].generation_config.eos_token_id


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda module: module.generate("?", temperature="0.5"), "temperature is '0.5', a str"),
        (lambda module: module.generate("?", top_p=[1]), r"top_p is \[1\]"),
        (lambda _: GRPO("name", rollout={"group_size": 2}), r"rollout=RolloutSettings\(group_size="),
        (lambda _: SFT("name", lora=peft.LoraConfig()), "is a LoraConfig, and must be a LoRASettings"),
        (lambda _: SFT("name", optimizer=RolloutSettings()), "OptimizerSettings"),
        (lambda module: SFT(module, optimizer=FAST), "Give a model's name or folder"),
        (lambda _: GRPO.load_from_checkpoint(VERSION, rollout={"size": 2}), "`rollout` has a wrong key"),
        (lambda _: SFT.load_from_checkpoint(VERSION, rollout={}), "SFT has no argument `rollout`"),
        (lambda _: GRPO.load_from_checkpoint("lightning_logs"), "Name one inside it"),
    ],
)
def test_a_plain_mistake_is_named(module, mistake, message):
    with pytest.raises(OmniError, match=message):
        mistake(module)
