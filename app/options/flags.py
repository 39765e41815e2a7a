"""Which flags there are, and how recipes and flags are read into one tree of values. jsonargparse does it.

Nothing here imports torch or Lightning, unless a value names one of Lightning's classes.
"""

from argparse import SUPPRESS
from collections.abc import Sequence
from copy import deepcopy
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NoReturn

import jsonargparse
import yaml
from jsonargparse import ArgumentParser, Namespace

from omni.app.options.advice import diagnostics
from omni.app.options.advice.packages import failed_import
from omni.app.options.advice.values import explain
from omni.app.options.groups.classes import trainer_arguments
from omni.app.options.groups.data import DataOptions
from omni.app.options.groups.model import ModelOptions
from omni.app.options.hardware import Hardware
from omni.app.options.lists import replacing_lists
from omni.app.run import formats
from omni.app.run.acceptance import Threshold
from omni.app.run.logs.settings import LogSettings
from omni.app.run.records import Record
from omni.app.run.saving.settings import CheckpointSettings
from omni.modules.errors import OmniError, first_line

TrainerCommand = Literal["fit", "validate"]

_LATER_DATASET_KEYS = ("system_prompt", "tools", "environment")


class Parser(ArgumentParser):
    """The parser of jsonargparse, with errors of a few lines."""

    def options(self) -> dict[str, Any]:
        """By its key, the action of each option that takes a typed value. The others print help, or load a file."""
        typed = (action for action in self._actions if hasattr(action, "_typehint"))
        return {action.dest: action for action in typed if action.default != SUPPRESS}

    def keys(self) -> list[str]:
        """All that may follow two dashes: the options, their groups, and such as `config`."""
        flags = (flag for flag in self._option_string_actions if flag.startswith("--") and not flag.endswith(".help"))
        return list(dict.fromkeys(flag[2:].rstrip("+").partition(":")[0] for flag in flags))

    def read(self, arguments: Sequence[str], base: Sequence[Record] = (), overrides: Record | None = None) -> Namespace:
        """Parse the arguments over `base` and under `overrides`, and explain a mistyped key or a faulty recipe."""
        diagnostics.check_recipes(arguments)
        last = ["--config", yaml.safe_dump(overrides)] if overrides else []  # so that `--print_config` shows them
        try:
            below = None
            for layer in base:
                below = self.parse_object(deepcopy(layer), below)
            config = self.parse_args([*replacing_lists(arguments), *last], below)
        except OmniError as error:
            diagnostics.check_keys(arguments, self.keys(), base)
            raise explain(str(error), {key: action._typehint for key, action in self.options().items()}) from error
        except UnicodeDecodeError as error:  # the parser opens files in the locale's encoding
            raise OmniError(f"The locale cannot read a recipe ({error.encoding}). Set PYTHONUTF8=1.") from error
        if any(str(config.get(key)).startswith("{") for key in ("data.train", "data.val")):
            diagnostics.check_keys(arguments, self.keys())  # a flag's mapping that cannot be read passes as a path
        return config

    def build(self, config: Namespace) -> Namespace:
        """Make the objects that a configuration describes. Each group of settings then checks its own values."""
        failures: list[OmniError] = []

        def construct(kind: type, /, *arguments: Any, **keywords: Any) -> Any:
            try:
                return kind(*arguments, **keywords)
            except Exception as error:  # noted here, because the parser buries it under all the types that it tries
                failures.append(_failed_constructor(kind, error))
                raise

        try:
            return self.instantiate(config, instantiators=[(construct, object, True)])
        except Exception as error:
            if not failures:
                raise
            raise failures[0] from error

    def text(self, config: Namespace) -> str:
        """Write a configuration as YAML. Without `ckpt_path`, the text serves to resume and to validate alike."""
        config = config.clone()
        config.pop("ckpt_path", None)
        # A mapping of data sets is compared and hashed whole, so the keys of later releases appear only once set.
        for entries in (config.get("data.train"), config.get("data.val")):
            for entry in entries.values() if isinstance(entries, dict) else ():
                for key in _LATER_DATASET_KEYS:
                    if isinstance(entry, Namespace) and entry.get(key) is None:
                        entry.pop(key, None)
        return self.dump(config, skip_unset=False, skip_validation=True)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise without the usage text, which fills several screens."""
        raise OmniError(message.strip()) from ex


def make_parser(command: TrainerCommand | None = None, with_classes: bool = False) -> Parser:
    """Build the parser of all options.

    Args:
        command: What the trainer will do, which adds such as `--ckpt_path`.
        with_classes: Import Lightning, so that loggers, callbacks and the like can be given by their classes.
    """
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True, config_read_mode_fsspec_enabled=True)
    parser = Parser(
        prog=f"omni {command or 'fit'}",
        env_prefix="PL",
        add_help=False,  # `advice/help.py` writes it
        dump_header=[f"lightning.pytorch=={metadata.version('lightning')}"],
        allow_abbrev=False,  # an abbreviation that works today would break, or change its meaning, with a new option
    )
    parser.add_argument("-c", "--config", action="config")
    parser.add_argument(
        "--seed_everything",
        type=bool | int,
        default=42,
        help="The seed of the data's order, of sampling and of new adapters. `true` picks a random one.",
    )
    groups: dict[str, Any] = {"fail_untyped": False, "instantiate": False, "sub_configs": True}
    parser.add_class_arguments(trainer_arguments(with_classes), "trainer", **groups)
    parser.add_class_arguments(ModelOptions, "model", **groups)
    # The parser would take the optimizer's own `class_path` for that of a subclass of its settings.
    parser._option_string_actions["--model.optimizer"].basetype = None  # type: ignore[attr-defined]
    # With `sub_configs`, the file after --data.train would be read as a piece of configuration.
    parser.add_class_arguments(DataOptions, "data")
    parser.add_argument(
        "--method",
        type=Literal["grpo", "sft"],
        default="grpo",
        help="Reinforcement learning with any objective of the GRPO family, or supervised fine-tuning.",
    )
    parser.add_class_arguments(CheckpointSettings, "checkpoint")
    parser.add_class_arguments(LogSettings, "log")
    parser.add_class_arguments(Hardware, "hardware")
    parser.add_argument(
        "--acceptance", type=list[Threshold], default=[], help="What `omni accept` demands of the run's metrics."
    )
    parser.add_argument(
        "--format_version", type=int, default=formats.CONFIG.version, help="Version of the configuration format."
    )
    if command is not None:
        purpose = "start a new run from. A run's own folder needs none" if command == "fit" else "validate"
        parser.add_argument("--ckpt_path", type=str | Path | None, help=f"A checkpoint to {purpose}.")
    if command == "validate":
        parser.add_argument("--verbose", type=bool, default=True, help="Print the table of results.")
    return parser


def _failed_constructor(kind: type, error: Exception) -> OmniError:
    if isinstance(error, OmniError):
        return error
    if isinstance(error, ImportError):
        return failed_import(kind.__name__, error)
    return OmniError(f"{kind.__name__} cannot be made from its arguments: {first_line(error) or type(error).__name__}")
