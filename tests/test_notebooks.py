"""The notebooks run, on the public names alone."""

import re

import nbclient
import nbformat
import pytest

import omni.datamodules
import omni.modules
from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_no_outputs_and_imports_only_public_names(path):
    public = {"omni.modules": omni.modules.__all__, "omni.datamodules": [*omni.datamodules.__all__, "rewards"]}
    for cell in nbformat.read(path, 4).cells:
        assert not cell.get("outputs")
        assert "import omni" not in cell.source
        for module, names in re.findall(r"^from (omni\S*) import (.*)", cell.source, re.MULTILINE):
            assert set(names.split(", ")) <= set(public[module])


@pytest.mark.slow
def test_the_notebooks_run(monkeypatch):
    """In one kernel, emptied in between, which saves importing torch again.

    The first needs a model of the hub, and `make test-installation` runs it.
    """
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("IPYTHONDIR", "ipython")
    monkeypatch.setenv("JUPYTER_DATA_DIR", "jupyter")  # where a user's own `python3` kernel would be found
    books = [nbformat.read(path, 4).cells for path in NOTEBOOKS[1:]]
    cells = [cell for book in books for cell in (nbformat.v4.new_code_cell("%reset -f"), *book)]
    for number, cell in enumerate(cells):
        cell.id = str(number)
    nbclient.execute(nbformat.v4.new_notebook(cells=cells), timeout=900)

    outputs = [[output for cell in book for output in cell.get("outputs", ())] for book in books]
    assert [sum("image/png" in output.get("data", ()) for output in shown) for shown in outputs] == [2, 2, 2]
    data, step, run = ("".join(output.get("text", "") for output in shown) for shown in outputs)
    assert re.search(r"1\.00  correct: True .*'near_miss': 1\.0", data)
    before, after = map(float, re.search(r"First three steps: (\S+)\. Last three: (\S+)\.", step).groups())
    assert after > before
    assert re.search(r"(right|wrong) to (right|wrong): \d+", run)
    assert "advantage +" in run
