"""Reads and checks a command's options, as far as that goes without torch. So a mistake is answered at once."""

import importlib
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml
from jsonargparse import Namespace

from omni.app.options.advice import diagnostics
from omni.app.options.advice.packages import failed_import
from omni.app.options.advice.values import check_name
from omni.app.options.flags import Parser, TrainerCommand, make_parser
from omni.app.options.groups.classes import NAMES, names_a_class
from omni.app.options.groups.model import ModelOptions
from omni.app.options.groups.trainer import REPLACED, TrainerArguments
from omni.app.options.recipes import resolve_recipes, with_found_paths
from omni.app.run import formats
from omni.app.run.records import Record
from omni.datamodules.tables.paths import repair_backslashes
from omni.datamodules.tools.settings import ToolLimits
from omni.modules.errors import OmniError, require
from omni.modules.settings.chat_template import template_text
from omni.modules.settings.rollout import RolloutSettings, filters_to_validation

log = logging.getLogger(__name__)

_LARGEST_SEED = 2**32 - 1


class Reading(NamedTuple):
    """The values that a command's arguments give, and where they came from."""

    config: Namespace
    parser: Parser
    arguments: list[str]  # with the path of each recipe
    recipes: list[Path]


def read_options(
    arguments: Sequence[str], command: TrainerCommand | None, base: Sequence[Record], overrides: Record | None
) -> Reading:
    """Read the arguments over `base` and under `overrides`, into the form in which values are used and stored."""
    arguments, recipes = resolve_recipes(arguments)
    arguments = list(with_found_paths(arguments))
    parser = make_parser(command, _needs_classes(arguments, recipes, [*base, overrides or {}]))
    config = parser.read(arguments, base, overrides)
    _normalize(config)
    _type_environment_options(config, arguments)
    _check(config)
    _check_episode_limits(config, arguments, [*base, overrides or {}])
    if command == "validate":
        _leave_servers_alone(config.model)
        filters_to_validation(config.model.rollout)
    return Reading(config, parser, arguments, recipes)


def check_options(arguments: Sequence[str], command: TrainerCommand | None) -> None:
    """Raise for a mistake in the options, or print them and exit if they ask for that.

    Where that would take Lightning's classes, or use up a pipe, only the keys are checked.
    """
    if _needs_classes(*resolve_recipes(arguments)):
        check_keys(arguments, command)
        return
    config, parser, _, _ = read_options(arguments, command, (), None)
    for option in NAMES:
        check_name(option, config[option])
    ModelOptions(**parser.build(config).model).check(config.method)


def check_keys(arguments: Sequence[str], command: TrainerCommand | None) -> None:
    """Raise for a recipe that cannot be read, and for a key that is no option."""
    arguments, _ = resolve_recipes(arguments)
    diagnostics.check_recipes(arguments)
    diagnostics.check_keys(arguments, make_parser(command).keys())


def _needs_classes(arguments: Sequence[str], recipes: Sequence[Path], layers: Sequence[Record] = ()) -> bool:
    """The parser must also be ready for a class in a pipe, which can be read only once, and in its own variables."""
    if any(name.startswith(("PL_TRAINER", "PL_CONFIG")) for name in os.environ):
        return True
    diagnostics.check_recipes(arguments)
    given = ((entry.key, entry.value) for entry in diagnostics.given_values(arguments, layers))
    return not all(recipe.is_file() for recipe in recipes) or names_a_class(given)


def _normalize(config: Namespace) -> None:
    if fault := formats.CONFIG.fault(config.format_version):
        raise OmniError(f"The configuration {fault}")
    config.format_version = formats.CONFIG.version
    config.model.policy.chat_template = template_text(config.model.policy.chat_template)  # a run keeps the text
    for key in diagnostics.PATH_OPTIONS:
        if isinstance(path := config.get(key), str):
            config[key] = repair_backslashes(path)
    config.data.tools = config.data.tools or None  # one spelling, and so one default folder
    config.data.environment = config.data.environment or None
    if str(config.trainer.devices).isdigit():  # a flag's value arrives as text
        config.trainer.devices = int(config.trainer.devices)


