"""Help, --print_config and mistakes are answered without the libraries whose import takes many seconds."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from omni.app.commands import COMMANDS, run
from omni.app.options.advice.help import MAIN_OPTIONS
from omni.app.options.flags import make_parser
from omni.app.options.parser import parse_options

IN_TURN = """
import contextlib, io, json, shlex, sys
from omni.app.main import main
answers = {}
for line in sys.argv[1:]:
    sys.argv = ["omni", *shlex.split(line)]
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
    heavy = sorted({"torch", "lightning", "transformers", "datasets"} & set(sys.modules))
    answers[line] = (status, text.getvalue(), heavy)
print(json.dumps(answers))
"""
# Each line, with its exit status and some of its answer.
LINES = {
    "--help": (0, "--model.rollout.group_size"),
    **{f"{name} --help": (0, f"usage: omni {name}") for name in COMMANDS},
    "fit --help-all": (0, "--model.loss.dual_clip"),
    "fit --data.rewards.help": (0, "--data.rewards.weight"),
    "fit --config mixture.yaml --trainer.strategy ddp --trainer.logger false --print_config": (0, "strategy: ddp"),
    "fit --config run/config.yaml --print_config": (0, "default_root_dir: run"),
    "fit": (1, "No model is named"),
    "fit --config clever.yaml": (1, "clevr.yaml"),
    "fit --config typo.yaml": (1, "Did you mean `model.rollout.group_size`?"),
    "fit --config logged.yaml --num_generations 4": (1, "Did you mean `--model.rollout.group_size`?"),
    "fit --config tiny.yaml --model.rollout.group_size many": (1, "takes a whole number, not `many`"),
    "fit --config tiny.yaml --model.rollout.group_size 1": (1, "at least 2"),
    "fit --config tiny.yaml --data.rewards mine.py:f --data.val_fraction 2": (1, "data.val_fraction is 2"),
    "fit --config tiny.yaml --data.train '{a: {path: a, weight: x}}'": (1, "has a wrong key or value"),
    "fit --config tiny.yaml --model.loss.force_on_policy true": (1, "rollouts_per_update"),
    "fit --config tiny.yaml --trainer.strategy dpp": (1, "not `dpp`"),
    "fit --config tiny.yaml --trainer.devices many": (1, "not `many`"),
    "validate --config tiny.yaml --verbos false": (1, "Did you mean `--verbose`?"),
    "plan --config tiny.yaml --model.engine sglang": (1, "`auto`, `vllm`, `torch` or `server`"),
    "prepare --config tiny.yaml --data.trian a": (1, "Did you mean `--data.train`?"),
    "check --config tiny.yaml --engine --data.trian a": (1, "Did you mean `--data.train`?"),
    "eval lr=1 --samples 2 --data.vall a": (1, "error: `--data.vall` is not an option. Did you mean `--data.val`?"),
    "serve --config tiny.yaml --prot 1": (1, "`--prot` is not an option"),
    "slurm --cluster c.yaml --config tiny.yaml --trainer.nnodes 2": (1, "Did you mean `--trainer.num_nodes`?"),
    "export run out --flaot32": (2, "--flaot32"),
}


def page(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        run(arguments)
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_these_need_no_heavy_import_and_write_nothing():
    Path("typo.yaml").write_text("model: {rollout: {groupsize: 4}}")
    Path("logged.yaml").write_text("trainer: {logger: {class_path: WandbLogger, init_args: {project: a}}}")
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/config.yaml").write_text(parse_options(["-c", "tiny.yaml", "--trainer.default_root_dir=run"]).config_text)
    before = set(Path().rglob("*"))
    result = subprocess.run([sys.executable, "-c", IN_TURN, *LINES], capture_output=True, text=True, check=True)
    for line, (status, text, heavy) in json.loads(result.stdout).items():
        assert (status, heavy) == (LINES[line][0], []), line
        assert LINES[line][1] in text, line
    assert set(Path().rglob("*")) == before


def test_a_recipe_in_a_pipe_is_not_used_up_by_the_early_check(capsys):
    reading, writing = os.pipe()
    os.write(writing, b"model: {name_or_path: piped}\ntrainer: {profiler: SimpleProfiler}")
    os.close(writing)
    with pytest.raises(SystemExit):
        run(["fit", "--config", f"/dev/fd/{reading}", "--print_config"], checks_first=True)
    os.close(reading)
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"]["name_or_path"] == "piped"
    assert config["trainer"]["profiler"]["class_path"].endswith("SimpleProfiler")


@pytest.mark.parametrize(("columns", "most_lines"), [(100, 48), (80, 80)])
def test_the_help_fits_two_screens(capsys, monkeypatch, columns, most_lines):
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = page(capsys, "fit", "--help").splitlines()
    assert len(lines) <= most_lines
    assert max(map(len, lines)) <= columns
    assert any("--model.name_or_path" in line for line in lines[:10])


def test_the_help_gives_the_defaults_that_a_run_gets(capsys):
    text = page(capsys, "fit", "--config", "demo.yaml", "-h")
    config = yaml.safe_load(parse_options(["--model.name_or_path", "m"]).config_text)
    for key in (key for key, option in MAIN_OPTIONS.items() if not option.unset):
        value = config
        for name in key.split("."):
            value = value[name]
        shown = re.search(rf"--{key} .*?\[(.*?)\]", text, re.DOTALL)[1]
        assert type(value)(shown) == value, key


def test_the_rest_of_the_help_is_one_flag_away(capsys):
    def listed(*arguments):
        return set(re.findall(r"^  --([\w.]+)(?:,|$)", page(capsys, *arguments), re.MULTILINE))

    options = set(make_parser("fit").options())
    assert listed("fit", "--help-all") == options
    assert listed("fit", "--help", "lora") == {key for key in options if key.startswith("model.lora.")}
    assert listed("fit", "--help=data") == {key for key in options if key.startswith("data.")}
    assert "Refused: use `model.optimizer.rollouts_per_update`" in page(capsys, "fit", "-h", "accumulate-grad-batches")
    assert run(["fit", "--help", "num_generations"]) == 1
    assert "--model.rollout.group_size" in capsys.readouterr().err
