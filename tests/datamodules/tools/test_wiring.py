"""From `data.tools` and `data.environment` to prompts, and through a step of training."""

import json
import pickle
import shlex
import threading
from pathlib import Path

import datasets
import pytest
import yaml

from omni.app.options.parser import parse_options
from omni.app.options.reading import check_options, read_options
from omni.app.run.origin import with_paths
from omni.app.slurm.cluster import Cluster
from omni.app.slurm.mounts import local_paths
from omni.datamodules import DatasetSettings, PromptDataModule
from omni.datamodules.splits.summary import summary, warnings
from omni.datamodules.tools.settings import as_tools
from omni.modules import OmniError, RolloutSettings
from tests.datamodules.tools.playing import add, call, names, step, texts
from tests.datamodules.tools.test_environments import Counter, game
from tests.helpers import Recorder, picture, quiet_trainer, write_jsonl
from tests.modules.rollout.episodes.scripts import ScriptedGRPO

ROW = {"question": "1 + 1?", "answer": "2"}
GAME = game(("Done.", 1, True))


class Guess:
    def reset(self, target):
        return f"Guess {target}."

    def get_reward(self):
        return 1


def listing(*tools):
    return ROW | {"tools": json.dumps([{"type": "function", "function": {"name": name}} for name in tools])}


def first(rows=(ROW,), **options):
    return next(PromptDataModule(rows if isinstance(rows, str) else list(rows), val_fraction=0, **options).prompts())


def shown(prompt):
    return names(prompt.template_kwargs.get("tools", ()))


def read(flags):
    return read_options(["--config", "tiny.yaml", *shlex.split(flags)], "fit", (), None)


def test_each_data_set_has_the_runs_tools_or_its_own():
    train = {
        "plain": DatasetSettings([ROW], tools=[], environment=""),
        "usual": "builtin:colors",
        "again": [ROW],
        "own": DatasetSettings([ROW], tools="calculator", environment=GAME),
    }
    data = PromptDataModule(train, tools=[add], environment=Counter)
    plain, usual, again, own = (data.open("train", name).draw(0) for name in train)
    assert (plain.toolbox, plain.template_kwargs) == (None, {})
    assert shown(usual) == ["add", "increment", "read"]
    assert usual.toolbox is again.toolbox
    assert shown(own) == ["calculator"]


def test_a_rows_list_selects_the_tools_that_are_shown_and_run():
    prompt = first([listing("calculator")], tools=[add, "calculator"])
    assert prompt.template_kwargs["tools"] == prompt.toolbox.schemas()[1:]
    session = prompt.toolbox.open(prompt, 0)
    session.reset()()
    assert texts(step(session, call("add", a=1))) == ["Error: There is no tool `add`. The tools are: calculator."]
    assert first([listing("calculator")]).toolbox is None


def test_a_row_may_list_mere_names_where_the_run_has_tools():
    rows = [ROW | {"tools": cell} for cell in (["calculator"], '["add"]', [], listing("add")["tools"])]
    data = PromptDataModule(rows, tools=[add, "calculator"], val_fraction=0)
    assert list(map(shown, data.prompts())) == [["calculator"], ["add"], ["add", "calculator"], ["add"]]
    carpenter = [ROW | {"tools": ["hammer"]}]
    assert shown(first(carpenter)) == []
    assert shown(first(carpenter, tools=add, columns={"unused": "tools"})) == ["add"]
    with pytest.raises(OmniError, match="lists the tool `hammer`"):
        first(carpenter, tools=add)


def test_supervised_training_takes_gyms_rows_with_tools(monkeypatch):
    monkeypatch.setattr("omni.datamodules.tables.table.CACHED_FROM_ROWS", 0)
    request = {"input": [{"role": "user", "content": "1 + 1?"}], "tools": [{"type": "function", "name": "f"}]}
    path = write_jsonl("rows.jsonl", [{"responses_create_params": request, "expected_answer": "2"}])
    with pytest.raises(OmniError, match="resources server"):
        first(path)
    data = PromptDataModule(path, val_fraction=0)
    data.runs_tools = False
    assert shown(next(data.prompts())) == ["f"]


VERL = {"prompt": [{"role": "user", "content": "1 + 1?"}], "reward_model": {"ground_truth": "2"}}


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([VERL | {"agent_name": "tool_agent"}], {}, "`agent_name` says that the rows are meant for verl's tools"),
        ([VERL | {"extra_info": {"tools_kwargs": {"f": 1}}}], {}, "`extra_info` says"),
        ([VERL | {"extra_info": {"tools_kwargs": {"f": 1}}}], {"tools": add}, None),
        ([ROW | {"environment": name} for name in "a" * 30 + "b"], {"environment": Counter}, "all rows are played in"),
        ([ROW | {"environment": "a"}] * 2, {"environment": Counter}, None),
    ],
)
def test_columns_that_choose_tools_elsewhere_are_pointed_out(rows, options, words):
    found = list(warnings(PromptDataModule(rows, **options).open("train", "train")))
    assert [words in text for text in found] == ([True] if words else [])


