"""Run folders written directly, for the readers' tests."""

import json
import sys
from pathlib import Path
from unittest import mock

import yaml

from omni.app.main import main


def omni(*arguments):
    with mock.patch.object(sys, "argv", ["omni", *map(str, arguments)]):
        return main()


def stored_run(name="run", config=None, **curves):
    """Each curve is a value per step from 1 on, under its metric's name with `__` for the slash."""
    folder = Path(name)
    (folder / "rollouts").mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"format_version": 1, "method": "grpo", **(config or {})}))
    lines = []
    for step, values in enumerate(zip(*curves.values(), strict=True), 1):
        metrics = {key.replace("__", "/"): value for key, value in zip(curves, values, strict=True)}
        lines.append(json.dumps({"format_version": 1, "step": step, "train/loss": 0.0, **metrics}) + "\n")
    (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


def store_group(folder, step, texts=("yes", "no"), **fields):
    """The first text is the right one."""
    rollouts = [
        {"text": text, "tokens": 3, "reward": float(not index), "correct": not index, "advantage": 0.5 - index}
        for index, text in enumerate(texts)
    ]
    group = {"id": "row 1", "source": "rows", "prompt": "Is it?", "prompt_tokens": 5, "answer": "yes"} | fields
    with (folder / "rollouts" / f"train-{step:06d}.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps({"format_version": 1, "step": step, **group, "rollouts": rollouts}, ensure_ascii=False))
        file.write("\n")
