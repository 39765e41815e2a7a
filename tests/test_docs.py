"""The manual's commands run, in the order of their page, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from omni.app.cli import ResolvedOptions
from omni.app.main import main
from tests.helpers import ROOT, picture

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SMALL = "--config tiny.yaml --data.prompts_per_step 2 --model.rollout.group_size 2 --model.rollout.max_new_tokens 2"
# These need GPUs, a server, data from the hub, or minutes. Other tests cover them; here their options are only read.
ELSEWHERE = re.compile(r"--config (clevr|mmpr)\.yaml|--model\.engine")
PASSED_OVER = re.compile(r"MMInstruction|estimates\.yaml|omni (serve|doctor)")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "bash") for line in block.replace("\\\n", " ").splitlines())
    found = (re.search(r"\b(omni|python -m) .*", line.partition(" #")[0]) for line in lines)
    return [match[0] for match in found if match and not PASSED_OVER.search(match[0])]


def omni(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["omni", *arguments])
        return main()


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """What the pages take for granted."""
    folder = tmp_path_factory.mktemp("examples")
    options = f"fit {SMALL} --data.max_val_prompts 2 --trainer.default_root_dir {folder}/RUN"
    assert omni(*options.split(), "--acceptance", "[{metric: train/token_mult_prob_error, below: 1.1}]") == 0
    for name in ("RUN", "A", "B"):
        shutil.copytree(folder / "RUN", folder / "runs" / name)
    assert omni("export", f"{folder}/RUN", f"{folder}/my-export") == 0
    for name in ("FIRST", "SECOND"):
        assert omni("eval", f"{folder}/RUN", "--out", f"{folder}/evals/{name}") == 0
    (folder / "pictures").mkdir()
    for number in range(20):
        picture(number).load().save(folder / f"pictures/{number:04d}.png")
    rows = "".join(f"How many shapes are there?,3,pictures/{number:04d}.png\n" for number in range(20))
    (folder / "rows.csv").write_text(f"question,answer,images\n{rows}")
    return folder


def run_documented(line, monkeypatch):
    program, command, *options = shlex.split(line)
    if program == "python":
        monkeypatch.setattr(sys, "argv", options)
        runpy.run_module(options[0], run_name="__main__")
    elif command != "accept" and ELSEWHERE.search(line):
        own = re.sub(r" --(cluster|export) \S+", "", shlex.join(options))
        assert ResolvedOptions(shlex.split(own), run=False).module
    else:
        options += SMALL.split() if command in ("fit", "check") else []
        options += ["--trainer.max_steps", "1", "--data.max_val_prompts", "1"] if command == "fit" else []
        options += ["--model.rollout.max_new_tokens", "2"] if "--samples" in options else []
        misses_on_purpose = command == "accept" and "--config" in options  # the tiny run is no CLEVR run
        assert omni(command, *options) == misses_on_purpose, line
        shutil.rmtree("OUT", ignore_errors=True)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if commands(page)])
def test_the_commands_of_a_page(examples, monkeypatch, name):
    shutil.copytree(examples, Path.cwd(), dirs_exist_ok=True)
    for line in commands(PAGES[name]):
        run_documented(line, monkeypatch)


def test_the_python_example(capsys):
    (code,) = blocks(PAGES["configuration.md"], "python")
    exec(code, {})
    assert 0 <= float(capsys.readouterr().out.split()[-1]) <= 1


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if heading else []
        assert not heading or heading in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
