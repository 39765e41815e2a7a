"""Tiny Omni at ten times the usual size, where the model's own work hides nothing."""

import argparse
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from measuring import ENVIRONMENT, Result, omni_fit
from workloads import Workload, write_rows

USUAL = Workload("builtin:tiny-omni", images=1, new_tokens=128, prompts=2, rollouts=16)
STEPS, MIB = 3, 2**20


def main() -> None:
    parts = {"rollouts": more_rollouts, "rows": more_rows, "steps": more_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="What to raise. Unset, each in turn.")
    only = parser.parse_args().only
    for name in [only] if only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            ENVIRONMENT["HF_DATASETS_CACHE"] = str(folder / "cache")  # so that a first start finds it empty
            write_rows(USUAL, STEPS + 1, folder)
            parts[name](folder)


def more_rollouts(folder: Path) -> None:
    for workload in (USUAL, replace(USUAL, rollouts=160), replace(USUAL, new_tokens=1280)):
        label = f"{workload.rollouts} rollouts of {workload.new_tokens} tokens"
        report(label, omni_fit(folder, STEPS, workload.omni_options(folder)))


def more_rows(folder: Path) -> None:
    """The few rows show what a start costs without any reading. A second start finds the rows in the cache."""
    row = json.loads((folder / "rows.jsonl").read_text().splitlines()[0])
    for count in (8, 70_000, 700_000):
        with (folder / "rows.jsonl").open("w") as file:
            file.writelines(json.dumps(row | {"question": f"Is it number {n}?"}) + "\n" for n in range(count))
        for start in ("first", "second"):
            report(f"{count} rows, {start} start", omni_fit(folder, STEPS, USUAL.omni_options(folder)))


def more_steps(folder: Path) -> None:
    steps = omni_fit(folder, 500, {"config": "tiny.yaml"}, forced_length=False).steps
    for end in (50, 275, 500):
        seconds = statistics.median(step["step"] for step in steps[end - 25 : end])
        print(f"tiny.yaml at step {end}: {seconds:.3g} s a step, {steps[end - 1]['resident'] / MIB:.0f} MiB")


def report(label: str, result: Result) -> None:
    memory = f"{result.before / MIB:.0f} MiB at the start, {result.added / MIB:.0f} MiB added"
    print(f"{label}: {result.spread()}, start-up {result.start_up:.1f} s, {memory}", flush=True)


if __name__ == "__main__":
    main()