def test_the_summary_names_the_tools_and_the_columns_of_reset():
    source = PromptDataModule([ROW | {"target": 1}], tools=add, environment=Guess).open("train", "train")
    lines = list(summary([source], [], False))
    assert lines[-5:-2] == ["  Columns for the environment: target", "  Environment: Guess", "  Tools: add"]


@pytest.mark.parametrize("other", [None, GAME, Counter])
def test_the_held_out_rows_outlast_the_environment(other):
    def held(environment, state=None):
        rows = [ROW | {"target": n, "level": n % 3} for n in range(40)]
        data = PromptDataModule(rows, environment=environment, val_fraction=0.25)
        if state:
            data.follow(json.loads(json.dumps(state)))
        return {prompt.row["target"] for prompt in data.prompts("validation")}, data.state_dict()

    targets, state = held(Guess)
    again, later = held(other, state)
    assert len(targets) > 3 and again == targets == held(None, later)[0]
    del state["held_out"]["setup_columns"]
    assert held(Guess, state)[0] == targets


def test_a_listed_tool_that_nothing_runs_is_a_fault_of_the_row_but_not_in_supervised_training(monkeypatch):
    monkeypatch.setattr("omni.datamodules.tables.table.CACHED_FROM_ROWS", 0)
    flags = ["--config", "tiny.yaml", "--data.train", write_jsonl("rows.jsonl", [listing("calculator", "zoom")])]

    def prompt(*more):
        return next(parse_options([*flags, "--data.tools", *more]).data.prompts())

    assert shown(prompt("[zoom, calculator]")) == ["calculator", "zoom"]
    assert shown(prompt("zoom", "--method", "sft")) == ["calculator", "zoom"]
    with pytest.raises(OmniError, match=r"lists the tool `calculator`, which nothing runs.*Add a function"):
        prompt("zoom")


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        (None, [("environment", 1)]),
        ({"name": "format", "weight": 0.2}, [("format", 0.2), ("environment", 1)]),
        ({"name": "environment", "weight": 3}, [("environment", 3)]),
    ],
)
def test_an_environments_reward_is_never_dropped_and_needs_no_answer(rewards, expected):
    prompt = first([{"question": "Play."}], environment=GAME, rewards=rewards)
    assert [(part.name, part.weight) for part in prompt.environment.parts] == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": add, "rewards": "environment"}, "no environment that gives a reward"),
        ({"environment": Guess}, "takes `target` in its `reset`, which is not a column"),
        ({"rows": "builtin:blank", "tools": add}, "Set data.environment"),
        ({"rows": "builtin:blank", "environment": type("Mute", (), {"reset": lambda self: "Go."})}, "Add `get_reward`"),
        ({"rows": "builtin:blank", "environment": GAME, "rewards": "final_answer"}, "rewards that need no answer"),
    ],
)
def test_data_that_does_not_suit_the_environment_is_refused(options, words):
    with pytest.raises(OmniError, match=words):
        first(**options)


@pytest.mark.parametrize("asked", [{}, {"question": "Play.", "image_id": "17"}])
def test_rows_that_only_set_up_the_environment_are_tasks_of_their_own(asked):
    data = PromptDataModule([asked | {"target": n} for n in range(40)], environment=Guess, val_fraction=0.25)
    train, held = ({prompt.row["target"] for prompt in data.prompts(split)} for split in ("train", "validation"))
    assert len(held) > 3 and train == set(range(40)) - held
    assert not list(warnings(data.stream.sources[0]))
    prompt = next(data.prompts())
    assert texts(prompt.toolbox.open(prompt, 0).reset()()) == [f"Guess {prompt.row['target']}."]


def test_an_environment_may_pose_all_tasks_but_a_prompt_may_not_stay_empty():
    posed, empty = (first("builtin:blank", environment=game(None, opening)) for opening in ("Go.", None))
    assert texts(posed.toolbox.open(posed, 0).reset()()) == ["Go."]
    assert "the row has no question" in empty.toolbox.open(empty, 0).reset()().fault


@pytest.mark.parametrize("roles", [["user"], ["system"], ["system", "user"]])
def test_a_conversation_may_leave_its_user_turn_to_reset(roles):
    messages = [{"role": role, "content": "Play." if role == "system" else ""} for role in roles]
    prompt = first([{"prompt": messages}], environment=GAME)
    expected = [("system", ("Play.",))] * ("system" in roles) + [("user", ())]
    assert [(message.role, message.parts) for message in prompt.messages] == expected


def test_reset_gets_an_embedded_image_as_pixels():
    prompt = first([ROW | {"image": picture().load()}], environment=Counter)
    session = prompt.toolbox.open(prompt, 0)
    session.reset()()
    assert session.environment.row["image"].tobytes() == picture().load().tobytes()


