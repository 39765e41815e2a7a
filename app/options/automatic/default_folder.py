"""The folder of a run that names none: `runs/RECIPES-HASH`.

The same command must find its run again after an upgrade. So the hash covers a fixed list of options, those of the
first release, and a later option only where it differs from its default.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from omni.app.options.automatic import precision
from omni.app.options.recipes import shipped_recipes
from omni.app.run.folder import RunFolder
from omni.app.run.records import Settings, flatten
from omni.modules.errors import OmniError

_PRECISION = "trainer.precision"
_UNNAMED_KEYS = ("trainer.max_steps", "trainer.max_epochs", "acceptance", "hardware.check_memory", "log.completions")
_CONSTANT_KEYS = ("trainer.default_root_dir", "format_version")  # hashed with their first default, whatever they hold

# What shipped recipes said at the release, where they have since changed only to use the hardware better or to
# mend a fault. Runs are still named after these values. A retuned recipe starts a new run, and is not listed.
_CACHING = {"model.vllm.prefix_caching": True}
_UNBOUNDED = {"model.advantage.lower_bound": None, "model.advantage.upper_bound": None}
_EAGER = {"model.vllm.enforce_eager": True}
_NOT_BY_PHASE = {"model.sharding.offload_by_phase": None}
_OFFLOADED = _NOT_BY_PHASE | {"model.sharding.cpu_offload": True}
_LARGE_ENGINE = {"model.vllm.tensor_parallel_size": 8, "model.vllm.gpu_memory_utilization": 0.5}
_UNSPLIT = {"model.policy.context_length": 8192, "model.sharding.context_parallel_size": 1}
_OMNI = _CACHING | _UNBOUNDED | _EAGER
_RELEASED_VALUES: dict[str, Settings] = {
    "audio.yaml": _OMNI | _OFFLOADED,
    "clevr.yaml": _OMNI | _OFFLOADED | _LARGE_ENGINE,
    "geometry3k.yaml": _OMNI | _OFFLOADED | _LARGE_ENGINE,
    "helpsteer3.yaml": _UNBOUNDED
    | _EAGER
    | _OFFLOADED
    | _UNSPLIT
    | {"model.rollout.max_new_tokens": 8192}
    | {"model.vllm.gpu_memory_utilization": 0.6, "trainer.num_nodes": 8, "hardware.gpus": 64},
    "mixture.yaml": _OMNI | _OFFLOADED | _LARGE_ENGINE,
    "mmpr.yaml": _OMNI | _NOT_BY_PHASE | _LARGE_ENGINE | {"trainer.num_nodes": 4, "hardware.gpus": 32},
    "tulu3.yaml": _UNSPLIT,
    "video.yaml": _OMNI | {"trainer.num_nodes": 2, "hardware.gpus": 16},
    "video-async.yaml": _OMNI | {"model.server.nodes": 14},
}
# Options that a shipped overlay has begun to set since. Its runs are still named after the value that lies under it.
_ADDED_KEYS = {"lora.yaml": ("model.optimizer.learning_rate",), "tiny.yaml": ("model.policy.video_frames",)}


class DefaultFolder:
    """Chooses the folder for one command.

    Args:
        arguments: The command's arguments.
        recipes: The files that its `--config`s name.
        defaults: Today's default of every option.
        reread: Gives the settings of a stored configuration as they are parsed today.
    """

    def __init__(
        self, arguments: Sequence[str], recipes: Sequence[Path], defaults: Settings, reread: Callable[[Path], Settings]
    ) -> None:
        self._flags = {argument.partition("=")[0].removeprefix("--") for argument in arguments}
        self._prefix = "".join(f"{recipe.stem}-" for recipe in recipes)
        self._defaults = defaults
        self._reread = reread
        self._shipped: Settings = {}  # what the shipped ones among the recipes say
        self._released: Settings = {}  # and what they once said instead
        for index, recipe in enumerate(recipes):
            if recipe == shipped_recipes().get(recipe.name):
                settings = flatten(recipe.read_text(encoding="utf-8"))
                self._shipped |= settings
                self._released = {key: value for key, value in self._released.items() if key not in settings}
                self._released |= _RELEASED_VALUES.get(recipe.name, {})
                for key in _ADDED_KEYS.get(recipe.name, ()):
                    self._released[key] = _number_of(recipes[:index], key, defaults[key])

    def choose(self, settings: Settings, default_precision: Callable[[], str]) -> Path:
        """The folder that already holds a run of these settings, or else a new one."""
        spellings = self._spellings(settings)
        given = precision.canonical(settings[_PRECISION])
        if _PRECISION not in self._shipped or settings[_PRECISION] != self._shipped[_PRECISION]:
            # The user may spell out the default, or leave it out.
            other = default_precision() if given == precision.AUTO else precision.AUTO
            spellings[_PRECISION] = [settings[_PRECISION], other]
        variants = [settings | dict(zip(spellings, values, strict=True)) for values in product(*spellings.values())]
        for folder in self._existing(variants):
            if self._suits(folder, given):
                return folder

        named = settings | {key: self._released[key] for key in spellings if key in self._released}
        if _PRECISION in spellings and given == default_precision():
            folder = self._folder(named | {_PRECISION: precision.AUTO})
            if self._suits(folder, given):
                return folder
        return self._folder(named)

    def relatives(self) -> list[Path]:
        """The runs of the same recipes, whatever their other settings. The latest comes first."""
        pattern = re.escape(self._prefix) + "[0-9a-f]{6}"
        configs = [path for path in Path("runs").glob("*/config.yaml") if re.fullmatch(pattern, path.parent.name)]
        return [path.parent for path in sorted(configs, key=lambda path: path.stat().st_mtime, reverse=True)]

    def _spellings(self, settings: Settings) -> dict[str, list[Any]]:
        """For each value that a recipe has changed to: those under which this command's run may have begun."""
        spellings = {}
        for key, released in self._released.items():
            if settings[key] == self._shipped.get(key, self._defaults.get(key)):
                spellings[key] = [settings[key], released] if key in self._flags else [released, settings[key]]
        return spellings

    def _existing(self, variants: Sequence[Settings]) -> Iterator[Path]:
        """Yield the folders that hold a run of one of these variants of the settings.

        They are found by name, and then by content, because a reward or a callback that gains an argument does
        change the name.
        """
        folders = [self._folder(variant) for variant in variants]
        yield from (folder for folder in folders if folder.is_dir())
        plain = [self._folder(_without_collections(variant)) for variant in variants]
        for relative in self.relatives():
            try:
                path = RunFolder(relative).first_config_file()
                stored = flatten(path.read_text(encoding="utf-8"))
                stored = {key: value for key, value in stored.items() if key in variants[0]}  # options may have gone
                # Parsing takes a while, so first compare what needs none.
                if self._folder(_without_collections(stored)) not in plain:
                    continue
                if self._folder(self._reread(path)) in folders:
                    yield relative
            except (OmniError, OSError, ValueError, yaml.YAMLError):  # another run's trouble must not stop this one
                continue

    def _suits(self, folder: Path, given_precision: str) -> bool:
        """Whether a run of this precision may use the folder."""
        if given_precision == precision.AUTO:
            return True
        try:
            return precision.stored_precision(RunFolder(folder)) in (None, given_precision)
        except OmniError:  # which resuming will report
            return True

    def _folder(self, settings: Settings) -> Path:
        """The folder that is named after these settings."""
        hashed = dict(_released_defaults())
        for key, value in settings.items():
            is_default = key in self._defaults and value == self._defaults[key]
            if not is_default and key not in _CONSTANT_KEYS:
                hashed.pop(key.rpartition(".")[0], None)  # a strategy that is given by its class has keys below it
                hashed[key] = value
        for key in _UNNAMED_KEYS:
            hashed.pop(key, None)
        digest = hashlib.sha256(json.dumps(hashed, sort_keys=True, default=str).encode()).hexdigest()
        return Path("runs", self._prefix + digest[:6])


def _number_of(recipes: Sequence[Path], key: str, default: float) -> float:
    """What these recipes set that option to, as a number of the default's type. To plain YAML, `1e-5` is a text."""
    values = (flatten(recipe.read_text(encoding="utf-8")).get(key) for recipe in reversed(recipes))
    return type(default)(next((value for value in values if value is not None), default))


@cache
def _released_defaults() -> Settings:
    stored = resources.files("omni.app.options.automatic") / "released_defaults.yaml"
    return flatten(stored.read_text(encoding="utf-8"))


def _without_collections(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if not isinstance(value, list | dict)}
