"""What a family takes from the folder of an adapter, and what the folder of an export gives back."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig

from omni.modules import SFT, OmniError, PolicySettings
from omni.modules.families.loading import load_family
from tests.modules.families.test_given_template import FOR_TEXTS
from tests.modules.methods.export.saving import (
    FAST,
    LORA,
    assert_same_logprobs,
    card,
    fitted,
    plain_model,
    rows,
    stock_trainer,
)
from tests.modules.methods.export.test_starting_adapter import by_peft, edit, loaded

NO_VALIDATION = {"val": None, "val_fraction": 0}


def test_other_image_settings_get_a_warning_whose_remedy_restores_them(checkpoint, caplog):
    base = checkpoint("qwen2.5-vl")
    by_peft(base, kind="qwen2.5-vl", target_modules=["q_proj"])
    AutoProcessor.from_pretrained(base).save_pretrained("adapter")
    load_family("adapter", PolicySettings())
    assert not caplog.text
    saved = AutoProcessor.from_pretrained(base, min_pixels=1024, max_pixels=1024)
    saved.save_pretrained("adapter")
    load_family("adapter", PolicySettings())
    remedy = json.loads(caplog.messages[0].partition("model.policy.processor_kwargs to ")[2])
    caplog.clear()
    family = load_family("adapter", PolicySettings(processor_kwargs=remedy))
    assert family.processor.image_processor.size == saved.image_processor.size
    load_family("adapter", PolicySettings(processor_kwargs={"size": {"shortest_edge": 1024, "longest_edge": 4096}}))
    assert not caplog.text


def test_the_remedy_for_another_size_of_images_keeps_that_of_video(checkpoint, caplog):
    base = checkpoint("qwen2.5-vl")
    by_peft(base, kind="qwen2.5-vl", target_modules=["q_proj"])
    saved = AutoProcessor.from_pretrained(base)
    saved.image_processor.size.longest_edge = 4096
    saved.save_pretrained("adapter")
    load_family("adapter", PolicySettings())
    remedy = json.loads(caplog.messages[0].partition("model.policy.processor_kwargs to ")[2])
    restored = load_family("adapter", PolicySettings(processor_kwargs=remedy)).processor
    assert restored.image_processor.size == saved.image_processor.size
    assert restored.video_processor.size == saved.video_processor.size != saved.image_processor.size


def test_nemotrons_image_settings_are_compared_too(checkpoint):
    family = load_family(checkpoint("omni-native"), PolicySettings())
    assert family.processor_differences(Path(family.path)) == {}
    Path("preprocessor_config.json").write_text(json.dumps({"max_num_patches": 7}))
    assert family.processor_differences(Path()) == {"max_num_patches": 7}


def test_an_adapters_end_of_sequence_token_ends_responses_in_the_run_and_its_exports(checkpoint, caplog):
    base = shutil.copytree(checkpoint("idefics"), "base")
    by_peft(base, kind="idefics", target_modules=".*text_model.*q_proj")
    AutoTokenizer.from_pretrained(base, eos_token="<end_of_utterance>").save_pretrained("adapter")
    Path("adapter/chat_template.jinja").write_text(FOR_TEXTS)
    module = loaded("adapter")
    family = module.family
    assert family.turns.after_last_reply == "<end_of_utterance>"
    assert family.tokenizer.convert_ids_to_tokens(family.stop_ids) == ["<end>", "<end_of_utterance>"]
    for out, is_adapter in (("whole", False), ("again", True)):
        module.save_pretrained(out, adapter=is_adapter)
        assert GenerationConfig.from_pretrained(out).eos_token_id == family.stop_ids
        assert load_family(out, PolicySettings()).turns == family.turns
    assert "ended responses at `<end_of_utterance>`" in caplog.text
    assert "GenerationConfig.from_pretrained(ADAPTER)" in card("again")[1]

    AutoTokenizer.from_pretrained(base).save_pretrained("adapter")
    Path("adapter/tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "."}}))
    assert load_family("adapter", PolicySettings()).stop_ids == [256]
    assert "give it as model.rollout.stop" in caplog.text


@pytest.mark.parametrize("ending", ["<end>", "<end_of_utterance>"])
def test_an_exported_adapter_says_so_if_its_base_model_would_not_stop(checkpoint, ending):
    policy = PolicySettings(chat_template=FOR_TEXTS.replace("eos_token", repr(ending)))
    loaded(checkpoint("idefics"), policy=policy, lora=LORA).save_pretrained("out", adapter=True)
    assert ("`stop_token_ids` [260]" in card("out")[1]) == (ending != "<end>")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("others", [["q_proj", "down_proj"], []])
def test_pefts_adapter_on_fused_experts_keeps_its_ranks(checkpoint, others):
    base = checkpoint("qwen3-moe")
    model = by_peft(base, kind="qwen3-moe", target_modules=["gate_proj", "up_proj", *others])
    assert json.loads(Path("adapter/adapter_config.json").read_text())["rank_pattern"]
    assert_same_logprobs(model, loaded("adapter").policy)

    fitted("adapter", steps=1, data=NO_VALIDATION).trainer.save_checkpoint("one.ckpt")
    module = SFT("adapter", optimizer=FAST)
    stock_trainer(2).fit(module, datamodule=rows(**NO_VALIDATION), ckpt_path="one.ckpt")
    for name in module.policy.adapters.layers:
        ranks = torch.linalg.matrix_rank(module.policy.adapters.delta(name), rtol=1e-4)
        assert (ranks == (4 if name.endswith("gate_up_proj") else 2)).all(), name
    module.save_pretrained("out", adapter=True)
    assert_same_logprobs(peft.PeftModel.from_pretrained(plain_model(base, "qwen3-moe"), "out"), module.policy)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"target_modules": "all-linear"}, "adapts the routers.*all-linear.*Merge"),
        ({"target_modules": ["gate_proj", "up_proj"], "use_rslora": True}, "rank_pattern.*Merge"),
    ],
)
def test_other_adapters_of_experts_are_refused_with_the_remedy(checkpoint, config, complaint):
    by_peft(checkpoint("qwen3-moe"), kind="qwen3-moe", **config)
    with pytest.raises(OmniError, match=complaint):
        load_family("adapter", PolicySettings())


@pytest.mark.parametrize("start", ["base", "adapter"])
def test_a_relative_model_is_exported_from_another_folder(checkpoint, monkeypatch, start):
    base = Path(shutil.copytree(checkpoint("llama"), "base")).absolute()
    by_peft("base")
    module = fitted(start, steps=1, lora=LORA, data=NO_VALIDATION)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    module.save_pretrained("whole")
    module.save_pretrained("out", adapter=True)
    assert_same_logprobs(plain_model("whole"), module.policy)
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


def test_a_base_model_that_holds_an_adapter_is_explained(checkpoint):
    by_peft(checkpoint("llama"))
    Path("adapter/chat_template.jinja").write_text(FOR_TEXTS)
    shutil.copytree("adapter", "lower")
    edit(base_model_name_or_path="lower")
    with pytest.raises(OmniError, match="lower is a PEFT adapter itself"):
        load_family("adapter", PolicySettings())
    shutil.copytree(checkpoint("llama"), "lower", dirs_exist_ok=True)
    with pytest.raises(OmniError, match=r"lower holds a PEFT adapter beside.*into a folder of their own"):
        load_family("adapter", PolicySettings())
