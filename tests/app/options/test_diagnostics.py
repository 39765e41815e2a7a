"""Recipes and flags as people write them."""

from functools import partial
from pathlib import Path

import pytest

from omni.app.commands import run
from omni.app.options.flags import make_parser
from omni.app.options.parser import parse_options
from omni.app.options.recipes import shipped_recipes
from omni.modules import OmniError
from tests.datamodules.samples import write


@pytest.fixture(scope="module")
def complaint():
    parser = make_parser()

    def complain(*arguments):
        with pytest.raises(OmniError) as caught:
            parser.read(["--model.name_or_path", "some/model", *arguments])
        return str(caught.value)

    return complain


@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("model.rollout.groupsize", "4", "model.rollout.group_size"),
        ("model.learning_rate", "1e-6", "model.optimizer.learning_rate"),
        ("trianer.max_steps", "4", "trainer.max_steps"),
        ("data.train", "{a: {pth: a.csv}}", "data.train.a.path"),
        ("data.val", "{a: {path: a.csv, rewards: [{name: format, wieght: 1}]}}", "data.val.a.rewards.weight"),
        ("data.rewards", "[{name: format}, {name: geo3k, option: {format_score: 0}}]", "data.rewards.options"),
    ],
)
def test_a_mistyped_key_suggests_the_right_one(complaint, key, value, meant):
    assert complaint(f"--{key}", value).endswith(f"Did you mean `--{meant}`?")
    write("mine.yaml", "".join(f"{{{part}: " for part in key.split(".")) + value + "}" * len(key.split(".")))
    line = complaint("--config", "mine.yaml")
    assert line.startswith("mine.yaml: ")
    assert line.endswith(f"Did you mean `{meant}`?")


def test_a_key_like_no_other_gets_those_of_its_group(capsys):
    assert run(["fit", "--config", "tiny.yaml", "--model.lora.colour=red"]) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: `--model.lora.colour` is not an option. `model.lora` has: rank, alpha, targets")
    assert error.count("\n") == 1


def test_a_wrong_value_is_not_taken_for_a_wrong_key(complaint):
    recipes = [word for path in shipped_recipes().values() for word in ("--config", str(path))]
    free = ["--model.vllm.engine_kwargs.seed", "1", "--data.rewards+", "{name: a, options: {any: 1}}"]
    message = complaint("--model.rollout.group_size", "many", *recipes, *free)
    assert "many" in message
    assert "not an option" not in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("model:\n\tengine: torch", "line 2 is not valid YAML.*spaces"),
        ("data:\n  train: a\n val: b", "line 3 is not valid YAML"),
        ('data:\n  train: "C:\\Users\\a.csv"', "line 2 is not valid YAML.*single quotes"),
        ('data:\n  train: "rows\\train.csv"', "line 2 has the path.*single quotes"),
        ("data: {train: a}\ndata: {val: b}", "line 2 repeats `data`"),
        ("data: {train: a}".encode("utf-16"), "line 1 is not UTF-8"),
        ("data:\n  train:\xa0a\n  val: b", "line 3 is not valid YAML.*Line 2 has a no-break space"),
        ("data.train = a", "holds no settings"),
    ],
)
def test_a_recipe_that_cannot_be_read_is_explained(complaint, content, expected):
    start, _, end = expected.partition(".*")
    line = complaint("--config", str(write("mine.yaml", content)))
    assert line.startswith(f"mine.yaml {start}")
    assert end in line


def test_a_recipe_from_windows():
    write("rows/train.csv", "question,answer\nOne?,1\n")
    lines = ["data:", r"  train: rows\train.csv", "trainer:", r"  default_root_dir: runs\a", "model:"]
    write("recipes/mine.yaml", "\ufeff" + "\r\n".join([*lines, "  optimizer: {learning_rate: 1e-6}", ""]))
    options = parse_options(["--config", "tiny.yaml", "--config", r"recipes\mine.yaml"])
    assert (options.folder.path, options.model.optimizer.learning_rate) == (Path("runs/a"), 1e-6)
    assert [(prompt.source, prompt.answer) for prompt in options.data.prompts()] == [("train", "1")]


def test_a_number_with_a_leading_zero_is_not_read_as_octal(complaint):
    write("mine.yaml", "seed_everything: 007\ntrainer:\n  max_steps: 010\n")
    assert "line 3 has 010, which YAML reads as 8. Write 10" in complaint("--config", "mine.yaml")


def test_a_locale_that_cannot_read_the_recipe_is_named(complaint, monkeypatch):
    monkeypatch.setattr("jsonargparse._paths.open", partial(open, encoding="ascii"), raising=False)
    write("mine.yaml", "seed_everything: 1  # Größe\n")
    assert "Set PYTHONUTF8=1" in complaint("--config", "mine.yaml")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--data.shuffle", "maybe"], "data.shuffle takes true or false, not `maybe`."),
        (["--model.optimizer.schedule", "cosin"], "`constant` or `cosine`, not `cosin`. Did you mean `cosine`?"),
        (["--model.lora.targets", "q_proj"], "not `q_proj`. Write a list in brackets"),
        (["--model.rollout", "{group_size: x}"], "model.rollout.group_size takes a whole number, not `x`."),
        (["--model", "some/model"], "Did you mean `--model.name_or_path`?"),
        (["--data.rewards", "[{name: a, weight: x}]"], "data.rewards: `weight`: Expected a number"),
        (["--acceptance", "[{metric: a, above: x}]"], "`above`: Expected a number"),
        (["--trainer.logger", "wandb"], "Did you mean `WandbLogger`?"),
        (["--trainer.logger.project", "a"], "Name the class first"),
        (["--trainer.logger", "WandbLogger", "--trainer.logger.projct", "a"], "no argument `projct`"),
        (["--trainer.callbacks", "lightning.pytorch.loggers.CSVLogger"], "takes a subclass of the `Callback`"),
    ],
)
def test_a_wrong_value_is_one_line(arguments, expected):
    with pytest.raises(OmniError) as caught:
        parse_options(["--model.name_or_path", "some/model", *arguments])
    (line,) = str(caught.value).splitlines()
    assert expected in line
