"""Which flags there are, and how recipes and flags are read into one tree of values. Lightning's parser does it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Literal, NoReturn

import jsonargparse
import lightning
import yaml
from jsonargparse import Namespace
from lightning.fabric.plugins.precision.precision import _PRECISION_INPUT
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from omni.app.options import diagnostics, precision
from omni.app.options.hardware import Hardware
from omni.app.options.lists import replacing_lists
from omni.app.run import formats
from omni.app.run.acceptance import Threshold
from omni.app.run.records import Record
from omni.app.run.rollout_log import LogSettings
from omni.app.run.saving.checkpoints import CheckpointSettings
from omni.datamodules import PromptDataModule
from omni.modules.errors import OmniError
from omni.modules.methods.grpo import GRPO

TrainerCommand = Literal["fit", "validate"]

_TRAINER_DEFAULTS = {
    "devices": 1,
    "val_check_interval": 10,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": -1,  # a whole validation before the first step
    "log_every_n_steps": 1,
    "inference_mode": False,
    "use_distributed_sampler": False,
    "enable_model_summary": False,
}


class Parser(LightningArgumentParser):
    """Lightning's parser, with errors of a few lines."""

    def read(self, arguments: Sequence[str], base: Sequence[Record] = (), overrides: Record | None = None) -> Namespace:
        """Parse the arguments over `base` and under `overrides`, and explain a mistyped key or a faulty recipe."""
        flags = (flag for flag in self._option_string_actions if flag.startswith("--") and not flag.endswith(".help"))
        options = list(dict.fromkeys(flag[2:].rstrip("+") for flag in flags))
        diagnostics.check_recipes(arguments)
        last = ["--config", yaml.safe_dump(overrides)] if overrides else []  # so that `--print_config` shows them
        try:
            below = None
            for layer in base:
                below = self.parse_object(deepcopy(layer), below)
            config = self.parse_args([*replacing_lists(arguments), *last], below)
        except OmniError:
            diagnostics.check_keys(arguments, options, base)
            raise
        except UnicodeDecodeError as error:  # the parser opens files in the locale's encoding
            raise OmniError(f"The locale cannot read a recipe ({error.encoding}). Set PYTHONUTF8=1.") from error
        if any(str(config.get(key)).startswith("{") for key in ("data.train", "data.val")):
            diagnostics.check_keys(arguments, options)  # a flag's mapping that the parser cannot read passes as a path
        return config

    def text(self, config: Namespace) -> str:
        """Write a configuration as YAML. Without `ckpt_path`, the text serves to resume and to validate alike."""
        config = config.clone()
        config.pop("ckpt_path", None)
        # A mapping of data sets is compared and hashed whole, so the keys of later releases appear only once set.
        for entries in (config.get("data.train"), config.get("data.val")):
            for entry in entries.values() if isinstance(entries, dict) else ():
                if isinstance(entry, Namespace) and entry.get("system_prompt") is None:
                    entry.pop("system_prompt", None)
        return self.dump(config, skip_unset=False, skip_validation=True)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise without the usage text, which fills several screens."""
        raise OmniError(f"{message.strip()}\n`omni fit --help` explains every option.") from ex


def make_parser(command: TrainerCommand | None = None) -> Parser:
    """Build the parser of all options. A command adds the arguments of the Trainer's method, such as `--ckpt_path`."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = Parser(
        prog=f"omni {command or ''}".strip(),
        description="Later recipes and flags overlay earlier ones.",
        dump_header=[f"lightning.pytorch=={lightning.__version__}"],
        allow_abbrev=False,  # an abbreviation that works today would break, or change its meaning, with a new option
    )
    parser.add_argument("-c", "--config", action="config", help="Path to a configuration file in json or yaml format.")
    parser.add_argument(
        "--seed_everything",
        type=bool | int,
        default=42,
        help="The seed of the data's order, of sampling and of new adapters. `true` picks a random one.",
    )
    groups: dict[str, Any] = {"fail_untyped": False, "instantiate": False, "sub_configs": True}
    # Lightning's default precision is null, for float32. Stored runs say that too, so Omni's needs another word.
    parser.add_class_arguments(Trainer, "trainer", skip={"precision"}, **groups)
    parser.add_argument(
        "--trainer.precision",
        type=Literal["auto"] | _PRECISION_INPUT | None,
        default=precision.AUTO,
        help="`bf16-mixed` or `32-true`. `auto` is that of the run being continued; for a new run, it is "
        "`bf16-mixed` on a GPU that supports it, and otherwise `32-true`.",
    )
    parser.set_defaults({f"trainer.{key}": value for key, value in _TRAINER_DEFAULTS.items()})
    parser.add_class_arguments(GRPO, "model", **groups)
    # With `sub_configs`, the file after --data.train would be read as a piece of configuration.
    parser.add_class_arguments(PromptDataModule, "data", fail_untyped=False)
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
        parser.add_method_arguments(Trainer, command, skip={*LightningCLI.subcommands()[command], "weights_only"})
    return parser
