"""`omni accept`, and the recipes' thresholds."""

from pathlib import Path

import pytest

from omni.app.commands import run
from omni.app.options.parser import parse_options
from tests.app.stored_runs import omni, stored_run

FALLING = [1.9] + [1.6] * 48


@pytest.mark.parametrize(
    ("recipe", "curves", "statuses"),
    [
        ("clevr.yaml", {"train__reward": [0.1, 0.51, 0.2]}, ["met"]),
        ("clevr.yaml", {"train__reward": [0.1] * 9}, ["pending"]),
        ("mmpr.yaml", {"train__reward": [0.1] * 9 + [0.6]}, ["met"]),
        ("mmpr.yaml", {"train__reward": [0.5] * 10 + [0.9]}, ["missed"]),
        ("mmpr.yaml", {"train__other": [1] * 10}, ["missed"]),
        ("tulu3.yaml", {"train__loss": [*FALLING, 1.4]}, ["met", "met"]),
        ("tulu3.yaml", {"train__loss": [*FALLING, 1.6, 1.0]}, ["met", "missed"]),
        ("tulu3.yaml", {"train__loss": [2.1, 1.0]}, ["missed", "pending"]),
        ("helpsteer3.yaml", {"train__token_mult_prob_error": [1.02] * 60}, ["met"]),
        ("helpsteer3.yaml", {"train__token_mult_prob_error": [1.02] * 9}, ["pending"]),
        ("helpsteer3.yaml", {"train__token_mult_prob_error": [1.02, 1.2, 1.02]}, ["missed"]),
        ("helpsteer3.yaml", {"train__token_mult_prob_error": [1.02] * 59 + [None]}, ["missed"]),
    ],
)
def test_a_run_against_a_recipe(capsys, recipe, curves, statuses):
    folder = stored_run(config={"trainer": {"max_steps": 60}}, **curves)
    assert omni("accept", folder, "--config", recipe) == (0 if set(statuses) == {"met"} else 1)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[:-1]] == statuses


def test_a_run_keeps_its_recipes_thresholds_and_tiny_clears_them(capsys):
    folder = stored_run(train__reward=[0.7])
    for overlay, status in (([], 0), (["--config", "tiny.yaml"], 1)):
        (folder / "config.yaml").write_text(parse_options(["-c", "clevr.yaml", *overlay]).config_text)
        assert omni("accept", folder) == status
    assert "states no thresholds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{metric: train/reward, above: 1e-3}]", "met      train/reward above 0.001"),
        ("[{metric: train/rewrad, above: 0}]", "did you mean train/reward?"),
        ("[{metric: train/reward}]", "`above`, `below`"),
        ("[{metric: train/reward, above: 1, below: 0}]", "room between"),
        ("[{metric: train/reward, above: 0, at_step: 1, within_steps: 2}]", "`at_step` or `within_steps`"),
        ("[{metric: train/reward, over: 0}]", "with the keys metric, above"),
        ("{train/reward: 0.5}", "must be a list"),
        ("[{", "not valid YAML"),
    ],
)
def test_thresholds_as_people_write_them(capsys, text, message):
    Path("mine.yaml").write_text(f"acceptance: {text}")
    status = omni("accept", stored_run(train__reward=[0.7]), "--config", "mine.yaml")
    assert message in "".join(capsys.readouterr())
    assert status == (not message.startswith("met"))


def test_fit_refuses_a_threshold_without_a_bound(capsys):
    assert run(["fit", "--config", "tiny.yaml", "--acceptance", "[{metric: train/reward}]"]) == 1
    assert "give train/reward `above`" in capsys.readouterr().err
