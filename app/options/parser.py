"""The parser of recipes and flags, with short errors."""

from typing import Any, Literal, NoReturn

from lightning.fabric.plugins.precision.precision import _PRECISION_INPUT
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from omni.app.options import diagnostics as mistakes
from omni.app.options import precision
from omni.datamodules import PromptDataModule
from omni.modules.errors import OmniError


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation that works today would break, or change its meaning, with the next new option.
        kwargs.update(prog="omni", allow_abbrev=False)
        super().__init__(*args, **kwargs)

    def add_class_arguments(
        self, theclass: type, nested_key: str | None = None, *args: Any, **kwargs: Any
    ) -> list[str]:
        if theclass is PromptDataModule:  # else the file after --data.train is read as a piece of configuration
            kwargs["sub_configs"] = False
        if theclass is not Trainer:
            return super().add_class_arguments(theclass, nested_key, *args, **kwargs)
        # Lightning's default is null, for float32. Stored runs say that too, so Omni's default needs another word.
        added = super().add_class_arguments(theclass, nested_key, *args, skip={"precision"}, **kwargs)
        self.add_argument(
            f"--{nested_key}.precision",
            type=Literal["auto"] | _PRECISION_INPUT | None,
            default=precision.AUTO,
            help="`bf16-mixed` or `32-true`. `auto` is that of the run being continued; for a new run, it is "
            "`bf16-mixed` on a GPU that supports it, and otherwise `32-true`.",
        )
        return [*added, f"{nested_key}.precision"]

    def parse_args(self, args: Any = None, *rest: Any, **kwargs: Any) -> Any:
        if "--config" not in self._option_string_actions or not isinstance(args, list):  # it parses a single value
            return super().parse_args(args, *rest, **kwargs)
        commands = getattr(self._subcommands_action, "choices", {})
        parser = commands.get(next(iter(args), None), self)
        flags = (flag for flag in parser._option_string_actions if flag[:2] == "--" and not flag.endswith(".help"))
        options = list(dict.fromkeys(flag[2:].rstrip("+") for flag in flags))
        mistakes.check_recipes(args)
        try:
            config = super().parse_args(args, *rest, **kwargs)
        except OmniError:
            mistakes.check_keys(args, options)
            raise
        if any(str(config.get(key)).startswith("{") for key in ("data.train", "data.val")):
            mistakes.check_keys(args, options)  # a flag's mapping that the parser cannot read passes as a path
        for key in mistakes.PATH_OPTIONS:
            if isinstance(path := config.get(key), str):
                config[key] = path.replace("\\", "/")
        return config

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the usage text, which fills several screens."""
        raise OmniError(f"{message.strip()}\n`omni fit --help` explains every option.") from ex
