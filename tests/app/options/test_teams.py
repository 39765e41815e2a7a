"""A shipped recipe's `context_parallel_size` gives way to the run's ranks, and the user's own does not."""

import logging
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.utilities import rank_zero_only

from omni.app.commands import run
from omni.app.options import hardware
from omni.app.options.parser import parse_options

OPTION = "--model.sharding.context_parallel_size"
ONE_NODE = "--config tulu3.yaml --trainer.num_nodes 1"


def size_of(arguments):
    options = parse_options(arguments.split())
    size = options.model.sharding.context_parallel_size
    for text in (options.config_text, options.job_config_text):  # a resume and a SLURM job read these as the user's
        assert yaml.safe_load(text)["model"]["sharding"]["context_parallel_size"] == size
    return size


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        (ONE_NODE, 4),
        (f"{ONE_NODE} --trainer.devices 1", 1),
        (f"{ONE_NODE} --trainer.devices [0,3]", 2),
        (f"{ONE_NODE} --trainer.devices 0,3", 2),
        (f"{ONE_NODE} --trainer.devices auto", 2),
        (f"{ONE_NODE} --trainer.devices -1 --trainer.accelerator cpu", 1),
        ("--config helpsteer3.yaml --trainer.devices 2 --trainer.num_nodes 2", 4),
    ],
)
def test_a_recipe_takes_the_largest_team_that_its_ranks_allow(arguments, size, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "gpu_memories", lambda: [80e9] * 6)
    caplog.set_level(logging.INFO, "omni")
    assert size_of(arguments) == size
    assert (f"context_parallel_size {size}, since the recipe's 4" in caplog.text) == (size != 4)


def test_the_other_ranks_take_the_same_size_without_a_word(monkeypatch, caplog):
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    caplog.set_level(logging.INFO, "omni")
    assert size_of(f"{ONE_NODE} --trainer.devices 2") == 2
    assert "context_parallel_size" not in caplog.text


@pytest.mark.parametrize("own", [f"{OPTION} 4", "--config own.yaml"])
def test_the_users_own_size_stands_even_if_it_is_the_recipes(own):
    Path("own.yaml").write_text("model:\n  sharding:\n    context_parallel_size: 4\n")
    assert size_of(f"{ONE_NODE} --trainer.devices 2 {own}") == 4


def test_a_released_command_that_shrinks_tulu3_to_one_device_still_trains(checkpoint):
    Path("rows.jsonl").write_text("".join(f'{{"question": "Say {n}.", "answer": "{n}"}}\n' for n in range(4)))
    command = f"fit {ONE_NODE} --trainer.devices 1 --trainer.accelerator cpu --trainer.strategy auto --hardware.gpus 0"
    command += f" --model.name_or_path {checkpoint('llama')} --model.policy.context_length 256 --trainer.max_steps 1"
    command += " --data.train rows.jsonl --data.val_fraction 0.25 --data.prompts_per_step 2"
    assert run(command.split()) == 0
    assert len(list(Path("runs").glob("tulu3-*/checkpoints/step-000001.ckpt"))) == 1
