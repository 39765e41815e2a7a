"""Scripts and programs written against the release find every name that it had. New ones may be added."""

import importlib
import json
import pkgutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from omni.app.recipes import shipped_recipes
from omni.modules import types
from omni.modules.common.moves import MOVES
from tests.release import interface

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())

# Read from the source of the release: every module, and the parameters of its pure functions and settings classes.
MODULES = json.loads(Path(__file__).with_name("modules.json").read_text())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags_and_options(command):
    assert set(RELEASED["commands"][command]) <= set(interface.flags(command))


def test_the_recipes_keep_their_names():
    assert set(RELEASED["recipes"]) <= set(shipped_recipes())


def positional(parameters):
    before_keywords = parameters[: parameters.index("*")] if "*" in parameters else parameters
    return [parameter.rstrip("=") for parameter in before_keywords]


def required(parameters):
    return {parameter for parameter in parameters if parameter != "*" and not parameter.endswith("=")}


def names(parameters):
    return {parameter.rstrip("=") for parameter in parameters} - {"*"}


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_public_name_takes_every_call_that_it_took(name):
    assert_takes_the_same_calls(RELEASED["signatures"][name], interface.signatures()[name])


@pytest.mark.parametrize("name", MODULES["signatures"])
def test_a_pure_function_or_settings_class_does_so_under_its_old_path(name):
    assert_takes_the_same_calls(MODULES["signatures"][name].split(), interface.parameters(pkgutil.resolve_name(name)))


def test_every_module_path_still_imports_and_gives_no_second_copy():
    for path in MODULES["paths"]:
        module = importlib.import_module(path)
        assert module.__name__ == f"omni.{MOVES.get(path.removeprefix('omni.'), path.removeprefix('omni.'))}"
        assert sys.modules[module.__name__] is module


@pytest.mark.parametrize("path", ["omni.app.token_guard", "omni.datamodules.grading.answers", "omni.modules.schedule"])
def test_an_old_path_works_as_a_programs_first_import(path):
    subprocess.run([sys.executable, "-c", f"import {path}; {path}.__name__"], check=True)


def assert_takes_the_same_calls(released, current):
    assert names(released) <= names(current)
    assert positional(current)[: len(positional(released))] == positional(released)
    assert required(current) <= required(released)


def test_paths_that_users_have_pasted_or_stored_still_import():
    """`omni serve --dry-run` printed the first two. A config.yaml holds a strategy's class path as it was typed."""
    for path in (
        "omni.modules.rollout.server.worker.Extension",
        "omni.app.token_guard.TokenGuard",
        "omni.modules.sharding.strategy.FSDP2Strategy",
        "omni.modules.sharding.zero.ZeROStrategy",
        "omni.app.main.main",
        "omni.app.export.export",
        "omni.datamodules.media.ImageFile",
        "omni.datamodules.layouts.clips.both_colors",
        "omni.datamodules.samples.write_samples",
    ):
        assert callable(pkgutil.resolve_name(path))


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Prompt", "id messages answer images environment"),
        ("Message", "role parts"),
        ("Group", "prompt encoded rollouts"),
        ("Encoded", "text is_media __len__"),
        ("Rollout", "text logprobs score"),
        ("Score", "reward correct parts error"),
        ("Sample", "advantage"),
    ],
)
def test_what_callbacks_and_notebooks_read_is_still_there(kind, attributes):
    found = getattr(types, kind)
    assert set(attributes.split()) <= {*dir(found), *(field.name for field in fields(found))}


def test_a_step_keeps_its_attributes():
    assert {"groups", "seconds"} <= set(dir(types.Step(None, 1)))
