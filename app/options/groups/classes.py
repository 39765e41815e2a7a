"""The options of `trainer` whose values may be classes, such as loggers. Lightning is imported only if one is."""

import importlib
import re
from collections.abc import Iterable
from inspect import isabstract
from pathlib import Path
from typing import Any

import yaml

from omni.app.options.groups.trainer import TrainerArguments
from omni.app.run.records import Key

# Each of these options, and the package of `lightning.pytorch` that has classes for it.
CLASS_OPTIONS = {
    "trainer.accelerator": "accelerators",
    "trainer.strategy": "strategies",
    "trainer.logger": "loggers",
    "trainer.callbacks": "callbacks",
    "trainer.profiler": "profilers",
    "trainer.plugins": "plugins",
}

_SHARDING = ("fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3")
_DDP = tuple(
    f"ddp{start}{unused}"
    for start in ("", "_spawn", "_fork", "_notebook")
    for unused in ("", "_find_unused_parameters_false", "_find_unused_parameters_true")
)
# The words that three of them take in place of a class.
NAMES = {
    "trainer.accelerator": ("auto", "gpu", "cpu", "cuda", "mps", "tpu"),
    "trainer.strategy": ("auto", *_SHARDING, *_DDP, "single_device", "single_xla", "single_tpu", "xla", "xla_debug"),
    "trainer.profiler": ("simple", "advanced", "pytorch", "xla"),
}


class UnimportedClass:
    """Stands for Lightning's base classes, as long as no value names a class."""


def trainer_arguments(with_classes: bool) -> Any:
    """The declaration of the options under `trainer`, for the parser."""
    bases = _base_classes() if with_classes else (UnimportedClass,) * 6
    return TrainerArguments[bases]  # type: ignore[misc,valid-type]


def names_a_class(given: Iterable[tuple[Key, Any]]) -> bool:
    """Whether one of these keys and values names a class, or a file of options in which one could be named."""
    for key, value in given:
        option = ".".join(map(str, key[:2])).partition(":")[0]
        if option in ("trainer", "config") and isinstance(value, str | list):
            return True
        if option in CLASS_OPTIONS and (len(key) > 2 or not _is_plain(value)):
            return True
    return False


def lightning_classes(option: str) -> list[str]:
    """The names of the classes that Lightning has for one of these options."""
    package = importlib.import_module(f"lightning.pytorch.{CLASS_OPTIONS[option]}")
    return [name for name, value in vars(package).items() if isinstance(value, type) and not isabstract(value)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"[a-z0-9_]+", value)) and not Path(value).is_file()
    return value is None or isinstance(value, bool) or value == []


def _base_classes() -> tuple[Any, ...]:
    import lightning.pytorch.cli  # noqa: F401 (teaches the parser to write torch's own objects, such as dtypes)
    from lightning.fabric.utilities import LightningEnum
    from lightning.pytorch import accelerators, callbacks, loggers, plugins, profilers, strategies

    # The parser finds a class by its bare name only among those that have been imported.
    import omni.app.options.strategies
    import omni.modules.methods.display.progress  # noqa: F401

    # The defaults of some callbacks, such as `Timer`, are texts of this kind, which YAML would refuse to write.
    yaml.SafeDumper.add_multi_representer(LightningEnum, lambda dumper, member: dumper.represent_str(member.value))
    return (
        accelerators.Accelerator,
        strategies.Strategy,
        loggers.Logger,
        callbacks.Callback,
        profilers.Profiler,
        plugins._PLUGIN_INPUT,
    )