def _type_environment_options(config: Namespace, arguments: Sequence[str]) -> None:
    """The parser leaves the value of `--data.environment.options.KEY` a text, even if it is a number."""
    options = getattr(config.data.environment, "options", None) or {}
    for given in diagnostics.given_values(arguments) if options else ():
        *group, key = given.key
        is_flag = given.dashes is not None and group == ["data", "environment", "options"]
        if is_flag and isinstance(text := options.get(key), str) and not isinstance(given.value, str):
            with suppress(yaml.YAMLError):
                options[key] = given.value if yaml.safe_load(text) == given.value else text


def _check(config: Namespace) -> None:
    seed = config.seed_everything
    require(0 <= seed <= _LARGEST_SEED, f"seed_everything is {seed}; it must lie between 0 and {_LARGEST_SEED}.")
    devices = config.trainer.devices
    require(
        devices != 0 and (not isinstance(devices, str) or re.fullmatch(r"auto|-1|[\d, ]+", devices)),
        f"trainer.devices takes a count above 0, a list of numbers or `auto`, not `{devices}`.",
    )
    require(config.trainer.num_nodes >= 1, "trainer.num_nodes must be at least 1.")
    for key in ("trainer.max_steps", "trainer.max_epochs"):
        require((config[key] or 0) >= -1, f"{key} is {config[key]}; it must be at least 0, or -1 for no limit.")
    for key, replacement in REPLACED.items():
        is_default = config.trainer[key] == getattr(TrainerArguments, key)
        require(is_default, f"trainer.{key} has no effect here. Set {replacement} instead.")
    strategy = config.trainer.strategy
    if isinstance(strategy, str) and strategy.startswith(("deepspeed", "fsdp")):  # Lightning's own sharding ones
        sharding = [name for name in NAMES["trainer.strategy"] if name.startswith(("deepspeed", "fsdp"))]
        require(
            strategy in sharding,
            f"trainer.strategy {strategy} is not supported. Use {', '.join(sharding)}; to offload, use fsdp with "
            "model.sharding.cpu_offload.",
        )
    for option in NAMES:
        _check_package(option, config[option])
    if checkpoint := config.get("ckpt_path"):
        require(Path(checkpoint).exists(), f"--ckpt_path {checkpoint} does not exist.")


def _check_episode_limits(config: Namespace, arguments: Sequence[str], layers: Sequence[Record]) -> None:
    """Refuse limits on episodes where nothing speaks of tools. Whoever switches a recipe's tools off may keep them."""
    defaults = {f"data.tool_limits.{key}": value for key, value in vars(ToolLimits()).items()}
    defaults["model.rollout.max_turns"] = RolloutSettings.max_turns
    changed = [key for key, default in defaults.items() if config[key] != default]
    if not changed or config.method != "grpo" or config.data.tools or config.data.environment:
        return
    entries = [config.data.train, config.data.val]
    datasets = [entry for each in entries if isinstance(each, dict) for entry in each.values()]
    is_used = any(getattr(entry, key, None) for entry in datasets for key in ("tools", "environment"))
    keys = (given.key for given in diagnostics.given_values(arguments, layers))
    require(
        is_used or any(key[:1] == ("data",) and {"tools", "environment"} & set(key) for key in keys),
        f"{changed[0]} has no effect, since without tools every rollout is one turn. Set data.tools or "
        "data.environment, or remove it.",
    )


def _check_package(option: str, value: object) -> None:
    """Where a word will do too, the parser takes a class that it cannot import for a word."""
    if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)+", value):
        try:
            importlib.import_module(value.rpartition(".")[0])
        except ImportError as error:
            raise failed_import(option, error) from error


def _leave_servers_alone(model: Namespace) -> None:
    """Keep a validation from sending its weights to servers that a run may still be using."""
    if model.engine == "server":
        log.info("Generating with model.engine auto, since a run may be using the servers.")
        model.engine = "auto"
    model.rollout.max_age = 0
    model.server.in_flight_updates = False
