"""Qwen-Omni's thinker comes out of a checkpoint of the whole model, and goes back into one."""

import json
import logging
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from omni.app.export import command
from omni.modules import LoRASettings, PolicySettings
from omni.modules.families.loading import empty_model, fill_model, load_family, load_model
from omni.modules.methods.export.result import StepWeights, TrainingResult
from omni.modules.methods.export.writing import write_export
from omni.modules.methods.history import History
from omni.modules.policy.policy import Policy
from tests.helpers import load_policy
from tests.modules.methods.export.saving import LORA, assert_same_logprobs, card, fitted
from tests.tiny.qwen_omni import CLASSES, VOICES, build_thinker, own_model, whole_model

each_model = pytest.mark.parametrize("kind", CLASSES)


def changed(path, lora=None, **settings):
    """A policy whose trained weights have moved."""
    policy = load_policy(path, **settings)
    if lora:
        policy.freeze(torch.float32)
        policy.add_adapters(lora)
    for weight in policy.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return policy


def export(policy, adapter=False):
    trained = {name: weight.detach() for name, weight in policy.model.named_parameters() if weight.requires_grad}
    result = TrainingResult(
        family=policy.family,
        source=policy.family.path,
        protected=[],
        weights=[StepWeights(0, list(trained), trained.__getitem__)],
        lora=policy.adapters.settings if policy.adapters else LoRASettings(),
        fingerprint=None,
        history=History(),
        held_out={},
    )
    write_export(result, Path("out"), adapter, float32=True)


def as_the_card_loads():
    (name,) = re.findall(r"model = (\w+)\.from_pretrained", card("out")[1])
    return getattr(transformers, name).from_pretrained("out")


@each_model
def test_the_talker_is_neither_loaded_nor_warned_of(checkpoint, kind, caplog, monkeypatch):
    """Whole or layer by layer, and in float32 even if each part's config names another type."""
    shutil.copytree(checkpoint(kind), "model")
    file = Path("model/config.json")
    fields = json.loads(file.read_text())
    thinker = fields["thinker_config"]
    for section in (fields, thinker, *(thinker[f"{part}_config"] for part in ("text", "vision", "audio"))):
        section["dtype"] = "bfloat16"
    file.write_text(json.dumps(fields))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)

    family = load_family("model", PolicySettings())
    by_layer = empty_model(family)
    fill_model(by_layer, family, torch.device("cpu"), lambda: None)
    at_once = load_model(family)
    assert "talker" not in caplog.text
    expected = own_model(checkpoint(kind))
    for model in (by_layer, at_once):
        assert [name for name, _ in model.named_children()] == ["thinker"]
        torch.testing.assert_close(model.thinker.state_dict(), expected.state_dict(), atol=0, rtol=0)
        torch.testing.assert_close(dict(model.thinker.named_buffers()), dict(expected.named_buffers()))


@each_model
@pytest.mark.parametrize("lora", [None, LORA], ids=["whole weights", "merged adapter"])
def test_the_export_is_the_whole_model(checkpoint, kind, lora):
    policy = changed(checkpoint(kind), lora, train_audio=not lora)
    export(policy)
    model = as_the_card_loads()
    assert type(model).__name__ == f"{CLASSES[kind]}ForConditionalGeneration"
    assert_same_logprobs(model.thinker, policy)
    torch.testing.assert_close(model.thinker.audio_tower.state_dict(), policy.model.thinker.audio_tower.state_dict())

    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (checkpoint(kind), "out"))
    speech = [name for name in before if not name.startswith("thinker.")]
    assert before.keys() == after.keys()
    assert len({name.split(".")[0] for name in speech}) == 2
    assert all(before[name].equal(after[name]) for name in speech)
    assert model.has_talker
    if kind == "qwen2.5-omni":
        assert model.speaker_map.keys() == VOICES.keys()


@pytest.mark.slow
@each_model
@pytest.mark.parametrize("targets", [None, ["o_proj"]], ids=["all", "a name that the talker has too"])
def test_an_adapter_loads_on_the_whole_model(checkpoint, kind, targets):
    policy = changed(checkpoint(kind), LoRASettings(rank=2, alpha=3, targets=targets))
    export(policy, adapter=True)
    with_peft = peft.PeftModel.from_pretrained(whole_model(checkpoint(kind)), "out")
    for model in (with_peft, as_the_card_loads()):
        assert_same_logprobs(model.thinker, policy)
        assert not any("lora" in name for name, _ in model.talker.named_parameters())


@each_model
def test_a_run_starts_from_an_adapter_that_was_trained_on_the_thinker_alone(checkpoint, kind):
    thinker = whole_model(checkpoint(kind)).thinker
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(thinker, config)
    adapted.peft_config["default"].base_model_name_or_path = checkpoint(kind)
    adapted.save_pretrained("adapter")
    policy = load_policy("adapter")
    policy.freeze(torch.float32)
    policy.add_adapters(LoRASettings())
    assert_same_logprobs(adapted, policy)


@each_model
def test_a_thinker_alone_is_exported_as_one_and_has_the_whole_models_names_for_vllm(checkpoint, kind):
    policy = changed(str(build_thinker(CLASSES[kind], Path("thinker"))))
    export(policy)
    assert_same_logprobs(as_the_card_loads(), policy)
    family = load_family(checkpoint(kind), PolicySettings())
    assert policy.engine_shapes() == Policy(family, empty_model(family)).engine_shapes()
    assert all(name.startswith(("thinker.model.", "thinker.lm_head.")) for name in policy.engine_shapes())


def test_a_model_without_a_talker_or_voices_gives_an_export_that_transformers_loads(checkpoint):
    source = whole_model(checkpoint("qwen2.5-omni"))
    source.disable_talker()
    source.config.enable_audio_output = False
    source.save_pretrained("mute")
    transformers.AutoProcessor.from_pretrained(checkpoint("qwen2.5-omni")).save_pretrained("mute")
    policy = changed("mute", processor_kwargs={"max_pixels": 64 * 64})
    export(policy)
    assert_same_logprobs(as_the_card_loads().thinker, policy)
    # Older libraries read the settings for images and for sounds from this one file.
    older = json.loads(Path("out/preprocessor_config.json").read_text())
    assert (older["size"]["longest_edge"], older["feature_size"]) == (64 * 64, 128)


@pytest.mark.slow
@each_model
def test_a_trained_adapter_goes_through_omni_export(checkpoint, kind):
    module = fitted(checkpoint(kind), lora=LORA)
    module.trainer.save_checkpoint("last.ckpt")
    command.export(Path("last.ckpt"), Path("out"), adapter=True)
    assert_same_logprobs(as_the_card_loads().thinker, module.policy)
    command.export(Path("last.ckpt"), Path("merged"))
    assert_same_logprobs(own_model("merged"), module.policy)
    with pytest.raises(AssertionError):
        assert_same_logprobs(own_model(checkpoint(kind)), module.policy)
