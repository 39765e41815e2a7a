"""Tiny Omni at ten times the usual size, where the model's own work hides nothing."""

import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from measuring import Result, omni_fit
from workloads import Workload, write_rows

USUAL = Workload("builtin:tiny-omni", images=1, new_tokens=128, prompts=2, rollouts=16)
STEPS, MIB = 3, 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_rows(USUAL, STEPS + 1, folder)
        for workload in (USUAL, replace(USUAL, rollouts=160), replace(USUAL, new_tokens=1280)):
            label = f"{workload.rollouts} rollouts of {workload.new_tokens} tokens"
            report(label, omni_fit(folder, STEPS, workload.omni_options(folder)))
        row = json.loads((folder / "rows.jsonl").read_text().splitlines()[0])
        for count in (70_000, 700_000):
            with (folder / "rows.jsonl").open("w") as file:
                file.writelines(json.dumps(row | {"question": f"Is it number {n}?"}) + "\n" for n in range(count))
            options = USUAL.omni_options(folder)
            report(f"{count} rows", omni_fit(folder, STEPS, options))
        steps = omni_fit(folder, 500, {"config": "tiny.yaml"}, forced_length=False).steps
        for end in (50, 275, 500):
            seconds = statistics.median(step["step"] for step in steps[end - 25 : end])
            print(f"tiny.yaml at step {end}: {seconds:.3g} s a step, {steps[end - 1]['resident'] / MIB:.0f} MiB")


def report(label: str, result: Result) -> None:
    memory = f"{result.before / MIB:.0f} MiB at the start, {result.added / MIB:.0f} MiB added"
    print(f"{label}: {result.spread()}, start-up {result.start_up:.1f} s, {memory}", flush=True)


if __name__ == "__main__":
    main()
