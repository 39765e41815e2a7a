"""How long the command line takes to answer, in a new process each time: help, --print_config and mistakes."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OMNI = Path(sys.executable).with_name("omni")
# Each command, with the exit status that it must have.
COMMANDS = {
    "fit --help": 0,
    "fit --config demo.yaml --print_config": 0,
    "fit --config demo.yaml --model.rollout.groupsize 4": 1,
    "fit --config demo.yaml --num_generations 4": 1,
    "fit --config demo.yaml --model.rollout.group_size 1": 1,
    "eval --help": 0,
    "check --config demo.yaml --data.trian rows.csv": 1,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="Runs of each command. Default: 5.")
    repeats = parser.parse_args().repeats
    print("| Command | Median seconds | Longest | Median CPU seconds |\n|---|---|---|---|")
    for command, status in COMMANDS.items():
        wall, cpu = zip(*(measure(command, status) for _ in range(repeats)), strict=True)
        print(f"| `omni {command}` | {statistics.median(wall):.2f} | {max(wall):.2f} | {statistics.median(cpu):.2f} |")


def measure(command: str, status: int) -> tuple[float, float]:
    """The seconds on the clock and on the CPU, in an empty folder that is also the home and the cache."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {"HOME": folder, "XDG_CACHE_HOME": folder}
        cpu_before = _cpu_of_children()
        start = time.perf_counter()
        result = subprocess.run([OMNI, *command.split()], cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if result.returncode != status or "Traceback" in result.stderr:
        sys.exit(f"omni {command} exited with {result.returncode}:\n{result.stderr}")
    return seconds, _cpu_of_children() - cpu_before


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
