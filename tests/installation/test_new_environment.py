"""Omni as users install it: without the checkout, and with only the packages that it asks for."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[2]  # as in tests.helpers, which would import torch
# The tests have a cache folder of their own, in which uv would download torch again.
UV_CACHE = os.environ.get("UV_CACHE_DIR", Path.home() / ".cache/uv")
UV = Path(sys.executable).with_name("uv")
SOURCES = ("app", "configs", "datamodules", "modules", "setup.cfg", "pyproject.toml", "README.md", ".gitignore")
CHECK = """
import importlib.util, omni.modules, peft, sys, torch
assert omni.modules.__file__.startswith(sys.prefix)
assert not importlib.util.find_spec("vllm") and not importlib.util.find_spec("trl")

loaded = peft.AutoPeftModelForCausalLM.from_pretrained("sums-adapter", dtype=torch.float32)
ids = module.family.tokenizer("What is 3 + 4? It is 7.", return_tensors="pt").input_ids
trained = module.policy.model(ids).logits.log_softmax(-1)
torch.testing.assert_close(loaded(ids).logits.log_softmax(-1), trained, atol=1e-4, rtol=0)
with loaded.disable_adapter():
    assert (loaded(ids).logits.log_softmax(-1) - trained).abs().max() > 0.01
"""


def run(*command):
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


def repository():
    """A repository of the working tree, so that changes count before they are committed."""
    folder = Path("repository").absolute()
    folder.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--message=Everything"]):
        run(*git, *command)
    return folder


def wheel():
    run(UV, "build", "--python", sys.executable, "--out-dir", "dist", repository())  # by way of a source archive
    (file,) = Path("dist").glob("*.whl")
    return file


def git_url():
    return f"git+{repository().as_uri()}"


@pytest.fixture(scope="module")
def bytecode(tmp_path_factory):
    """A cache of bytecode that starts with this environment's. Python compiles anew where a source is another file."""
    cache = tmp_path_factory.getbasetemp() / "bytecode"
    for kind in ("stdlib", "purelib"):
        own, new = sysconfig.get_path(kind), sysconfig.get_path(kind, vars={"base": cache.with_name("new")})
        for folder in Path(own).rglob("__pycache__"):
            mirror = cache / new.lstrip("/") / folder.parent.relative_to(own)
            mirror.mkdir(parents=True, exist_ok=True)
            for file in folder.glob(f"*.{sys.implementation.cache_tag}.pyc"):
                (mirror / file.name).symlink_to(file)
    return cache


@pytest.fixture
def new(bytecode, monkeypatch):
    """Where to make an environment. Each has the same path, so the libraries' bytecode of the first serves the next."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(bytecode))
    yield bytecode.with_name("new")
    shutil.rmtree(bytecode.with_name("new"))


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_first_notebook_saves_the_policy_that_it_has_trained(package, new, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(UV_CACHE))
    run(UV, "venv", "--python", sys.executable, new)
    run(UV, "pip", "install", "--python", new / "bin/python", "--constraint", ROOT / "constraints.txt", package())
    cells = nbformat.read(ROOT / "notebooks/0-train-and-save.ipynb", 4).cells
    script = "\n\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert "max_steps=10" in script
    Path("script.py").write_text(script.replace("max_steps=10", "max_steps=1, limit_val_batches=0") + CHECK)

    assert "step 1/1" in run(new / "bin/python", "script.py")
    assert Path("sums-adapter/adapter_model.safetensors").is_file()
    assert "gsm8k" in run(new / "bin/omni", "fit", "--config", "gsm8k.yaml", "--print_config")
