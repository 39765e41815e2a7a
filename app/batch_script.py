"""The batch script of a job."""

import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omni.app.cluster import Cluster
from omni.app.stopping import OUT_OF_TIME
from omni.modules.errors import require
from omni.modules.rollout.server.client import TOKEN_VARIABLE

_SERVER_STARTS = 3
_TERMINATED = 128 + signal.SIGTERM


@dataclass(frozen=True, kw_only=True)
class Job:
    run_folder: Path
    submission: Path  # holds the configuration and the code as they were submitted
    nodes: int
    tasks_per_node: int
    uses_gpus: bool
    afterwards: Sequence[Sequence[str]] = ()  # `omni` commands for one task, once training has finished
    outputs: Sequence[Path] = ()  # the folders in which those write
    server_nodes: int = 0  # besides the trainer's `nodes`
    devices_per_server: int = 1


def batch_script(cluster: Cluster, job: Job) -> str:
    srun, omni = _launchers(cluster, job)
    config = ["--config", str(job.submission / "config.yaml")]
    fit = shlex.join([*srun, *omni, "fit", *config])
    servers: list[str] = []
    if job.server_nodes:
        servers = _start_servers(job, srun, shlex.join([*omni, "serve", *config]))
        # The first nodes, since Lightning looks for the first rank on the job's first node.
        place = f'--nodes={job.nodes} --ntasks={job.nodes * job.tasks_per_node} --nodelist="$trainers"'
        fit = f'{shlex.join(srun)} {place} {shlex.join([*omni, "fit", *config])} --model.server.urls "[${{urls#,}}]"'
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {shlex.quote(option)}" for option in _options(cluster, job)),
        "set -euo pipefail",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *(f"export {name}={shlex.quote(value)}" for name, value in cluster.environment.items()),
        *servers,
        "status=0",
        f"{fit} || status=$?",
        # Here and not in the job's tasks, since a container has no scontrol.
        f'if [ "$status" = {OUT_OF_TIME} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
        # SLURM takes a preempted job that ends within its grace time for failed. `scancel` sends SIGTERM too.
        f'if [ "$status" = {_TERMINATED} ] && [[ "$(scontrol show job "$SLURM_JOB_ID")" = *PreemptTime=[0-9]* ]]; then',
        '  scontrol requeue "$SLURM_JOB_ID"',
        "fi",
        'if [ "$status" != 0 ]; then exit "$status"; fi',
        *(shlex.join([*srun, "--nodes=1", "--ntasks=1", *omni, *command]) for command in job.afterwards),
    ]
    return "\n".join(lines) + "\n"


def _options(cluster: Cluster, job: Job) -> list[str]:
    directives = {
        "job-name": f"omni-{job.run_folder.name}",
        "account": cluster.account,
        "partition": cluster.partition,
        "time": cluster.time,
        "nodes": job.nodes + job.server_nodes,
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
    return options


def _launchers(cluster: Cluster, job: Job) -> tuple[list[str], list[str]]:
    """What starts tasks, and what is `omni` within them."""
    srun = ["srun", "--wait=120"]  # once a rank has ended, the others get this long
    srun += [f"--cpus-per-task={cluster.cpus_per_task}"] if cluster.cpus_per_task else []  # srun does not inherit it
    if cluster.container_image:
        mounts = dict.fromkeys(
            [*(f"{folder}:{folder}" for folder in (Path.cwd(), job.run_folder, *job.outputs)), *cluster.mounts]
        )
        srun += [f"--container-image={cluster.container_image}", f"--container-mounts={','.join(mounts)}"]
        srun += [f"--container-workdir={Path.cwd()}"]
    # Set inside the container, where it wins over the image's own value and over any Omni installed there.
    search_path = ":".join(filter(None, [str(job.submission / "code"), cluster.environment.get("PYTHONPATH")]))
    python = cluster.python or ("python" if cluster.container_image else sys.executable)
    omni = ["env", f"PYTHONPATH={search_path}", python, "-u", "-m", "omni.app.main"]
    return srun, omni


def _start_servers(job: Job, srun: list[str], serve: str) -> list[str]:
    """Each is a job step of its own, so that one that fails can start again. They end with the job."""
    size = job.devices_per_server
    srun = [option for option in srun if not option.startswith("--cpus-per-task")]  # which is a trainer rank's share
    step = f'{shlex.join(srun)} --overlap --whole --nodes=1 --ntasks=1 --nodelist="$node"'
    devices = f' env CUDA_VISIBLE_DEVICES="$(seq -s, "$first" $((first + {size - 1})))"' if job.uses_gpus else ""
    return [
        f'export {TOKEN_VARIABLE}="$(head -c 24 /dev/urandom | base64)"',
        'mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")',
        f'trainers="$(IFS=,; echo "${{nodes[*]:0:{job.nodes}}}")"',
        "urls= port=$((10000 + SLURM_JOB_ID % 5000))",
        f'for node in "${{nodes[@]:{job.nodes}}}"; do',
        """  address="$(scontrol show node "$node" | grep -o 'NodeAddr=[^ ]*' | cut -d= -f2)\"""",
        f"  for first in $(seq 0 {size} {job.tasks_per_node - size}); do",
        '    port=$((port + 1)) urls="$urls,http://$address:$port"',
        f"    for _ in $(seq {_SERVER_STARTS}); do",
        f'      {step}{devices} {serve} --host "$address" --port "$port" || true',
        "    done &",
        "  done",
        "done",
    ]
