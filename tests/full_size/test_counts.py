"""What `benchmarks/full_size.py` counts for a step of clevr.yaml stays within its budgets."""

import json
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT

BUDGETS = {
    "host_copy_gb": 120,
    "slowest_over_mean": 1.15,
    "elementwise_gb_per_pass": 600,
    "refit_tensors": 500,
    "peak_gb": 76,
}


def test_a_step_of_clevr():
    command = [sys.executable, ROOT / "benchmarks/full_size.py", "clevr.yaml", "--json", "counts.json"]
    subprocess.run(command, check=True, timeout=900)
    counts = json.loads(Path("counts.json").read_text())["clevr.yaml"]
    assert counts.keys() == BUDGETS.keys()
    for name, budget in BUDGETS.items():
        assert budget / 2 < counts[name] <= budget, name  # far less would mean that something is no longer counted
