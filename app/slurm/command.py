"""`omni slurm`: submits `omni fit` with the configuration and the code as they are now."""

import argparse
import logging
import shutil
import subprocess
from collections.abc import Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

from omni.app.cli import ResolvedOptions
from omni.app.export.command import check_target, step_numbers
from omni.app.slurm.batch_script import BatchJob, batch_script
from omni.app.slurm.cluster import read_cluster
from omni.app.slurm.mounts import cache_folders, local_paths
from omni.modules.errors import OmniError, require

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    options, fit_arguments = _parser().parse_known_args(arguments)
    cluster = read_cluster(options.cluster)
    fit = ResolvedOptions(fit_arguments, run=False)
    trainer, run_folder = fit.options.trainer, fit.folder.absolute()
    require(isinstance(trainer.devices, int) and trainer.devices > 0, "Under SLURM, trainer.devices must be a count.")
    model = fit.options.model
    server_nodes = model.server.nodes if (fit.options.method, model.engine) == ("grpo", "server") else 0
    require(
        not server_nodes or trainer.devices % model.vllm.tensor_parallel_size == 0,
        f"Servers of {model.vllm.tensor_parallel_size} GPUs cannot share out nodes of {trainer.devices}. Change "
        "model.vllm.tensor_parallel_size or trainer.devices.",
    )
    caches = cache_folders(cluster) if cluster.container_image else []
    job = BatchJob(
        run_folder=run_folder,
        submission=run_folder / "slurm" / f"{datetime.now():%Y%m%d-%H%M%S-%f}",
        nodes=trainer.num_nodes,
        tasks_per_node=trainer.devices,
        uses_gpus=trainer.accelerator != "cpu",
        afterwards=_afterwards(options, run_folder, fit.options),
        outputs=[options.export.absolute().parent] if options.export else [],
        inputs=[*caches, *local_paths(cluster, fit.config_text())],
        server_nodes=server_nodes,
        devices_per_server=model.vllm.tensor_parallel_size,
    )
    script = batch_script(cluster, job)
    if cluster.has_moving_image():
        log.warning("The tag of %s moves, so a requeued job may get another image. Pin it.", cluster.container_image)
    if options.dry_run:
        print(script, end="")
        return
    require(shutil.which("sbatch"), "sbatch is not on PATH. Submit from a login node, or add --dry-run.")
    try:
        for folder in (*job.outputs, *caches):  # a container can mount only what exists
            folder.mkdir(parents=True, exist_ok=True)
        _copy_code(job.submission / "code" / "omni")
        (job.submission / "config.yaml").write_text(fit.config_text(), encoding="utf-8")
        (job.submission / "job.sh").write_text(script, encoding="utf-8")
    except OSError as error:
        raise OmniError(f"Cannot write to {run_folder} ({error}). Set another trainer.default_root_dir.") from error
    result = subprocess.run(["sbatch", "--parsable", job.submission / "job.sh"], capture_output=True, text=True)
    require(result.returncode == 0, f"SLURM refused {job.submission / 'job.sh'}:\n{result.stderr.strip()}")
    number = result.stdout.strip().partition(";")[0]
    print(f"Submitted job {number}. Its log is {job.submission / number}.log")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "omni slurm", description="All other arguments, such as --config, are those of `omni fit`.", allow_abbrev=False
    )
    parser.add_argument(
        "--cluster", type=Path, required=True, metavar="FILE", help="Account, partition, time and so on."
    )
    parser.add_argument("--dry-run", action="store_true", help="Print the batch script, and write nothing.")
    parser.add_argument("--export", type=Path, metavar="OUT", help="Export to this folder after training.")
    parser.add_argument(
        "--average", type=step_numbers, metavar="N,N,...", help="Make that export the mean of these steps."
    )
    return parser


def _afterwards(options: argparse.Namespace, run_folder: Path, fit: Any) -> list[list[str]]:
    if options.export is None:
        require(not options.average, "--average needs --export, which names the folder to write.")
        return []
    check_target(options.export, overwrite=False)
    if options.average:
        _check_kept(options.average, fit.checkpoint, fit.trainer.max_steps)
    command = ["average", "--steps", ",".join(map(str, options.average))] if options.average else ["export"]
    return [[*command, str(run_folder), str(options.export.absolute())]]


def _check_kept(steps: Sequence[int], checkpoint: Any, last: int) -> None:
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


def _copy_code(target: Path) -> None:
    """Gives the job its own copy of Omni, since it may start in a week and restart many times."""
    for package in ("app", "configs", "datamodules", "modules"):
        source = Path(str(resources.files(f"omni.{package}")))
        shutil.copytree(source, target / package, ignore=shutil.ignore_patterns("__pycache__"))
    (target / "__init__.py").touch()  # a regular package, so that no part can come from another installation
