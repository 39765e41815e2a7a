"""One test per case. `expected` is NeMo RL's result; `right` replaces it where that is wrong."""

import json
from pathlib import Path

import pytest


def cases(name):
    found = json.loads(Path(__file__).with_name(f"{name}.json").read_text())
    return pytest.mark.parametrize("case", found, ids=[case.get("id") or case["name"] for case in found])


def wanted(case):
    return case["right"] if case.get("reference_wrong") else case["expected"]


def close(value):
    return pytest.approx(value, abs=1e-6, rel=0)
