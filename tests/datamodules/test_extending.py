"""docs/extending.md, followed to the letter."""

import re
import sys
from pathlib import Path

from omni.app.commands import run
from tests.helpers import ROOT, read_jsonl


def test_the_manuals_own_example_trains(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    page = (ROOT / "docs/extending.md").read_text()
    for name, content in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(content)
    commands = re.findall(r"^omni (fit .*tiny.yaml.*)$", page, re.MULTILINE)
    assert len(commands) == 1
    assert run([*commands[0].split(), "--model.engine", "torch"]) == 0
    steps = [line for line in read_jsonl("runs/try/metrics.jsonl") if "train/reward" in line]
    assert [(line["step"], line["train/grader_error_fraction"]) for line in steps] == [(1, 0), (2, 0)]
    assert all(line["train/grad_norm"] > 0 for line in steps)
    groups = [line for file in Path("runs/try/rollouts").rglob("*.jsonl") for line in read_jsonl(file)]
    assert {name for group in groups for name in group["rollouts"][0]["reward_parts"]} == {"close_enough", "Brevity"}
