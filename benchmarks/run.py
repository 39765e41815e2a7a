"""Omni beside TRL, each in a process of its own, one after the other."""

import argparse
import json
import tempfile
from pathlib import Path

import async_rewards
from floor import matmul_rate
from measuring import HERE, Result, omni_fit, python, timed
from workloads import BUILDERS, WORKLOADS, Workload, write_rows

ASYNC_REWARDS = "async-rewards"  # a measurement of Omni alone
PHASES = ("encode", "generate", "grade", "score", "update")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*WORKLOADS, ASYNC_REWARDS]
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"Of {', '.join(names)}. Default: all.")
    parser.add_argument("--steps", type=int, default=3, help="Timed steps, after one to warm up.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write the ratios here too.")
    options = parser.parse_args()
    if set(options.workloads) - set(names) or options.steps < 1:
        parser.error(f"choose workloads from {', '.join(names)}, and at least one step")
    results = {}
    for name in options.workloads or names:
        results[name] = async_rewards.measure() if name == ASYNC_REWARDS else compare(name, options.steps)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2) + "\n")


def compare(name: str, steps: int) -> dict[str, float]:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_rows(workload, steps + 1, folder)
        if against_plain := workload.model in BUILDERS:
            python(HERE / BUILDERS[workload.model], folder / "model")
        options = workload.omni_options(folder)
        rate = matmul_rate()
        ours = omni_fit(folder, steps, options, forced_length=workload.forced_length, counts_flops=True)
        rate = max(rate, matmul_rate())  # a shared machine's rate drifts
        if against_plain:
            other = omni_fit(folder, steps, options | {"model.policy.share_prompts": "never"})
        else:
            other = timed(folder, HERE / "with_trl.py", name, folder, steps + 1)
    floor = ours.flops / rate
    ratios = {
        "speedup": speedup(workload, ours, other),
        "memory_ratio": ours.peak / other.peak,
        "floor_ratio": (ours.median() if workload.forced_length else ours.mean()) / floor,
    }
    print(f"\n{name}")
    print(f"  Omni        {describe(ours)}")
    print(f"  {'plain path' if against_plain else 'TRL':<12}{describe(other)}")
    print(f"  floor       {floor:.3g} s, for {ours.flops / 1e9:.0f} GFLOP at {rate / 1e9:.0f} GFLOP/s")
    print("  " + ", ".join(f"{key} {value:.2f}" for key, value in ratios.items()), flush=True)
    return ratios


def speedup(workload: Workload, ours: Result, other: Result) -> float:
    if not workload.forced_length:
        return other.per_token() / ours.per_token()
    phase = "update" if workload.model in BUILDERS else "step"
    return other.median(phase) / ours.median(phase)


def describe(result: Result) -> str:
    phases = [f"{phase} {result.median(phase):.3g}" for phase in PHASES if phase in result.steps[0]]
    totals = [result.spread(), f"{1000 * result.per_token():.3g} ms a token", f"{result.peak / 2**30:.2f} GiB"]
    return ", ".join([*totals, f"start-up {result.start_up:.0f} s", *phases])


if __name__ == "__main__":
    main()
