"""The manual is true: its commands and examples run, and its links, options and Python names exist."""

import pkgutil
import re
import runpy
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import lightning.pytorch
import pytest
import torch
import yaml

from omni.app.main import main
from omni.app.options.parser import parse_options
from omni.modules import GRPO, Step
from tests.helpers import ROOT, load_policy, picture, read_jsonl

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
README = PAGES["README.md"]
SMALL = "--config tiny.yaml --data.prompts_per_step 2 --model.rollout.group_size 2 --model.rollout.max_new_tokens 2"
# These need GPUs, a server, data from the hub, or minutes. Other tests cover them; here their options are only read.
ELSEWHERE = re.compile(r"--config (clevr|mmpr|gsm8k|video-long)\.yaml|--model\.engine|--data\.environment http|360M")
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
    shutil.copytree(folder / "my-export", folder / "my-teacher")
    for name in ("FIRST", "SECOND"):
        assert omni("eval", f"{folder}/RUN", "--out", f"{folder}/evals/{name}") == 0
    write_rows(folder)
    return folder


def write_rows(folder):
    """The README's rows.csv, and its pictures."""
    (folder / "pictures").mkdir()
    for number in range(20):
        picture(number).load().save(folder / f"pictures/{number:04d}.png")
    rows = "".join(f"How many shapes are there?,3,pictures/{number:04d}.png\n" for number in range(20))
    (folder / "rows.csv").write_text(f"question,answer,images\n{rows}")


def assert_options_take_effect(options):
    """As written, without the tiny model: they pass every check of the settings, and no flag is overridden."""
    own = shlex.split(re.sub(r" --(cluster|export) \S+", "", shlex.join(options)))
    config = yaml.safe_load(parse_options(own).job_config_text)
    for flag, value in zip(own[::2], own[1::2], strict=True):
        if flag != "--config":
            found = config
            for key in flag.removeprefix("--").split("."):
                found = found[key]
            assert found in (value, yaml.safe_load(value), {"name": value, "options": {}}), flag


def run_documented(line, model=None):
    """Runs one line of a page, on a tiny model and for one step."""
    program, command, *options = shlex.split(line)
    if program == "python":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", options)
            runpy.run_module(options[0], run_name="__main__")
        return
    runs_elsewhere = command != "accept" and ELSEWHERE.search(line)
    if runs_elsewhere or command == "fit":
        assert_options_take_effect(options)
    if runs_elsewhere:
        return
    if command in ("fit", "check"):
        # tiny.yaml names a model, so one that the line names must come again.
        if model is None and "--model.name_or_path" in options:
            model = options[options.index("--model.name_or_path") + 1]
        options += SMALL.split() + (["--model.name_or_path", model] if model else [])
    if command == "fit":
        options += ["--trainer.max_steps", "1", "--data.max_val_prompts", "1"]
    if "--samples" in options:
        options += ["--model.rollout.max_new_tokens", "2"]
    misses_on_purpose = command == "accept" and "--config" in options  # the tiny run is no CLEVR run
    assert omni(command, *options) == misses_on_purpose, line
    shutil.rmtree("OUT", ignore_errors=True)


def is_own_data(line):
    return "runs/mine" in line or "rows.csv" in line


def test_the_readmes_run_ends_in_an_export_that_answers_as_the_run_does(checkpoint, capsys):
    write_rows(Path.cwd())
    for line in commands(README):
        if is_own_data(line):
            run_documented(line, model=checkpoint("idefics"))
    assert Path("runs/mine/report.html").is_file()
    Path("shown.csv").write_text(blocks(README, "csv")[0])
    assert (
        omni("eval", "runs/mine", "--data.val", "shown.csv", "--max-new-tokens=8", "--temperature=0", "--out=shown")
        == 0
    )
    ((rollout,),) = (row["rollouts"] for row in read_jsonl("shown/predictions.jsonl"))

    (code,) = blocks(README, "python")
    # A random model also picks media tokens, which Omni bans, and it never stops.
    limits = {"max_new_tokens": 8, "suppress_tokens": list(load_policy("my-model").banned_ids)}
    capsys.readouterr()
    exec(code.replace("(text=chat,", f"(text=chat, generate_kwargs={limits},"), {})
    assert capsys.readouterr().out.strip() == rollout["text"].strip() != ""


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if commands(page)])
def test_the_commands_of_a_page(examples, name):
    shutil.copytree(examples, Path.cwd(), dirs_exist_ok=True)
    for line in commands(PAGES[name]):
        if PAGES[name] is not README or not is_own_data(line):  # those have the test above
            run_documented(line)


class LatestValidation(lightning.pytorch.Callback):
    """Keeps the verdict of each rollout of the latest validation."""

    def __init__(self):
        self.verdicts = []

    def on_validation_start(self, trainer, module):
        self.verdicts = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.verdicts += [rollout.score.correct for group in batch.groups for rollout in group.rollouts]


def test_the_python_example_trains_and_prints_its_last_accuracy(capsys, monkeypatch):
    validation = LatestValidation()
    monkeypatch.setattr(lightning.pytorch, "Trainer", partial(lightning.pytorch.Trainer, callbacks=[validation]))
    (code,) = blocks(PAGES["python.md"], "python")
    names = {}
    exec(code, names)
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(fmean(validation.verdicts))
    assert names["module"].global_step == 3
    assert not torch.equal(names["module"].policy.head.weight, load_policy("builtin:tiny-omni").head.weight)


def public_names():
    """The tables of python.md, as names by module or class. A row without an owner has that of the row above."""
    found = {}
    owner = None
    for first, second in re.findall(r"^\| (?:`(omni\S+)` )?\| (`.*?) \|", PAGES["python.md"].read_text(), re.MULTILINE):
        owner = first or owner
        found.setdefault(owner, set()).update(re.findall(r"`(\w+)`", second))
    return found


@pytest.mark.parametrize("path", public_names())
def test_the_public_names_exist(path):
    owner = pkgutil.resolve_name(path)
    if owner is GRPO:
        owner = GRPO("builtin:tiny-omni")
    elif owner is Step:
        owner = Step(None, 1)
    declared = {name for base in getattr(owner, "__mro__", ()) for name in vars(base).get("__annotations__", ())}
    declared |= set(dir(type(owner)))  # a property may have no value until a trainer has run
    assert [name for name in public_names()[path] if name not in declared and not hasattr(owner, name)] == []


@pytest.mark.parametrize("package", ["omni.modules", "omni.datamodules", "omni.datamodules.rewards"])
def test_the_manual_lists_exactly_what_a_package_exports(package):
    assert public_names()[package] == set(pkgutil.resolve_name(package).__all__)


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs/generate_options.py"))


def test_the_option_reference_is_up_to_date(generator):
    assert PAGES["options.md"].read_text() == generator["page"](), "Run: python docs/generate_options.py"


def test_the_options_that_the_pages_name_exist(generator):
    options = {option.dest for option in generator["fit_options"]()}
    groups = {option.rpartition(".")[0] for option in options}
    for name, page in PAGES.items():
        if name == "migration-options.md":  # it names other tools' options, and has a test of its own
            continue
        named = re.findall(r"(?:`|--)((?:model|data|trainer|checkpoint|log|hardware)\.[a-z_.]*\w)", page.read_text())
        # Below data.train come the names of a user's data sets, and below trainer.logger the arguments of its class.
        keys = {re.sub(r"^(data\.train|trainer\.logger)\..*", r"\1", key) for key in named}
        keys -= {"trainer.pt", "trainer.should_stop"}  # a file, and an attribute in Python
        assert keys - options - groups == set(), name


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if heading else []
        assert not heading or heading in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
