"""Reads the file of `omni slurm --cluster`, which says how jobs are submitted at one site."""

import difflib
import re
from dataclasses import dataclass, field, fields
from pathlib import Path

import yaml

from omni.app.run import formats
from omni.app.run.stopping import parse_duration
from omni.modules.errors import OmniError, require

_MOVING_TAGS = ("latest", "nightly", "main", "master", "dev", "stable", "edge")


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
            require(re.fullmatch(r"[A-Za-z_]\w*", name), f"`{name}` is not the name of an environment variable.")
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
        return any(re.split(r"[= ]", option.strip())[0] in names for option in self.sbatch_options)

    def has_moving_image(self) -> bool:
        """Whether the image has a tag such as `latest`. A requeued job pulls it again, and could get another one."""
        image = self.container_image
        if not image or "@sha256:" in image or image.endswith(".sqsh"):
            return False
        tag = image.rpartition("/")[2].partition(":")[2] or "latest"
        return any(word in _MOVING_TAGS for word in re.split(r"[-_.]", tag))


def read_cluster(path: Path) -> Cluster:
    try:
        # Every value as text: other loaders read the time 4:00:00 as the number 14400.
        values = yaml.load(path.read_text(encoding="utf-8-sig"), Loader=yaml.BaseLoader) or {}
        require(isinstance(values, dict), "it must be a mapping of settings.")
        defaults = {item.name: getattr(Cluster(), item.name) for item in fields(Cluster)}
        for name, value in values.items():
            guess = difflib.get_close_matches(name, defaults, n=1) or defaults
            require(name in defaults, f"`{name}` is not a setting. Use {' or '.join(guess)}.")
            kind = type(defaults[name])
            items = value.values() if isinstance(value, dict) else value
            require(
                isinstance(value, kind) and all(isinstance(item, str) for item in items),
                f"`{name}` must be {'a text' if kind is str else f'a {kind.__name__} of texts'}.",
            )
        return Cluster(**values)
    except (OSError, yaml.YAMLError, OmniError) as error:
        raise OmniError(f"--cluster {path}: {error}") from error


def _slurm_seconds(text: str) -> int:
    """Reads a time limit as sbatch does: minutes, M:S, H:M:S, or days followed by H, H:M or H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise OmniError(f"time is {text}. Write it as SLURM does, such as 4:00:00.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
