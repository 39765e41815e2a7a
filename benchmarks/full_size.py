"""Counts one step of GPU recipes at full size on a simulated H100, and estimates its seconds from stated rates.

It needs a C compiler, but no GPU and no download. Further options, such as `--trainer.num_nodes 2`, go to the recipes.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # the simulation is the rehearsal's, in tests/

from counted_step import PASS_TOKENS, Counts, count_step

from omni.app.options.options import Options
from omni.app.options.parser import parse_options
from omni.datamodules.tools.settings import ToolLimits
from tests import real_sizes
from tests.full_size.commands import SHORT_RUN
from tests.full_size.lengths import TASKS
from tests.full_size.simulation.device import build_driver
from tests.helpers import write_jsonl

GB = 1e9
OF_LLAMA_NEMOTRON = ("helpsteer3.yaml", "tulu3.yaml")

# Assumed rates of an H100 in a node of eight. None was measured.
FLOPS = 550e12  # in bf16 products
GPU_MEMORY = 2500 * GB  # a second, here and below
NVLINK = 250 * GB
NETWORK = 45 * GB  # for each GPU
PINNED_COPY = 25 * GB
UNPINNED_TO_GPU = 10 * GB
UNPINNED_TO_HOST = 2.5 * GB
HOST_UPDATE = 1.8e-9  # seconds for a parameter's norm and AdamW on a rank's cores
MAMBA_SCAN = 18e-6  # seconds for a token in training. Scoring takes a quarter.
EAGER_TOKEN = 0.030  # seconds to decode, bound by kernel launches
GRAPH_TOKEN = 0.009
REFIT_TENSOR = 0.001  # seconds
FIXED = 9  # seconds to sleep, wake, encode and grade


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipes", nargs="+", metavar="RECIPE", help=f"Of {', '.join(TASKS)}.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write the counts here too.")
    parser.add_argument("--layers", default=real_sizes.NEMOTRON_LAYERS, help="Fewer of Omni's layers, such as 'ME*E'.")
    arguments, more = parser.parse_known_args()
    if unknown := [name for name in arguments.recipes if _file_name(name) not in TASKS]:
        parser.error(f"there are no lengths for {unknown[0]}. Choose from: {', '.join(TASKS)}")
    results = {}
    for recipe in arguments.recipes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LD_PRELOAD"] = str(build_driver(scratch))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                work = process.submit(measure, _file_name(recipe), arguments.layers, more, scratch)
                counts, seconds = work.result()
        results[recipe] = figures(counts)
        report(recipe, counts, seconds)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")


def measure(recipe: str, layers: str, more: Sequence[str], scratch: str) -> tuple[Counts, dict[str, float]]:
    """In a process of its own, since the simulation cannot be undone."""
    os.chdir(scratch)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the run's own lines are not the result
    is_omni = recipe not in OF_LLAMA_NEMOTRON
    model = real_sizes.nemotron_omni("model", layers) if is_omni else real_sizes.llama_nemotron("model")
    rows = write_jsonl("rows.jsonl", [{"question": "What is shown?", "answer": "1"}])
    own = SHORT_RUN | {"model.name_or_path": model, "data.train": rows}
    if parse_options(["--config", recipe, *more]).generates:
        own["data.rewards"] = "[{name: format}]"
    if TASKS[recipe].observed:  # the drawn lengths stand for the episodes
        own |= {"data.tools": "[]", "data.tool_limits": json.dumps(asdict(ToolLimits()))}
    arguments = ["--config", recipe, *more, *(f"--{key}={value}" for key, value in own.items())]
    counts = count_step(arguments, TASKS[recipe])
    return counts, estimate(counts, parse_options(arguments), has_mamba=is_omni)


def figures(counts: Counts) -> dict[str, float]:
    return {
        "host_copy_gb": (counts.work["to GPU"] + counts.work["to host"]) / GB,
        "slowest_over_mean": counts.slowest_over_mean,
        "elementwise_gb_per_pass": counts.element_wise_bytes_of_a_pass / GB,
        "refit_tensors": counts.refit_tensors,
        "peak_gb": counts.peak_bytes / GB,
    }


def estimate(counts: Counts, options: Options, has_mamba: bool) -> dict[str, float]:
    """Seconds for each part of the step, as if none overlapped another."""
    work = counts.work
    pinned = work["to GPU"] + work["to host"] - work["unpinned to GPU"] - work["unpinned to host"]
    unpinned = work["unpinned to GPU"] / UNPINNED_TO_GPU + work["unpinned to host"] / UNPINNED_TO_HOST
    return {
        "decoding": counts.longest_rollout * (EAGER_TOKEN if options.model.vllm.enforce_eager else GRAPH_TOKEN),
        "products": work["FLOPs"] / FLOPS,
        "element-wise": work["element-wise"] / GPU_MEMORY,
        "Mamba's scan": has_mamba * MAMBA_SCAN * (counts.training_tokens + counts.scoring_tokens / 4),
        "collectives": counts.collective_bytes["within a node"] / NVLINK + counts.collective_bytes["between"] / NETWORK,
        "copies": pinned / PINNED_COPY + unpinned,
        "updates on the host": options.model.sharding.cpu_offload
        * counts.updates
        * counts.trained_parameters
        * HOST_UPDATE,
        "refit and the rest": counts.refit_tensors * REFIT_TENSOR + FIXED * options.generates,
    }


def report(recipe: str, counts: Counts, seconds: dict[str, float]) -> None:
    found = figures(counts)
    print(f"\n{recipe}, counted for one GPU and step")
    print(f"  copies between host and GPU  {found['host_copy_gb']:,.0f} GB")
    print(f"  slowest rank over the mean   {found['slowest_over_mean']:.2f}")
    print(
        f"  element-wise traffic         {found['elementwise_gb_per_pass']:,.0f} GB in a pass of {PASS_TOKENS:,} tokens"
    )
    print(f"  tensors in a refit           {found['refit_tensors']:,}")
    print(f"  peak                         {found['peak_gb']:.1f} GB, without the CUDA runtime")
    print(f"  training                     {counts.training_passes} passes, {counts.training_tokens:,} tokens")
    print(f"  scoring                      {counts.scoring_passes} passes, {counts.scoring_tokens:,} tokens")
    parts = ", ".join(f"{part} {value:.0f}" for part, value in seconds.items())
    print(f"  estimated, not timed         {sum(seconds.values()):.0f} s: {parts}", flush=True)


def _file_name(recipe: str) -> str:
    return f"{Path(recipe).stem}.yaml"


if __name__ == "__main__":
    main()
