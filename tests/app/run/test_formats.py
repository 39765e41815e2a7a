"""Each kind of stored file has a version of its own."""

import shutil
from pathlib import Path

import pytest

from omni.app.commands import run
from omni.app.report import page
from omni.app.run import formats
from omni.modules import OmniError
from tests.helpers import read_jsonl, write_jsonl
from tests.release.runs import STORED

RUN = "runs/asynchronous"


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def set_version(path, version):
    write_jsonl(path, [record | {"format_version": version} for record in read_jsonl(path)])


def test_a_raised_version_still_reads_earlier_files_and_leaves_other_kinds_alone(monkeypatch):
    set_version(f"{RUN}/rollouts/train-000002.jsonl", 2)
    with pytest.raises(OmniError, match=r"train-000002\.jsonl has format version 2.*Upgrade Omni"):
        page.main([RUN])
    monkeypatch.setattr(formats, "ROLLOUTS", formats.Format(2))
    assert page.main([RUN]) == 0
    set_version(f"{RUN}/metrics.jsonl", 2)
    with pytest.raises(OmniError, match=r"metrics\.jsonl has format version 2"):
        page.main([RUN])


@pytest.mark.parametrize(("version", "complaint"), [(2, "Upgrade Omni"), ("one", "no Omni writes")])
def test_predictions_of_an_unknown_version_are_refused(capsys, version, complaint):
    set_version("evaluation/predictions.jsonl", version)
    assert run(["eval", "evaluation"]) == 1
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", [f"export {RUN} out", f"fit --config small.yaml --trainer.default_root_dir {RUN}", f"eval {RUN}"]
)
def test_the_run_of_a_newer_omni_is_left_as_it_is(capsys, command):
    config = Path(RUN, "config.yaml")
    newer = config.read_text().replace("format_version: 1", "format_version: 2")
    config.write_text(newer)
    assert run(command.split()) == 1
    assert "config.yaml has format version 2" in capsys.readouterr().err
    assert config.read_text() == newer
