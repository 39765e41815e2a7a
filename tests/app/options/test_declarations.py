"""The options are declared without torch, and agree with the classes that take them."""

import inspect
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import StrategyRegistry

from omni.app.options.flags import make_parser
from omni.app.options.groups.classes import NAMES
from omni.app.options.groups.data import DataOptions
from omni.app.options.groups.model import ModelOptions
from omni.app.options.parser import parse_options
from omni.app.options.strategies import SHARDING_STRATEGIES, as_list
from omni.datamodules import PromptDataModule
from omni.modules import GRPO, OmniError

OWN_DEFAULTS = {
    "devices": 1,
    "precision": "auto",
    "val_check_interval": 10,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": -1,
    "log_every_n_steps": 1,
    "inference_mode": False,
    "use_distributed_sampler": False,
    "enable_model_summary": False,
}


def defaults_of(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def alternatives(hint):
    """The types and the literal values that a type allows, in whatever order and nesting."""
    if get_origin(hint) is Literal:
        return set(get_args(hint))
    if "Union" in str(get_origin(hint)):
        return set().union(*map(alternatives, get_args(hint)))
    if get_origin(hint):
        return {(get_origin(hint), *(frozenset(alternatives(argument)) for argument in get_args(hint)))}
    return {hint}


@pytest.mark.parametrize(("declared", "taker"), [(ModelOptions, GRPO), (DataOptions, PromptDataModule)])
def test_a_group_has_the_arguments_and_defaults_of_its_class(declared, taker):
    def default(field):
        if field.default_factory is not MISSING:
            return field.default_factory()
        return inspect.Parameter.empty if field.default is MISSING else field.default

    assert [(field.name, default(field)) for field in fields(declared)] == list(defaults_of(taker).items())


@pytest.mark.parametrize(
    "wrong", [{"prompts_per_step": 0}, {"val_fraction": 1}, {"max_val_prompts": 0}, {"max_bad_fraction": -1}]
)
def test_the_data_options_refuse_in_the_data_modules_words(wrong):
    with pytest.raises(OmniError) as early:
        DataOptions(**wrong)
    with pytest.raises(OmniError) as late:
        PromptDataModule(**wrong)
    assert str(early.value) == str(late.value)


def test_the_trainers_options_have_the_names_types_and_defaults_of_the_installed_lightning():
    options = make_parser(with_classes=True).options()
    ours = {key.removeprefix("trainer."): action for key, action in options.items() if key.startswith("trainer.")}
    assert {name: action.default for name, action in ours.items()} == defaults_of(Trainer) | OWN_DEFAULTS
    for name, parameter in inspect.signature(Trainer).parameters.items():
        added = {"auto"} if name == "precision" else set()
        assert alternatives(ours[name]._typehint) == alternatives(parameter.annotation) | added, name


def test_the_words_for_strategies_and_accelerators_are_lightnings():
    plain = {name for name in StrategyRegistry if not name.startswith(("fsdp", "deepspeed"))}
    assert set(NAMES["trainer.strategy"]) == {"auto", *plain, *SHARDING_STRATEGIES}
    assert set(NAMES["trainer.accelerator"]) == {"auto", "gpu", *AcceleratorRegistry}
    with pytest.raises(MisconfigurationException, match="can only be") as refusal:
        Trainer(profiler="another", logger=False)
    assert str(list(NAMES["trainer.profiler"])) in str(refusal.value)


def test_the_parser_has_the_same_flags_and_writes_the_same_text_with_and_without_classes():
    # Not the parsers that the tests share, to which parsing has added flags.
    light, whole = (make_parser.__wrapped__("fit", with_classes) for with_classes in (False, True))
    assert list(light._option_string_actions) == list(whole._option_string_actions)
    arguments = "--model.name_or_path m --trainer.strategy ddp --trainer.logger false --trainer.profiler simple"
    assert light.text(light.read(arguments.split())) == whole.text(whole.read(arguments.split()))


@pytest.mark.parametrize(
    "arguments",
    [
        "--trainer.logger CSVLogger --trainer.logger.init_args.save_dir logs",
        "--trainer.logger+=lightning.pytorch.loggers.CSVLogger --trainer.logger.save_dir=logs",
        "--config nested.yaml",
        "--config dotted.yaml",
        "--trainer trainer.yaml",
        "--config including.yaml",
        "--trainer.logger logger",
    ],
)
def test_a_class_is_found_however_it_is_given(arguments):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    files = {
        "nested.yaml": {"trainer": {"logger": [logger]}},
        "dotted.yaml": {"trainer.logger": logger},
        "trainer.yaml": {"logger": logger},
        "including.yaml": {"trainer": "trainer.yaml"},
        "logger": logger,
    }
    for name, content in files.items():
        Path(name).write_text(yaml.safe_dump(content))
    (built,) = as_list(parse_options(["--config", "tiny.yaml", *arguments.split()]).trainer.arguments["logger"])
    assert (type(built), built.save_dir) == (CSVLogger, "logs")


def test_callbacks_add_up_and_their_stored_text_reads_back():
    arguments = "--config tiny.yaml --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor val/reward"
    options = parse_options([*arguments.split(), "--trainer.callbacks+=Timer"])
    Path("stored.yaml").write_text(options.config_text)
    again = parse_options(["--config", "stored.yaml"])
    assert [type(callback) for callback in again.trainer.arguments["callbacks"]] == [EarlyStopping, Timer]
    assert yaml.safe_load(again.config_text) == yaml.safe_load(options.config_text)


def test_a_recipe_may_hold_nothing_of_the_optimizer_but_its_class():
    Path("sgd.yaml").write_text("model: {optimizer: {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}}")
    optimizer = parse_options(["--config", "tiny.yaml", "--config", "sgd.yaml"]).model.optimizer
    assert (optimizer.class_path, optimizer.init_args) == ("torch.optim.SGD", {"momentum": 0.9})
    assert optimizer.learning_rate == 1e-3


def test_showing_completions_reaches_the_display_and_keeps_the_runs_folder():
    plain = parse_options(["--config", "tiny.yaml"])
    showing = parse_options(["--config", "tiny.yaml", "--log.completions", "2"])
    assert showing.folder.path == plain.folder.path
    assert showing.build_trainer().progress_bar_callback.completions == 2
