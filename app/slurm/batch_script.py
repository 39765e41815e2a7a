"""Writes the bash script that sbatch runs: it starts servers and trainer, requeues the job, and exports."""

import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omni.app.run.stops.stopping import MARKER_VARIABLE, OUT_OF_TIME
from omni.app.slurm.cluster import Cluster
from omni.app.slurm.mounts import CACHE_VARIABLES, cache_variables, container_mounts
from omni.modules.engines.server.client import TOKEN_VARIABLE
from omni.modules.errors import require

_SERVER_STARTS = 3
_EXIT_SECONDS = 120  # once a rank has ended, the others get this long
_TERMINATED = 128 + signal.SIGTERM
_INTERRUPTED = 128 + signal.SIGINT
_KILLED = 128 + signal.SIGKILL
# With these sbatch options the job's count of CPUs does not tell how many srun may give to a task.
_CORE_LAYOUTS = ("--cpus-per-gpu", "--hint", "--threads-per-core")


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    """What one submission runs, and on how many nodes. `omni slurm` makes it from the options of the run."""

    run_folder: Path
    submission: Path  # holds the configuration and the code as they were submitted
    nodes: int
    tasks_per_node: int
    uses_gpus: bool
    afterwards: Sequence[Sequence[str]] = ()  # `omni` commands for one task, once training has finished
    outputs: Sequence[Path] = ()  # the folders in which those write
    inputs: Sequence[Path] = ()  # models, data, rewards and caches on this machine, which a container must see
    server_nodes: int = 0  # besides the trainer's `nodes`
    devices_per_server: int = 1


def batch_script(cluster: Cluster, job: BatchJob) -> str:
    """The text of the script. Every value that a user gave is quoted, so that the shell runs none of it."""
    config = ["--config", str(job.submission / "config.yaml")]
    srun = _srun(cluster, job)
    omni = _omni(cluster, job)
    # srun does not inherit the job's cores per task. The thread count is set within a container, whose hooks make it 1.
    binds_cores = cluster.cpus_per_task or not cluster.has_sbatch_option(*_CORE_LAYOUTS)
    cores = ' --cpus-per-task="$cores"' if binds_cores else ""
    threads = '"$OMP_NUM_THREADS"' if "OMP_NUM_THREADS" in cluster.environment else '"$cores"'
    task = f"{cores} env OMP_NUM_THREADS={threads} {omni}"

    fit = f"{srun}{task} fit {shlex.join(config)}"
    servers: list[str] = []
    if job.server_nodes:
        servers = _start_servers(job, srun, f"{omni} serve {shlex.join(config)}")
        # The first nodes, since Lightning looks for the first rank on the job's first node.
        place = f'--nodes={job.nodes} --ntasks={job.nodes * job.tasks_per_node} --nodelist="$trainers"'
        fit = f'{srun} {place}{task} fit {shlex.join(config)} --model.server.urls "[${{urls#,}}]"'
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {shlex.quote(option)}" for option in _sbatch_options(cluster, job)),
        "set -euo pipefail",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *(f"export {name}={shlex.quote(value)}" for name, value in _environment(cluster).items()),
        *_count_cores(cluster, job),
        *servers,
        *_train(job, fit),
        *(f"{srun} --nodes=1 --ntasks=1{task} {shlex.join(command)}" for command in job.afterwards),
    ]
    return "\n".join(lines) + "\n"


def _count_cores(cluster: Cluster, job: BatchJob) -> list[str]:
    """Sets `cores` to a task's share of the smallest node, which only the running job knows."""
    if cluster.cpus_per_task:
        return [f"cores={shlex.quote(cluster.cpus_per_task)}"]
    return [
        # SLURM writes the nodes' counts as 72(x2),36.
        """node_cores="$(tr , '\\n' <<< "${SLURM_JOB_CPUS_PER_NODE:-1}" | cut -d'(' -f1 | sort -n | sed -n 1p)\"""",
        f"share=$((node_cores / {job.tasks_per_node}))",
        'cores="${SLURM_CPUS_PER_TASK:-$((share > 0 ? share : 1))}"',
    ]


def _train(job: BatchJob, fit: str) -> list[str]:
    """Runs `fit`, and goes on only if it has finished. A run that has saved and stopped is requeued."""
    return [
        f"export {MARKER_VARIABLE}={shlex.quote(str(job.submission / 'status'))}",
        f'rm -f "${MARKER_VARIABLE}".*',
        "status=0",
        f"{fit} || status=$?",
        # srun reports the highest status, which is that of a rank killed for exiting slowly, if there is one.
        f'if [ "$status" = {_KILLED} ] && [ -e "${MARKER_VARIABLE}.0" ]; then status=0; fi',
        f"for stop in {_INTERRUPTED} {_TERMINATED} {OUT_OF_TIME}; do",
        f'  if [ -e "${MARKER_VARIABLE}.$stop" ]; then status="$stop"; fi',
        "done",
        # Here and not in the job's tasks, since a container has no scontrol.
        f'if [ "$status" = {OUT_OF_TIME} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
        # SLURM takes a preempted job that ends within its grace time for failed. `scancel` sends SIGTERM too.
        f'if [ "$status" = {_TERMINATED} ] && [[ "$(scontrol show job "$SLURM_JOB_ID")" = *PreemptTime=[0-9]* ]]; then',
        '  scontrol requeue "$SLURM_JOB_ID"',
        "fi",
        'if [ "$status" != 0 ]; then exit "$status"; fi',
    ]


def _sbatch_options(cluster: Cluster, job: BatchJob) -> list[str]:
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
        *cluster.whole_node_options(),
        *cluster.further_options(),
    ]
    require(not any("\n" in option for option in options), "A SLURM option holds a line break. Remove it.")
    return options


def _environment(cluster: Cluster) -> dict[str, str]:
    """The variables that the script exports. A container has another home folder, so it is told of the caches."""
    return (cache_variables(cluster) if cluster.container_image else {}) | cluster.environment


def _srun(cluster: Cluster, job: BatchJob) -> str:
    """The `srun` command that starts a task, inside the container if there is one."""
    srun = ["srun", f"--wait={_EXIT_SECONDS}"]
    if cluster.container_image:
        mounts = container_mounts(cluster, [Path.cwd(), job.run_folder, *job.outputs], job.inputs)
        srun += [f"--container-image={cluster.container_image}", f"--container-mounts={','.join(mounts)}"]
        srun += [f"--container-workdir={Path.cwd()}"]
    return shlex.join(srun)


def _omni(cluster: Cluster, job: BatchJob) -> str:
    """The command that stands for `omni` within a task. It runs the code as it was submitted."""
    # Set inside the container, where they win over the image's own values and over any Omni installed there.
    variables = {name: value for name, value in cluster.environment.items() if name in CACHE_VARIABLES}
    variables["PYTHONPATH"] = ":".join(
        filter(None, [str(job.submission / "code"), cluster.environment.get("PYTHONPATH")])
    )
    python = cluster.python or ("python" if cluster.container_image else sys.executable)
    settings = [f"{name}={value}" for name, value in variables.items()]
    return shlex.join(["env", *settings, python, "-u", "-m", "omni.app.main"])


def _start_servers(job: BatchJob, srun: str, serve: str) -> list[str]:
    """Starts the servers in the background, and sets `trainers` and `urls`.

    Each server is a job step of its own, so that one that fails can start again. They end with the job.
    """
    size = job.devices_per_server
    step = f'{srun} --overlap --whole --nodes=1 --ntasks=1 --nodelist="$node"'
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
