"""Imports run one way: app, then datamodules and modules, then the types."""

import ast
import configparser

import pytest

from tests.helpers import ROOT

FOLDERS = ("app", "configs", "datamodules", "modules")
WITHOUT_LIGHTNING = ("advantages", "batching", "losses", "schedule", "scoring", "rollout/collector", "policy/policy")
WITHOUT_LIGHTNING += ("conversations", "learner", "objective", "rollout/lookahead", "shaping")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def ours(*paths):
    return {name for path in paths for name in imports(path) if name.split(".")[0] == "omni"}


def test_modules_import_only_modules():
    assert {name.split(".")[1] for name in ours(*ROOT.glob("modules/**/*.py"))} == {"modules"}


def test_datamodules_import_only_the_types_and_the_error():
    foreign = {name for name in ours(*ROOT.glob("datamodules/**/*.py")) if not name.startswith("omni.datamodules")}
    assert foreign == {"omni.modules.types", "omni.modules.errors"}


def test_types_import_nothing_of_ours():
    assert not ours(ROOT / "modules/types/__init__.py")


@pytest.mark.parametrize("name", WITHOUT_LIGHTNING)
def test_the_algorithm_does_not_need_lightning(name):
    assert not [module for module in imports(ROOT / f"modules/{name}.py") if module.startswith("lightning")]


def test_three_files_know_vllm():
    sources = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    importers = {path.name for path in sources if any(name.split(".")[0] == "vllm" for name in imports(path))}
    assert importers == {"vllm_engine.py", "vllm_compat.py", "transfer.py"}


def test_every_package_is_shipped():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = [path.parent.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    assert set(setup["options"]["packages"].split()) == {".".join(("omni", *path.parts)) for path in found}