def test_a_data_module_with_tools_from_a_file_can_be_pickled():
    Path("own.py").write_text("def ping() -> str:\n 'Ping.'\n return 'pong'")
    data = PromptDataModule(datasets.Dataset.from_list([ROW]), tools=["own.py", add], environment=Counter)
    data.setup("fit")
    stored = pickle.dumps(data)
    assert b"own_" not in stored  # the file's module, which no other process could import
    prompt = next(pickle.loads(stored).prompts())
    session = prompt.toolbox.open(prompt, 0)
    session.reset()()
    assert texts(step(session, call("ping"), call("add", a=1))) == ["pong", "2"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--data.tools+ own.py:f", ["zoom", "own.py:f"]),
        ("--data.tools '[watch, calculator]'", ["watch", "calculator"]),
        ("--data.tools '{name: f, options: {a: 1}}' --data.tools '[{name: g}]'", ["g"]),
        (
            "--data.tools=own.py:f --data.tools+ '{name: g, options: {a: 1}}'",
            ["own.py:f", {"name": "g", "options": {"a": 1}}],
        ),
        ("--data.tools '[]'", None),
        ("--data.tools null", None),
    ],
)
def test_flags_replace_extend_or_switch_off_a_recipes_tools(flags, expected):
    Path("tools.yaml").write_text("data: {tools: zoom}\nmodel: {rollout: {max_turns: 3}}")
    config, parser, *_ = read(f"--config tools.yaml {flags}")
    assert as_tools(yaml.safe_load(parser.text(config))["data"]["tools"]) == as_tools(expected)


def test_another_environment_inherits_no_options_and_a_flag_sets_a_typed_one():
    Path("game.yaml").write_text("data: {environment: {name: a.py, options: {size: 3}}}")
    config = read("--config game.yaml --data.environment b.py --data.environment.options.rounds 4").config
    assert config.data.environment.as_dict() == {"name": "b.py", "options": {"rounds": 4}}


@pytest.mark.parametrize("key", ["model.rollout.max_turns", "data.tool_limits.timeout"])
def test_limits_without_any_tools_are_refused(key):
    with pytest.raises(OmniError, match=f"{key} has no effect"):
        check_options(["--config", "tiny.yaml", f"--{key}", "3"], "fit")
    read(f"--{key} 3 --data.train '{{a: {{path: x, tools: zoom}}}}'")


def test_carry_over_is_refused_before_the_model_loads():
    flags = "--config tiny.yaml --model.name_or_path missing --data.tools zoom --model.rollout.carry_over 0.5"
    with pytest.raises(OmniError, match="carry_over cannot be combined"):
        parse_options(flags.split())


def test_a_moved_run_and_a_container_find_the_files_of_tools(tmp_path):
    def config(at):
        servers = [
            {"name": "mcp", "options": {"command": words}} for words in (f"python -u {at}s.py", ["uv", f"{at}s.py"])
        ]
        entries = {"tools": ["zoom", f"{at}a.py:f", f"{at}b.py", *servers], "environment": {"name": f"{at}c.py:Game"}}
        return {"data": entries | {"train": {"x": entries | {"tools": f"{at}a.py:f"}}}}

    assert with_paths(config(""), lambda path: f"/new/{path}") == config("/new/")
    for name in ("a.py", "s.py"):
        (tmp_path / name[0]).mkdir()
        (tmp_path / name[0] / name).touch()
    data = {"tools": ["a/a.py:f", {"name": "mcp", "options": {"command": "python s/s.py"}}]}
    assert set(local_paths(Cluster(), yaml.safe_dump({"data": data}))) == {tmp_path / "a", tmp_path / "s"}


def test_a_step_ends_although_calls_never_do_and_every_session_is_closed(checkpoint):
    """One rollout always calls, one always sends bad arguments, one meets a tool that hangs, and one answers."""
    release = threading.Event()
    instances = []

    class Endless(Counter):
        def reset(self):
            super().reset()
            instances.append(self)

    def hang() -> str:
        """Never return."""
        release.wait()

    def calling(name, **arguments):
        return [f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"]

    data = PromptDataModule([ROW], prompts_per_step=1, tools=hang, environment=Endless, tool_limits={"timeout": 0.5})
    module = ScriptedGRPO(checkpoint("llama"), rollout=RolloutSettings(group_size=4, max_new_tokens=512, max_turns=3))
    module.scripts = [calling("increment", by=2), calling("increment", by="x"), calling("hang"), ["2"]]
    recorder = Recorder()
    quiet_trainer(max_steps=1, callbacks=[recorder]).fit(module, datamodule=data)
    release.set()
    [group] = recorder.steps[0].groups
    episodes = [rollout.episode for rollout in group.rollouts]
    assert [episode.ending for episode in episodes] == ["max_turns", "max_turns", "timeout", "answer"]
    assert [episode.mistakes for episode in episodes] == [0, 2, 0, 0]
    assert [rollout.score.reward for rollout in group.rollouts] == [0.4, 0, 0, 0]
    assert [bool(rollout.score.error) for rollout in group.rollouts] == [False, False, True, False]
    assert [instance.events for instance in instances] == [["closed"]] * 4
