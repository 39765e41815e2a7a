"""`omni slurm`: submits `omni fit` with the configuration and the code as they are now."""

import argparse
import logging
import shutil
import subprocess
from collections.abc import Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path

from omni.app.options.options import Options
from omni.app.options.parser import parse_options
from omni.app.run.saving.checkpoints import CheckpointSettings
from omni.app.slurm.batch_script import BatchJob, batch_script
from omni.app.slurm.cluster import read_cluster
from omni.app.slurm.flags import make_parser
from omni.app.slurm.mounts import cache_folders, local_paths
from omni.modules.common.files import write_whole, writes_to
from omni.modules.errors import CannotWrite, OmniError, require
from omni.modules.methods.export.target import check_target

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    own, fit_arguments = make_parser().parse_known_args(arguments)
    cluster = read_cluster(own.cluster)
    options = parse_options(fit_arguments)
    caches = cache_folders(cluster) if cluster.container_image else []
    job = _job(own, options, inputs=[*caches, *local_paths(cluster, options.job_config_text)])
    script = batch_script(cluster, job)
    if cluster.has_moving_image():
        log.warning("The tag of %s moves, so a requeued job may get another image. Pin it.", cluster.container_image)
    if own.dry_run:
        print(script, end="")
        return
    require(shutil.which("sbatch"), "sbatch is not on PATH. Submit from a login node, or add --dry-run.")
    _write_submission(job, caches, options.job_config_text, script)
    result = subprocess.run(["sbatch", "--parsable", job.submission / "job.sh"], capture_output=True, text=True)
    require(result.returncode == 0, f"SLURM refused {job.submission / 'job.sh'}:\n{result.stderr.strip()}")
    number = result.stdout.strip().partition(";")[0]
    print(f"Submitted job {number}. Its log is {job.submission / number}.log")


def _job(own: argparse.Namespace, options: Options, inputs: Sequence[Path]) -> BatchJob:
    """`own` holds the flags of this command, and `options` those of the run."""
    devices = options.trainer.devices
    if not (isinstance(devices, int) and devices > 0):
        raise OmniError("Under SLURM, trainer.devices must be a count.")
    server_nodes = options.model.server.nodes if options.generates and options.model.engine == "server" else 0
    devices_per_server = options.model.vllm.tensor_parallel_size
    require(
        not server_nodes or devices % devices_per_server == 0,
        f"Servers of {devices_per_server} GPUs cannot share out nodes of {devices}. Change "
        "model.vllm.tensor_parallel_size or trainer.devices.",
    )
    run_folder = options.folder.path.absolute()
    return BatchJob(
        run_folder=run_folder,
        submission=run_folder / "slurm" / f"{datetime.now():%Y%m%d-%H%M%S-%f}",
        nodes=options.trainer.num_nodes,
        tasks_per_node=devices,
        uses_gpus=options.trainer.accelerator != "cpu",
        afterwards=_afterwards(own, options),
        outputs=[own.export.absolute().parent] if own.export else [],
        inputs=inputs,
        server_nodes=server_nodes,
        devices_per_server=devices_per_server,
    )


def _afterwards(own: argparse.Namespace, options: Options) -> list[list[str]]:
    """The command that exports the finished run, if `--export` asks for one."""
    if own.export is None:
        require(not own.average, "--average needs --export, which names the folder to write.")
        return []
    check_target(own.export, overwrite=False)
    if own.average:
        _check_kept(own.average, options.checkpoint, options.trainer.max_steps)
    command = ["average", "--steps", ",".join(map(str, own.average))] if own.average else ["export"]
    return [[*command, str(options.folder.path.absolute()), str(own.export.absolute())]]


def _check_kept(steps: Sequence[int], checkpoint: CheckpointSettings, last: int) -> None:
    """Refuses steps to average whose checkpoints will not be there when the run ends."""
    period = checkpoint.every_n_steps
    for step in steps:
        is_reached = step > 0 and (last < 0 or step <= last)
        require(
            step == last or (is_reached and step % period == 0),
            f"--average names step {step}, which will not be saved. Check checkpoint.every_n_steps and "
            "trainer.max_steps.",
        )
    require(
        checkpoint.keep is None, "--average needs its checkpoints to be there at the end. Add --checkpoint.keep null."
    )


def _write_submission(job: BatchJob, caches: Sequence[Path], config_text: str, script: str) -> None:
    try:
        with writes_to(job.run_folder):
            for folder in (*job.outputs, *caches):  # a container can mount only what exists
                folder.mkdir(parents=True, exist_ok=True)
            _copy_code(job.submission / "code" / "omni")
            write_whole(job.submission / "config.yaml", config_text)
            write_whole(job.submission / "job.sh", script)
    except CannotWrite:
        shutil.rmtree(job.submission, ignore_errors=True)
        raise


def _copy_code(target: Path) -> None:
    """Gives the job its own copy of Omni, since it may start in a week and restart many times."""
    for package in ("app", "configs", "datamodules", "modules"):
        source = Path(str(resources.files(f"omni.{package}")))
        for file in source.rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                copy = target / package / file.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)  # `copytree` would go on after a full disk, and list every file in its error
    (target / "__init__.py").touch()  # a regular package, so that no part can come from another installation
