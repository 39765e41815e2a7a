"""The same command finds its run again, whatever has been added since the release."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from omni.app.commands import run
from omni.app.fit import fit
from omni.app.options.automatic import precision
from omni.app.options.flags import make_parser
from omni.app.options.parser import parse_options
from omni.app.run.rollout_log import LogSettings
from tests.release.runs import RUNS, STORED

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())["default_folders"]
EXPECTED = json.loads((STORED / "expected.json").read_text())
RETUNED = ("--config demo.yaml", "--config clevr-small.yaml")  # they learn differently now, so they start anew
SINGLE = Path(EXPECTED["single-file"]["folder"])
# As the release named them.
CLEVR_WITHOUT_CACHING = "runs/clevr-764561"
SMALL_IN_BF16 = "runs/small-450486"
BY_CLASS = "runs/tiny-98e287"


def folder(options):
    return parse_options(options.split()).folder.path


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("options", [options for options in RELEASED if options not in RETUNED])
def test_a_shipped_recipe_keeps_its_folder(options):
    assert folder(options) == Path(RELEASED[options])


def test_the_rate_of_the_lora_overlay_moves_no_run():
    Path("own.yaml").write_text("model:\n  name_or_path: m\n  optimizer:\n    learning_rate: 2e-4\n")
    released = {
        "--config own.yaml --config lora.yaml": "runs/own-lora-a321f1",
        "--config lora.yaml --model.name_or_path m": "runs/lora-e536f9",
    }
    for options, path in released.items():
        assert folder(options) == Path(path)
        assert parse_options(options.split()).model.optimizer.learning_rate == 1e-5


def test_a_strategy_that_is_given_by_its_class_keeps_its_folder():
    assert folder("--config tiny.yaml --trainer.strategy omni.modules.ZeROStrategy") == Path(BY_CLASS)


@pytest.mark.parametrize("name", [name for name in RUNS if "default_root_dir" not in RUNS[name].options])
def test_a_stored_run_is_found_by_its_command(stored, name):
    assert folder(RUNS[name].options) == Path(EXPECTED[name]["folder"])


def test_a_new_option_moves_a_run_only_when_it_is_set(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class WithMore(LogSettings):
        colour: bool = False

    monkeypatch.setattr("omni.app.options.flags.LogSettings", WithMore)
    monkeypatch.setattr("omni.app.options.reading.make_parser", make_parser.__wrapped__)  # past the tests' cache
    released = Path(RELEASED["--config tiny.yaml"])
    assert folder("--config tiny.yaml") == released
    assert folder("--config tiny.yaml --log.colour false") == released
    assert folder("--config tiny.yaml --log.colour true") != released


def test_a_run_is_found_although_a_reward_and_the_trainer_have_gained_arguments(stored):
    config = yaml.safe_load((SINGLE / "config.yaml").read_text())
    del config["data"]["rewards"][0]["timeout"]
    del config["trainer"]["model_registry"]
    older = SINGLE.rename("runs/small-000000")
    (older / "config.yaml").write_text(yaml.safe_dump(config))
    Path("runs/small-ffffff").mkdir()
    Path("runs/small-ffffff/config.yaml").write_text("{ damaged")
    assert folder(RUNS["single-file"].options) == older
    assert folder(RUNS["single-file"].options + ' --data.rewards [{"name":"format"}]') != older


@pytest.mark.parametrize(
    ("options", "spelled_out"),
    [
        ("--model.name_or_path m", "--trainer.precision 32-true --log.preview_mib 256 --hardware.check_memory false"),
        ("--model.name_or_path m --trainer.accelerator gpu", "--trainer.precision bf16-mixed"),
        ("--config video-async.yaml", "--model.vllm.prefix_caching false --trainer.precision bf16-mixed"),
    ],
)
def test_spelling_out_a_default_names_the_same_folder(options, spelled_out):
    assert folder(f"{options} {spelled_out}") == folder(options)


def test_runs_that_the_release_kept_apart_stay_apart(stored):
    for path in (RELEASED["--config clevr.yaml"], CLEVR_WITHOUT_CACHING, SMALL_IN_BF16):
        Path(path).mkdir()
    assert folder("--config clevr.yaml") == Path(RELEASED["--config clevr.yaml"])
    assert folder("--config clevr.yaml --model.vllm.prefix_caching false") == Path(CLEVR_WITHOUT_CACHING)
    assert folder(RUNS["single-file"].options + " --trainer.precision bf16-mixed") == Path(SMALL_IN_BF16)


def test_on_a_gpu_a_released_run_stays_in_float32_and_bf16_starts_another(stored, monkeypatch):
    monkeypatch.setattr(precision, "default_precision", lambda accelerator, needs_gpus: "bf16-mixed")
    options = RUNS["single-file"].options
    assert folder(f"{options} --trainer.precision bf16-mixed") == Path(SMALL_IN_BF16)
    checkpoint = SINGLE / "checkpoints" / "step-000002.ckpt"
    for arguments in (f"--config {SINGLE}/config.yaml", f"--config small.yaml --ckpt_path {checkpoint}"):
        assert parse_options(arguments.split(), "validate").build_trainer().precision == "32-true"
    assert fit(parse_options(options.split(), "fit")).precision == "32-true"
    assert (SINGLE / "checkpoints" / "step-000003.ckpt").exists()
    assert yaml.safe_load((SINGLE / "config.yaml").read_text())["trainer"]["precision"] == "32-true"
    assert parse_options(["--config", "small.yaml"], "validate").build_trainer().precision == "bf16-mixed"


def test_a_retuned_recipe_starts_anew_and_says_how_to_continue_the_old_run(stored, capsys):
    for other in set(Path("runs").iterdir()) - {SINGLE}:
        shutil.rmtree(other)
    Path("small.yaml").write_text(Path("small.yaml").read_text().replace("learning_rate: 0.01", "learning_rate: 0.02"))
    assert run(f"fit {RUNS['single-file'].options} --trainer.max_steps 1".split()) == 0
    (advice,) = (line for line in capsys.readouterr().err.splitlines() if "other settings" in line)
    assert run(advice.partition(": omni ")[2].split()) == 0
    assert f"Resuming the run in {SINGLE} from step 2" in capsys.readouterr().err
