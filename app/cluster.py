"""The cluster file, and the batch script made from it."""

import difflib
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

import yaml

from omni.app.stopping import OUT_OF_TIME, parse_duration
from omni.modules.errors import OmniError, require

_MOVING_TAGS = ("latest", "nightly", "main", "master", "dev", "stable", "edge")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    time: str = "4:00:00"
    account: str = ""
    partition: str = ""
    cpus_per_task: str = ""
    signal_lead: str = "30m"  # for the step under way, its validation, and a save of several hundred GB
    container_image: str = ""
    python: str = ""
    mounts: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    sbatch_options: list[str] = field(default_factory=list)
    format_version: str = "1"

    def __post_init__(self) -> None:
        require(self.format_version == "1", f"it has format version {self.format_version}. Upgrade Omni.")
        require(
            self.lead_seconds < _slurm_seconds(self.time),
            f"signal_lead ({self.signal_lead}) leaves nothing of the time ({self.time}). Shorten it.",
        )
        for name in self.environment:
            require(re.fullmatch(r"[A-Za-z_]\w*", name), f"`{name}` is not the name of an environment variable.")
        require(self.container_image or not self.mounts, "mounts need a container_image. Set one, or remove them.")

    @property
    def lead_seconds(self) -> int:
        return parse_duration(self.signal_lead, "signal_lead") or 0

    def has_moving_image(self) -> bool:
        """A requeued job pulls the image again, and could resume in another environment."""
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


@dataclass(frozen=True, kw_only=True)
class Job:
    run_folder: Path
    submission: Path  # holds the configuration and the code as they were submitted
    nodes: int
    tasks_per_node: int
    uses_gpus: bool
    afterwards: Sequence[Sequence[str]] = ()  # `omni` commands for one task, once training has finished


def batch_script(cluster: Cluster, job: Job) -> str:
    directives = {
        "job-name": f"omni-{job.run_folder.name}",
        "account": cluster.account,
        "partition": cluster.partition,
        "time": cluster.time,
        "nodes": job.nodes,
        "ntasks-per-node": job.tasks_per_node,
        "gpus-per-node": job.tasks_per_node if job.uses_gpus else "",
        "cpus-per-task": cluster.cpus_per_task,
        "signal": f"USR1@{cluster.lead_seconds}",
        "output": str(job.submission).replace("%", "%%") + "/%j.log",
        "open-mode": "append",
    }
    options = [
        *(f"--{name}={value}" for name, value in directives.items() if value),
        "--requeue",
        *cluster.sbatch_options,
    ]
    require(not any("\n" in option for option in options), "A SLURM option holds a line break. Remove it.")

    srun = ["srun", "--wait=120"]  # once a rank has ended, the others get this long
    srun += [f"--cpus-per-task={cluster.cpus_per_task}"] if cluster.cpus_per_task else []  # srun does not inherit it
    if cluster.container_image:
        mounts = dict.fromkeys([*(f"{folder}:{folder}" for folder in (Path.cwd(), job.run_folder)), *cluster.mounts])
        srun += [f"--container-image={cluster.container_image}", f"--container-mounts={','.join(mounts)}"]
        srun += [f"--container-workdir={Path.cwd()}"]
    # Set inside the container, where it wins over the image's own value and over any Omni installed there.
    search_path = ":".join(filter(None, [str(job.submission / "code"), cluster.environment.get("PYTHONPATH")]))
    python = cluster.python or ("python" if cluster.container_image else sys.executable)
    omni = ["env", f"PYTHONPATH={search_path}", python, "-u", "-m", "omni.app.main"]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {shlex.quote(option)}" for option in options),
        "set -euo pipefail",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *(f"export {name}={shlex.quote(value)}" for name, value in cluster.environment.items()),
        "status=0",
        shlex.join([*srun, *omni, "fit", "--config", str(job.submission / "config.yaml")]) + " || status=$?",
        # Here and not in the job's tasks, since a container has no scontrol.
        f'if [ "$status" = {OUT_OF_TIME} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
        'if [ "$status" != 0 ]; then exit "$status"; fi',
        *(shlex.join([*srun, "--nodes=1", "--ntasks=1", *omni, *command]) for command in job.afterwards),
    ]
    return "\n".join(lines) + "\n"


def _slurm_seconds(text: str) -> int:
    """As sbatch reads it: minutes, M:S, H:M:S, or days followed by H, H:M or H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise OmniError(f"time is {text}. Write it as SLURM does, such as 4:00:00.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
