"""The typed options, and what they build."""

from pathlib import Path

import pytest
import yaml

from omni.app.options.parser import parse_options
from omni.datamodules import RewardSettings
from omni.modules import GRPO, SFT, OmniError


def parse(arguments, command=None, **layers):
    return parse_options(f"--config tiny.yaml {arguments}".split(), command, **layers)


def test_values_arrive_typed_and_settled():
    options = parse(
        "--trainer.devices 2 --trainer.strategy omni.modules.ZeROStrategy --trainer.strategy.stage 2 "
        "--trainer.precision auto"
    )
    trainer = options.trainer
    assert (trainer.devices, trainer.strategy, trainer.precision) == (2, "deepspeed_stage_2", "32-true")
    assert "precision: 32-true" in options.config_text
    assert "precision: auto" in options.job_config_text
    assert type(options.build_module()) is GRPO
    assert not list(Path().iterdir())


def test_a_recipe_for_gpus_is_read_anywhere_and_refused_only_by_its_trainer():
    options = parse_options(["--config", "clevr.yaml"])
    with pytest.raises(OmniError, match="needs 8 GPUs"):
        options.build_trainer()


def test_sft_need_not_pass_the_checks_of_grpo_but_refuses_its_objective():
    without_servers = "--model.rollout.max_age 1"
    with pytest.raises(OmniError, match="max_age"):
        parse(without_servers)
    assert type(parse(f"{without_servers} --method sft").build_module()) is SFT
    with pytest.raises(OmniError, match="no effect with method sft"):
        parse("--method sft --model.loss.clip_low 0.5")


def test_arguments_lie_between_the_base_and_the_overrides():
    base = {"model": {"name_or_path": "base", "lora": {"rank": 1, "alpha": 1}}, "log": {"val_groups": 1}}
    arguments = ["--model.lora.rank", "2", "--model.lora.alpha", "2"]
    options = parse_options(arguments, base=[base], overrides={"model": {"lora": {"alpha": 3}}})
    assert (options.log.val_groups, options.model.lora.rank, options.model.lora.alpha) == (1, 2, 3)
    assert base["model"] == {"name_or_path": "base", "lora": {"rank": 1, "alpha": 1}}


@pytest.mark.parametrize(
    "later", ["--config later.yaml", "--data.rewards format", "--data.rewards=[{name:\tformat}]", "-c=later.yaml"]
)
def test_a_later_reward_inherits_nothing_from_an_earlier_one(later):
    Path("earlier.yaml").write_text("data: {rewards: [{name: first_match, weight: 3, options: {pattern: x}}]}")
    Path("later.yaml").write_text("data: {rewards: [{name: format}]}")
    arguments = ["--config", "tiny.yaml", "--config", "earlier.yaml", *later.split(" ")]
    assert parse_options(arguments).data.rewards == [RewardSettings("format")]


def test_a_data_set_is_stored_as_the_first_release_stored_it_unless_it_has_a_system_prompt():
    train = "{a: {path: a.csv}, b: {path: b.csv, system_prompt: Count.}}"
    stored = yaml.safe_load(parse_options(["--config", "tiny.yaml", "--data.train", train]).config_text)["data"][
        "train"
    ]
    assert ("system_prompt" in stored["a"], stored["b"]["system_prompt"]) == (False, "Count.")
