"""Describes what scripts and programs can name: commands, flags, options, recipes and public Python names."""

import contextlib
import inspect
import io
import re
from unittest import mock

from omni import datamodules, modules
from omni.app import main
from omni.app.recipes import shipped_recipes
from omni.datamodules import rewards


def flags(command):
    """Every flag that the command's help lists. For `fit`, `validate` and `plan` those are all the options."""
    asking = "--help-all" if command in ("fit", "validate", "plan") else "--help"
    text = io.StringIO()
    with (
        mock.patch("sys.argv", ["omni", command, asking]),
        contextlib.redirect_stdout(text),
        contextlib.suppress(SystemExit),
    ):
        main.main()
    lines = re.findall(r"^  -.*", text.getvalue(), re.MULTILINE)
    return sorted({flag for line in lines for flag in re.findall(r"(?:^  |, )(--?[\w.+-]+)", line)})


def signatures():
    """The parameters of each public class and function, as `name`, `name=` with a default, and `*` before keywords."""
    public = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (modules, datamodules)
        for name in package.__all__
    }
    public |= {
        f"{rewards.__name__}.{name}": function
        for name, function in inspect.getmembers(rewards, inspect.isfunction)
        if function.__module__.startswith(rewards.__name__) and not name.startswith("_")
    }
    public["omni.datamodules.PromptDataModule.prompts"] = datamodules.PromptDataModule.prompts
    return {name: parameters(value) for name, value in public.items()}


def parameters(function):
    if inspect.isclass(function) and issubclass(function, Exception):
        return []
    described = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in described:
            described.append("*")
        described.append(parameter.name + ("" if parameter.default is parameter.empty else "="))
    return described


def describe():
    return {
        "commands": {command: flags(command) for command in main.COMMANDS},
        "recipes": list(shipped_recipes()),
        "signatures": signatures(),
    }
