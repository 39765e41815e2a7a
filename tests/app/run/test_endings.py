"""Starts that fail for a class of the user's, and runs that a callback ends."""

import importlib.util
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from omni.app.commands import run
from omni.modules import GRPO
from tests.app.run.accidents import fit, steps_saved


class Enough(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True


class NeedsPackage(Callback):
    def __init__(self):
        import a_plotting_package  # noqa: F401


@pytest.mark.parametrize(
    ("options", "package"),
    [
        ("--trainer.logger WandbLogger", "wandb"),
        ("--trainer.logger+=CSVLogger --trainer.logger.save_dir logs --trainer.logger+=MLFlowLogger", "mlflow"),
        ("--trainer.logger lightning.pytorch.loggers.CometLogger", "comet-ml"),
        ("--trainer.logger a_tracker.Logger", "a_tracker"),
        ("--trainer.profiler a_profiler.Profiler", "a_profiler"),
        (f"--trainer.callbacks {__name__}.NeedsPackage", "a_plotting_package"),
        ("--trainer.precision transformer-engine", "transformer_engine"),
    ],
)
def test_a_missing_package_is_one_line_before_the_model_loads(capsys, monkeypatch, options, package):
    assert importlib.util.find_spec(package.replace("-", "_")) is None
    monkeypatch.setattr(GRPO, "configure_model", lambda _: pytest.fail("the model was loaded"))
    assert run(["fit", "--config", "tiny.yaml", *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"pip install {package}" in line.replace("'", "")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_a_failed_start_removes_the_folders_of_its_logger_and_no_others(capsys, logger):
    options = f"fit --config tiny.yaml --data.train gone.csv --trainer.logger {logger} --trainer.logger.save_dir"
    assert run([*options.split(), "logs/a"]) == 1
    assert "gone.csv does not exist" in capsys.readouterr().err
    assert not list(Path().iterdir())

    earlier = Path("lightning_logs/version_0/notes.txt")
    earlier.parent.mkdir(parents=True)
    earlier.touch()
    for version in ("null", "0"):
        assert run([*options.split(), ".", "--trainer.logger.version", version]) == 1
        assert earlier.exists()
        assert [path.name for path in Path().glob("*/*")] == ["version_0"]


@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            "--trainer.callbacks EarlyStopping --trainer.callbacks.monitor val/reward --trainer.callbacks.mode max "
            "--trainer.callbacks.stopping_threshold -1",
            "EarlyStopping: Stopping threshold reached: val/reward",
        ),
        (f"--trainer.callbacks {__name__}.Enough", "The callback Enough has set"),
    ],
)
def test_a_run_that_a_callback_ends_says_why(capsys, options, reason):
    assert fit(f"--trainer.max_steps 3 --trainer.val_check_interval 1 {options}") == 0
    printed = capsys.readouterr().out
    assert f"Stopped early at step 1 of 3. {reason}" in printed
    assert "Finished" not in printed
    assert steps_saved() == [1]


@pytest.mark.usefixtures("inputs")
def test_a_stop_at_the_last_step_is_no_early_one_and_a_used_up_time_limit_is_named(capsys):
    assert fit(f"--trainer.max_steps 1 --trainer.callbacks {__name__}.Enough") == 0
    assert "Finished at step 1." in capsys.readouterr().out
    assert fit("--trainer.max_steps 3 --trainer.max_time 00:00:00:00") == 0
    printed = capsys.readouterr().out
    assert "Stopped early at step 1 of 3." in printed
    assert "trainer.max_time" in printed


@pytest.mark.usefixtures("inputs")
def test_early_stopping_on_a_metric_that_the_run_lacks_ends_without_a_traceback(capsys):
    assert fit("--trainer.max_steps 1 --trainer.callbacks EarlyStopping --trainer.callbacks.monitor val_loss") == 1
    assert "`val/reward`" in capsys.readouterr().err.partition("error: ")[2]
