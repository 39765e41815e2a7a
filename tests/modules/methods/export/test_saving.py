"""`save_pretrained`, `load_from_checkpoint`, and `omni export` of what a stock Trainer has saved."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from omni.app.commands import run
from omni.modules import (
    GRPO,
    SFT,
    FSDP2Strategy,
    LoRASettings,
    LossSettings,
    OmniError,
    PolicySettings,
    RolloutSettings,
    ShardingSettings,
    ZeROStrategy,
)
from tests import models, processes
from tests.helpers import load_policy
from tests.modules.methods.export.saving import (
    FAST,
    LORA,
    assert_same_logprobs,
    card,
    contents,
    fitted,
    plain_model,
    rows,
    scored,
    stock_trainer,
)


def export(command):
    return run(["export", *command.split()])


@pytest.mark.slow
def test_peft_gives_the_log_probs_of_a_lora_that_grpo_has_trained_under_a_stock_trainer(checkpoint):
    rollout = RolloutSettings(group_size=4, max_new_tokens=4)
    loss = LossSettings(kl_coefficient=0.1)
    module = GRPO(checkpoint("llama"), engine="torch", lora=LORA, rollout=rollout, optimizer=FAST, loss=loss)
    data = rows(rewards=[lambda response, answer: sum(response.encode()) % 5 / 4])
    stock_trainer().fit(module, datamodule=data)
    module.save_pretrained("out", adapter=True)
    assert_same_logprobs(peft.PeftModel.from_pretrained(plain_model(checkpoint("llama")), "out"), module.policy)
    assert (scored(module.policy)[1] - scored(load_policy(checkpoint("llama")))[1]).abs().median() > 0.01
    header, text = card("out")
    assert header["tags"] == ["omni-grpo", "grpo", "lora"]
    assert f"| After step 2 | `rows` | 6 | {module.latest_metrics['val/reward']:.3f} |" in text
    assert "`loss.kl_coefficient: 0.1`" in text
    again = GRPO.load_from_checkpoint(module.trainer.checkpoint_callback.best_model_path)
    assert (again.rollout_settings, again.loss_settings, again.engine_name) == (rollout, loss, "torch")
    assert again.generate("Say 1.", temperature=0) == module.generate("Say 1.", temperature=0)


@pytest.mark.parametrize(
    "kind",
    [
        *("llama", "omni-native", "llava"),
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("qwen2.5-vl", "qwen3-moe")),
    ],
)
def test_an_adapter_loads_in_peft_in_transformers_and_as_a_starting_model(checkpoint, kind):
    lora = LoRASettings(rank=2, alpha=3, dropout=0.1)
    module = fitted(checkpoint(kind), lora=lora, data={"val": None, "val_fraction": 0})
    module.save_pretrained("out", adapter=True)
    adapted = peft.PeftModel.from_pretrained(plain_model(checkpoint(kind), kind), "out")
    auto = peft.AutoPeftModelForCausalLM if adapted.active_peft_config.task_type else peft.AutoPeftModel
    for model in (adapted, auto.from_pretrained("out", dtype=torch.float32), plain_model("out", kind)):
        assert_same_logprobs(model, module.policy)
        assert sum("lora_A" in name for name, _ in model.named_parameters()) == len(module.policy.adapters.layers)
    continued = SFT("out")
    stock_trainer().validate(continued, datamodule=rows(), verbose=False)
    torch.testing.assert_close(scored(continued.policy), scored(module.policy), atol=0, rtol=0)
    with module.policy.adapters.switched_off():
        assert (scored(module.policy)[1] - scored(continued.policy)[1]).abs().median() > 0.01


@pytest.mark.parametrize("lora", [LoRASettings(), LORA], ids=["whole", "lora"])
def test_every_place_of_a_stock_trainer_exports_what_the_module_saves(checkpoint, lora, monkeypatch):
    shutil.copytree(checkpoint("llama"), "base")
    module = fitted("base", lora=lora, trainer={"callbacks": [ModelCheckpoint(every_n_train_steps=1, save_top_k=-1)]})
    module.trainer.save_checkpoint("whole.ckpt")
    module.trainer.save_checkpoint("weights.ckpt", weights_only=True)
    module.save_pretrained("saved/out")
    assert_same_logprobs(plain_model("saved/out"), module.policy)
    expected = contents("saved/out")
    assert export("whole.ckpt exported/out") == 0
    assert contents("exported/out") == expected
    assert torch.load("whole.ckpt", weights_only=True)["model_arguments"]["lora"]["rank"] == lora.rank

    monkeypatch.chdir("saved")  # from which `base` leads nowhere
    version = "../lightning_logs/version_0"
    for number, place in enumerate([version, f"{version}/checkpoints", "../weights.ckpt", f"{version} --step 1"]):
        assert export(f"{place} {number}") == 0
        assert (contents(str(number))["model.safetensors"] == expected["model.safetensors"]) == ("--step" not in place)
    loaded = GRPO.load_from_checkpoint("../weights.ckpt")
    torch.testing.assert_close(scored(loaded.policy), scored(module.policy), atol=0, rtol=0)
    assert loaded.optimizer_settings == FAST
    stock_trainer(1).fit(again := SFT.load_from_checkpoint("../whole.ckpt"), datamodule=rows())
    again.save_pretrained("more")
    assert json.loads(Path("more/omni_export.json").read_text())["steps"] == [3]


def test_a_loaded_module_trains_on_against_its_base_model_and_is_not_saved_on_another(checkpoint):
    shutil.copytree(checkpoint("llama"), "base")
    path = fitted("base", steps=1).trainer.checkpoint_callback.best_model_path
    rollout = RolloutSettings(group_size=2, max_new_tokens=2)
    module = GRPO.load_from_checkpoint(path, engine="torch", rollout=rollout, loss=LossSettings(kl_coefficient=0.1))
    stock_trainer(1).fit(module, datamodule=rows(val=None, val_fraction=0))
    torch.testing.assert_close(scored(module.reference), scored(load_policy("base")), atol=0, rtol=0)
    module.save_pretrained("other")
    shutil.copy("other/model.safetensors", "base")
    with pytest.raises(OmniError, match="does not hold the weights"):
        module.save_pretrained("out")


def test_a_place_without_a_model_is_explained(checkpoint, capsys):
    fitted(checkpoint("llama"), steps=1).trainer.save_checkpoint("a.ckpt")
    foreign = stock_trainer()
    foreign.strategy.connect(LightningModule())
    foreign.save_checkpoint("foreign.ckpt")
    for command, complaint in {
        "lightning_logs out": "such as lightning_logs/version_0",
        "nowhere out": "nowhere does not exist",
        "rows.csv out": "is not a usable checkpoint",
        "foreign.ckpt out": "is not a checkpoint of Omni",
        "a.ckpt out --step 5": "is of step 1, not of 5",
        "lightning_logs/version_0 out --step 5": "It has: 1.",
        "a.ckpt out --adapter": "the run trained whole weights",
    }.items():
        assert export(command) == 1
        assert complaint in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_checkpoint_of_the_first_release_needs_only_its_base_model(checkpoint, capsys):
    module = fitted(checkpoint("llama"), lora=LoRASettings(rank=2, alpha=3, targets=["q_proj", "up_proj"]))
    stored = torch.load(module.trainer.checkpoint_callback.best_model_path)
    later = ("model_arguments", "working_dir", "history", "base_model")
    torch.save({key: value for key, value in stored.items() if key not in later}, "old.ckpt")
    assert export("old.ckpt out") == 1
    assert "Name its base model with --model.name_or_path" in capsys.readouterr().err
    assert export(f"old.ckpt out --adapter --model.name_or_path {checkpoint('llama')}") == 0
    assert_same_logprobs(plain_model("out"), module.policy)
    assert "Nothing was measured" in card("out")[1]
    with pytest.raises(OmniError, match="name_or_path="):
        SFT.load_from_checkpoint("old.ckpt")
    loaded = SFT.load_from_checkpoint("old.ckpt", name_or_path=checkpoint("llama"))
    torch.testing.assert_close(scored(loaded.policy), scored(module.policy), atol=0, rtol=0)


def test_saving_again_replaces_an_export_of_either_kind_and_nothing_else(checkpoint):
    with pytest.raises(OmniError, match=r"Call `trainer\.fit` first"):
        SFT(checkpoint("llama")).save_pretrained("out")
    module = fitted(checkpoint("llama"), lora=LORA)
    module.save_pretrained("whole/out")
    module.save_pretrained("adapter/out", adapter=True)
    Path("out").mkdir()
    for number, kind in enumerate(("whole", "whole", "adapter", "adapter", "whole")):
        changes_kind = number in (2, 4)
        if changes_kind:
            before = contents("out")
            with pytest.raises(OmniError, match=f"and this is an? {kind}.*overwrite=True"):
                module.save_pretrained("out", adapter=kind == "adapter")
            assert contents("out") == before
        module.save_pretrained("out", adapter=kind == "adapter", overwrite=changes_kind)
        assert contents("out") == contents(f"{kind}/out")
    Path("out/config.json").write_text("{}")
    Path("out/README.md").write_text("mine")
    module.save_pretrained("out", adapter=True, overwrite=True)
    assert contents("out").keys() == {*contents("adapter/out"), "config.json.1.kept"}
    assert Path("out/README.md").read_text() == "mine"
    for folder in ("lightning_logs", "rows.csv", checkpoint("llama")):
        with pytest.raises(OmniError, match="is not an earlier export"):
            module.save_pretrained(folder)
    umask = os.umask(0)
    os.umask(umask)
    assert {file.stat().st_mode & 0o777 for file in Path("adapter/out").iterdir()} == {0o666 & ~umask}


def test_small_updates_are_kept_or_remarked_on_before_the_writing(checkpoint, caplog, monkeypatch):
    module = fitted(checkpoint("omni-native"), steps=1)
    module.save_pretrained("kept")
    assert_same_logprobs(transformers.AutoModelForImageTextToText.from_pretrained("kept"), module.policy)
    assert "round small" not in caplog.text

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("omni.modules.methods.export.whole_model.write_safetensors", full_disk)
    with pytest.raises(OmniError, match="Cannot write rounded"):
        module.save_pretrained("rounded", float32=False)
    assert "16-bit weights round small updates away" in caplog.text


def test_the_card_states_what_was_measured_for_these_weights_and_no_path(checkpoint, tmp_path):
    snapshot = shutil.copytree(checkpoint("llama"), tmp_path / "models--some--llama/snapshots/abc")
    (snapshot / "README.md").write_text("the card of the base model")
    losses = {}

    def after_validation(trainer, module):
        losses[trainer.global_step] = module.latest_metrics["val/loss"]

    def after_step(trainer, module, *_):
        module.save_pretrained(f"step-{trainer.global_step}")

    callbacks = [LambdaCallback(on_validation_end=after_validation, on_train_batch_end=after_step)]
    module = fitted(str(snapshot), lora=LORA, trainer={"callbacks": callbacks}, data={"max_val_prompts": 5})
    module.save_pretrained("out", adapter=True)
    header, text = card("out")
    assert (header["base_model"], header["library_name"]) == ("some/llama", "peft")
    assert (
        f"| Before training | `rows` | 5 | {losses[0]:.3f} |\n| After step 2 | `rows` | 5 | {losses[2]:.3f} |" in text
    )
    assert "supervised fine-tuning, on LoRA adapters of rank 2" in text
    assert str(tmp_path.parent) not in text
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/llama", "abc")
    header, text = card("step-1")
    assert header["library_name"] == "transformers"
    assert "Nothing was measured after step 1." in text


def test_an_export_of_either_kind_carries_the_runs_template_and_processor(checkpoint):
    template = "Listen. " + models.template("<image>")
    policy = PolicySettings(chat_template=template, processor_kwargs={"do_image_splitting": False})
    module = fitted(checkpoint("idefics"), steps=1, lora=LORA, policy=policy)
    assert export("lightning_logs/version_0 whole") == 0
    module.save_pretrained("adapter", adapter=True)
    for folder in ("whole", "adapter"):
        for processor in (transformers.AutoProcessor.from_pretrained(folder), SFT(folder).family.processor):
            assert processor.chat_template == template
            assert processor.image_processor.do_image_splitting is False


STRATEGIES = {
    "fsdp": FSDP2Strategy,
    "zero-3": lambda: ZeROStrategy(3),
}


def save_on_every_rank(path, strategy):
    """Whole weights, and then a run that goes on from an adapter."""
    sharding = ShardingSettings(expert_parallel_size=2 if strategy == "fsdp" else 1)
    for name, start in {"whole": path, "adapter": "start"}.items():
        callback = LambdaCallback(
            on_validation_end=lambda _, module, name=name: module.save_pretrained(f"{name}-early", name == "adapter")
        )
        trainer = {"strategy": STRATEGIES[strategy](), "devices": 2, "callbacks": [callback], "default_root_dir": name}
        module = fitted(start, steps=1, trainer=trainer, sharding=sharding)
        module.save_pretrained(f"{name}-late", name == "adapter")
        with pytest.raises(OmniError, match="is not an earlier export"):
            module.save_pretrained("rows.csv")
        torch.save(scored(module.policy), f"{name}-{module.global_rank}.pt")
    with module.policy.adapters.as_at_the_start():
        torch.save(scored(module.policy), f"reference-{module.global_rank}.pt")


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero-3", marks=pytest.mark.slow)])
def test_ranks_save_together(checkpoint, strategy):
    path = checkpoint("omni-native")
    start = fitted(path, steps=1, lora=LORA)
    start.save_pretrained("start", adapter=True)
    assert processes.finish(processes.start(save_on_every_rank, path, strategy, ranks=2)) == 0
    torch.testing.assert_close(torch.load("reference-1.pt"), scored(start.policy), atol=1e-4, rtol=0)
    for name, flag in {"whole": "--float32", "adapter": "--adapter"}.items():
        assert export(f"{name}/lightning_logs/version_0 {name}-exported {flag}") == 0
        files = [next(Path(f"{name}-{how}").glob("*.safetensors")) for how in ("early", "late", "exported")]
        assert len({file.read_bytes() for file in files}) == 1
        loaded = SFT.load_from_checkpoint(next(Path(name).rglob("*.ckpt")), sharding=ShardingSettings())
        torch.testing.assert_close(scored(loaded.policy), torch.load(f"{name}-1.pt"), atol=1e-4, rtol=0)
        assert_same_logprobs(plain_model(f"{name}-late", "omni"), loaded.policy)
    assert not list(Path().rglob("*.shards"))
