"""The earlier way to the options, until the last command has moved to `parse_options`."""

from collections.abc import Sequence
from typing import Any

from omni.app.options.parser import parse_options


class ResolvedOptions:
    def __init__(self, arguments: Sequence[str], run: bool = False) -> None:
        self.options: Any = parse_options(arguments)
        self.folder = self.options.folder.path
        self.module = self.model = self.options.build_module()
        self.datamodule = self.options.data

    def config_text(self) -> str:
        return self.options.job_config_text


class OmniCLI:
    model: Any
    trainer: Any
    options: Any

    def __init__(self, arguments: Sequence[str], run: bool = True) -> None:
        from omni.app.fit import fit

        command: Any = arguments[0] if run else None
        self.options = parse_options(arguments[run:], command)
        self.model, self.datamodule = self.options.build_module(), self.options.data
        self.trainer = fit(self.options) if command == "fit" else self.options.build_trainer()
        if command == "validate":
            self.validate(self.options.ckpt_path and str(self.options.ckpt_path))

    def validate(self, ckpt_path: str | None = None, **kwargs: Any) -> None: ...
