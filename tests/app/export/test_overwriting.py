"""An export replaces only what Omni wrote."""

import json
import logging
import os
import shutil
import stat
from pathlib import Path

import filelock
import pytest
import torch

from omni.app.commands import run
from omni.modules.distributed.ranks import ALONE
from omni.modules.sharding.store import write_shards
from tests.app.run.accidents import fit, write_inputs
from tests.helpers import read_jsonl

OWN_FILES = {"README.md": "my model card", ".git/HEAD": "main", "evals/a.json": "{}", "model.gguf": "converted"}


def export(command):
    return run(["export", *command.split()])


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def _exported(checkpoint):
    write_inputs(checkpoint("llama"))
    Path("model/README.md").write_text("the card of the base model")
    Path("model/notes.txt").write_text("a file that the next export will not have")
    assert fit("--trainer.max_steps 1 --trainer.limit_val_batches 0") == 0
    assert export("run out") == 0


@pytest.mark.parametrize("has_list", [True, False])
@pytest.mark.usefixtures("_exported")
def test_the_users_files_stay(has_list):
    if not has_list:  # as in the first release
        record = json.loads(Path("out/omni_export.json").read_text())
        Path("out/omni_export.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"files"}}))
    for name, text in OWN_FILES.items():
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text(text)
    Path("out/model.safetensors").write_text("my own weights")
    os.utime("out/omni_export.json", (0, 0))  # they are later, however coarse the clock
    Path("model/notes.txt").unlink()
    Path("link").symlink_to("out")
    assert [export("run link --overwrite"), export("run link --overwrite"), export("run fresh")] == [0, 0, 0]
    assert {name: Path("out", name).read_text() for name in OWN_FILES} == OWN_FILES
    for name, content in contents("fresh").items():
        assert name == "README.md" or Path("out", name).read_bytes() == content
    others = {path.name for path in Path("out").iterdir()} - {*contents("fresh"), ".git", "evals", "model.gguf"}
    assert others == {"model.safetensors.1.kept", *(() if has_list else ["notes.txt"])}
    assert Path("out/model.safetensors.1.kept").read_text() == "my own weights"


@pytest.mark.parametrize("is_of_the_first_release", [False, True])
@pytest.mark.usefixtures("_exported")
def test_a_card_that_nobody_has_edited_follows_the_weights(is_of_the_first_release):
    assert "the card of the base model" not in Path("out/README.md").read_text()
    if is_of_the_first_release:
        Path("out/omni_export.json").write_text("{}")
        shutil.copy("model/README.md", "out")
    assert fit("--trainer.max_steps 2") == 0
    assert export("run out --overwrite") == 0
    measured = read_jsonl("run/metrics.jsonl")[-1]
    row = f"| After step 2 | `rows` | 6 | {measured['val/reward']:.3f} | {measured['val/accuracy']:.3f} |"
    assert row in Path("out/README.md").read_text()


@pytest.mark.parametrize("record", [None, "{}", "damaged"])
@pytest.mark.usefixtures("_exported")
def test_an_edited_file_of_the_model_is_set_aside(capsys, monkeypatch, record):
    if record:
        Path("out/omni_export.json").write_text(record)
    monkeypatch.setattr(logging.getLogger("omni"), "handlers", [])  # the fixture's writes to another stream
    written = Path("out/config.json").read_text()
    Path("out/config.json").write_text("edited")
    assert export("run out --overwrite") == 0
    assert [Path("out", name).read_text() for name in ("config.json", "config.json.1.kept")] == [written, "edited"]
    assert "is now config.json.1.kept" in capsys.readouterr().err


@pytest.mark.usefixtures("_exported")
def test_a_run_never_overwrites_its_own_source(capsys):
    assert fit("--trainer.max_steps 1 --model.name_or_path out --model.lora.rank 2", "second") == 0
    Path("link").symlink_to("out")
    before = contents("out")
    assert [export(f"second {name} --overwrite --float32") for name in ("out", "./out/", "link")] == [1, 1, 1]
    shutil.copytree("out", "copy")
    assert export("second out --overwrite --model.name_or_path copy") == 1
    assert capsys.readouterr().err.count("is the model from which the run began") == 4
    assert contents("out") == before


@pytest.mark.usefixtures("_exported")
def test_what_a_killed_export_has_left_is_removed():
    for scratch in ("empty/.omni-export", "out/.omni-export", ".new.omni-export"):
        Path(scratch, "new").mkdir(parents=True)
        Path(scratch, "new/model.safetensors").touch()
    with filelock.FileLock("out/.omni-export/lock"):
        assert export("run out --overwrite") == 1
    assert [export("run empty"), export("run out --overwrite"), export("run new")] == [0, 0, 0]
    assert not list(Path().rglob("*omni-export"))


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_follow_the_umask(trained_run, umask):
    shutil.copytree(trained_run, "run")
    previous = os.umask(umask)
    try:
        assert export("run out") == 0
        write_shards({"step": torch.ones(1)}, Path("shards"), ALONE)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(Path("out").stat().st_mode) == 0o777 & ~umask
    files = [*Path("out").iterdir(), *Path("shards").iterdir()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o666 & ~umask}
