"""Reads the file of `omni slurm --cluster`, which says how jobs are submitted at one site."""

import difflib
import re
import shlex
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from omni.app.options.advice.diagnostics import invalid_yaml
from omni.app.run import formats
from omni.app.run.stops.stopping import parse_duration
from omni.modules.errors import OmniError, require

_MOVING_TAGS = ("latest", "nightly", "main", "master", "dev", "stable", "edge")
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The settings of a cluster file. Single values stay texts, as SLURM is given them."""

    time: str = "4:00:00"
    account: str = ""
    partition: str = ""
    whole_nodes: str = "true"
    cpus_per_task: str = ""
    signal_lead: str = "30m"  # for the step under way, its validation, and a save of several hundred GB
    container_image: str = ""
    python: str = ""
    mounts: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    sbatch_options: list[str] = field(default_factory=list)
    format_version: str = "1"

    def __post_init__(self) -> None:
        require(not (fault := formats.CLUSTER.fault(self.format_version)), f"it {fault}")
        require(
            self.lead_seconds < _slurm_seconds(self.time),
            f"signal_lead ({self.signal_lead}) leaves nothing of the time ({self.time}). Shorten it.",
        )
        require(self.whole_nodes.lower() in ("true", "false"), f"whole_nodes is {self.whole_nodes}. Use true or false.")
        for name in self.environment:
            require(
                name.isascii() and name.isidentifier(),
                f"`{name}` is not the name of an environment variable. Use the letters A to Z, digits and _.",
            )
        require(self.container_image or not self.mounts, "mounts need a container_image. Set one, or remove them.")

    @property
    def lead_seconds(self) -> int:
        return parse_duration(self.signal_lead, "signal_lead") or 0

    def whole_node_options(self) -> list[str]:
        """The sbatch options that ask for all cores and memory, as far as `sbatch_options` has not decided that.

        Without them SLURM gives a task one core and a few GB.
        """
        if self.whole_nodes.lower() == "false" or self.has_sbatch_option("--oversubscribe", "-s"):
            return []
        options = []
        if not self.has_sbatch_option("--exclusive"):
            options.append("--exclusive")
        if not self.has_sbatch_option("--mem", "--mem-per-cpu", "--mem-per-gpu"):  # sbatch refuses two of these
            options.append("--mem=0")
        return options

    def has_sbatch_option(self, *names: str) -> bool:
        return any(option.partition("=")[0] in names or option[:2] in names for option in self.further_options())

    def further_options(self) -> list[str]:
        """`sbatch_options` as one word each, though an entry may be typed as on a command line: `--mem 0 -q high`."""
        return [option for entry in self.sbatch_options for option in _options_in(entry)]

    def has_moving_image(self) -> bool:
        """Whether the image has a tag such as `latest`. A requeued job pulls it again, and could get another one."""
        image = self.container_image
        if not image or "@sha256:" in image or image.endswith(".sqsh"):
            return False
        tag = image.rpartition("/")[2].partition(":")[2] or "latest"
        return any(word in _MOVING_TAGS for word in re.split(r"[-_.]", tag))


class _Loader(yaml.BaseLoader):
    """Reads every value as text, where other loaders read the time 4:00:00 as 14400. Refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            require(
                key.value not in names[:number],
                f"line {key.start_mark.line + 1} repeats `{key.value}`, which would undo the first. Merge them.",
            )
        return super().construct_mapping(node, deep)


def read_cluster(path: Path) -> Cluster:
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = yaml.load(text, Loader=_Loader) or {}
        require(isinstance(values, dict), "it must be a mapping of settings.")
        defaults = {item.name: getattr(Cluster(), item.name) for item in fields(Cluster)}
        for name, value in values.items():
            guess = difflib.get_close_matches(name, defaults, n=1) or defaults
            require(name in defaults, f"`{name}` is not a setting. Use {' or '.join(guess)}.")
            kind = type(defaults[name])
            items = value.values() if isinstance(value, dict) else value
            require(
                value in _NULLS or (isinstance(value, kind) and all(isinstance(item, str) for item in items)),
                f"`{name}` must be {'a text' if kind is str else f'a {kind.__name__} of texts'}.",
            )
        return Cluster(**{name: value for name, value in values.items() if value not in _NULLS})
    except UnicodeDecodeError as error:
        raise OmniError(f"--cluster {path}: it is not UTF-8. Save the file as UTF-8.") from error
    except yaml.YAMLError as error:
        raise OmniError(f"--cluster {path} {invalid_yaml(error, text)}") from error
    except (OSError, OmniError) as error:
        raise OmniError(f"--cluster {path}: {error}") from error


def _options_in(entry: str) -> list[str]:
    try:
        words = shlex.split(entry)
    except ValueError:  # an apostrophe, as in --comment=Ann's
        return [entry]
    options: list[str] = []
    for word in words:
        if not options or re.match(r"--?[A-Za-z]", word):
            options.append(word)
        elif re.fullmatch(r"--[\w-]+", options[-1]):
            options[-1] += f"={word}"
        else:
            options[-1] += word if re.fullmatch(r"-\w", options[-1]) else f" {word}"
    return options


def _slurm_seconds(text: str) -> int:
    """Reads a time limit as sbatch does: minutes, M:S, H:M:S, or days followed by H, H:M or H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise OmniError(f"time is {text}. Write it as SLURM does, such as 4:00:00.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
