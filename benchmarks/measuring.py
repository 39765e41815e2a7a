"""What a timed process records, and how the scripts start one."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(HERE),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],  # TRL refuses several
    "THP_MEM_ALLOC_ENABLE": "1",  # the `omni` command sets it, and TRL gains from it too
}


class Clock:
    """Inside the timed process. A step lasts from the end of the one before, so nothing between steps is missed."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.started = time.time()
        self.before = resident_bytes()
        self._peak_before = peak_bytes()
        reset_peak()
        self._last = time.perf_counter()

    def end_step(self, **phases: float) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.steps.append(phases | {"step": now - self._last, "resident": resident_bytes()})
        self._last = now

    def write(self, folder: Path, peak: int, **more: float) -> None:
        values = {"steps": self.steps, "started": self.started, "before": self.before}
        values |= {"peak": max(peak, self._peak_before), "added": peak - self.before}
        (folder / "result.json").write_text(json.dumps(values | more))


def resident_bytes() -> int:
    """Of the GPU where one is in use, here and below."""
    if torch.cuda.is_initialized():
        return torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # Unlike `getrusage`, this does not start at the parent's peak.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def reset_peak() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


@dataclass(frozen=True)
class Result:
    steps: list[dict[str, float]]  # without the first, which warms up
    start_up: float  # seconds until the first began
    before: int  # bytes at that moment
    added: int  # by the steps, at their peak
    peak: int  # start-up included
    flops: float = 0

    def median(self, phase: str = "step") -> float:
        return statistics.median(step[phase] for step in self.steps)

    def mean(self) -> float:
        return statistics.mean(step["step"] for step in self.steps)

    def per_token(self) -> float:
        """Seconds for each generated token, over all timed steps."""
        return sum(step["step"] for step in self.steps) / sum(step["tokens"] for step in self.steps)

    def spread(self, phase: str = "step") -> str:
        seconds = [step[phase] for step in self.steps]
        return f"{self.median(phase):.3g} s ({min(seconds):.3g} to {max(seconds):.3g})"


def python(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=ENVIRONMENT)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def timed(folder: Path, *arguments: object) -> Result:
    """Runs a script that leaves its `Clock` in `folder`."""
    launched = time.time()
    python(*arguments)
    found = json.loads((folder / "result.json").read_text())
    return Result(found.pop("steps")[1:], found.pop("started") - launched, **found)


def as_flags(options: dict[str, Any]) -> list[str]:
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in options.items()]


def omni_fit(folder: Path, steps: int, options: dict[str, Any], **probe: bool) -> Result:
    """The real command, with its logs, but without validation and checkpoints."""
    callback = {"class_path": "probe.Probe", "init_args": {"folder": str(folder), **probe}}
    trainer = {
        "trainer.max_steps": steps + 1,
        "trainer.default_root_dir": str(folder / f"run-{time.time_ns()}"),
        "trainer.callbacks": [callback],
        "trainer.enable_checkpointing": False,
        "trainer.limit_val_batches": 0,
    }
    return timed(folder, "-m", "omni.app.main", "fit", *as_flags(options | trainer))
