"""`omni chat`, with its questions on stdin."""

import io
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from omni.app.commands import run
from omni.app.evaluation.chat import session, streaming
from omni.app.evaluation.chat.streaming import Stream
from omni.app.run.terminal import printable
from omni.datamodules.layouts.clevr import Clevr
from omni.datamodules.samples import write_samples
from omni.datamodules.tools.session import ToolSession
from tests import processes
from tests.app.episodes import TOOLS, call, saying
from tests.helpers import picture, read_jsonl, write_jsonl

FIT = "fit --config tiny.yaml --data.train rows.jsonl --data.val rows.jsonl --trainer.max_steps 1"
FIT += " --model.rollout.val_temperature 0 --model.rollout.max_new_tokens 8 --model.optimizer.learning_rate 0.03"
FIT += " --data.prompts_per_step 2 --trainer.default_root_dir run"


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(monkeypatch, capsys):
    """Returns the exit status, stdout and stderr, and keeps each prompt that the model got in `chat.prompts`."""
    sample_replies = session.sample_replies

    def recorded(policy, prompts, *rest):
        talk.prompts += prompts
        return sample_replies(policy, prompts, *rest)

    def talk(arguments, lines="", stdin=io.StringIO):
        capsys.readouterr()
        talk.prompts = []
        monkeypatch.setattr(sys, "stdin", stdin(lines))
        return run(["chat", *shlex.split(arguments)]), *capsys.readouterr()

    monkeypatch.setattr(session, "sample_replies", recorded)
    return talk


def write_rows():
    picture().load().save("a picture.png")
    write_jsonl("rows.jsonl", [{"question": "Which?", "answer": "red", "images": ["a picture.png"]}] * 2)


def validation(step):
    group = read_jsonl(f"run/rollouts/val-{step:06d}.jsonl")[0]
    return group["prompt"], printable(group["rollouts"][0]["text"]) + "\n"


@pytest.mark.parametrize("more", ["", pytest.param("--model.lora.rank 2", marks=pytest.mark.slow)])
def test_a_run_is_asked_and_answers_as_in_its_validation_without_its_data_or_its_cluster(chat, more):
    write_rows()
    Path("mine.py").write_text("def short(response, answer):\n    return -len(response.encode())\n")
    framing = (
        "--data.system_prompt 'Be brief.' --data.prompt_template '{question} One word.' --data.rewards mine.py:short"
    )
    framing += " --model.policy.chat_template_kwargs '{enable_thinking: false}'"
    assert run(shlex.split(f"{FIT} {framing} --model.rollout.stop '[red, blue]' {more}")) == 0
    Path("rows.jsonl").unlink()
    Path("mine.py").unlink()
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["trainer"] |= {"num_nodes": 8, "accelerator": "gpu", "logger": {"class_path": "not_installed.Logger"}}
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    files = {path: path.stat().st_mtime for path in Path("run").rglob("*")}
    assert validation(0) != validation(1)
    for step, flag in ((1, ""), (0, "--step 0")):
        status, out, err = chat(f"run {flag} --image 'a picture.png' Which?")
        assert (status, chat.prompts[0].text, out) == (0, *validation(step))
        assert all(part in err for part in (f"run at step {step}", "'Be brief.'", "One word.", "'red' or 'blue'"))
    assert files == {path: path.stat().st_mtime for path in Path("run").rglob("*")}
    if more:
        assert run(["export", "run", "adapter", "--adapter"]) == 0
        options = "--temperature 0 --max-new-tokens 8 --system 'Be brief.' --image 'a picture.png' 'Which? One word.'"
        assert chat(f"adapter {options}")[1] != chat(f"builtin:tiny-omni {options}")[1]


@pytest.mark.slow
def test_a_sharded_checkpoint_answers_on_one_device(chat):
    write_rows()
    assert processes.omni(f"{FIT} --method sft --trainer.devices 2 --trainer.strategy fsdp", ranks=2) == 0
    assert run(["export", "run", "model", "--float32"]) == 0
    options = "Which? --image 'a picture.png' --temperature 0 --max-new-tokens 8"
    sharded, exported, initial = (chat(f"{model} {options}")[1] for model in ("run", "model", "run --step 0"))
    assert sharded == exported != initial


def test_a_layouts_own_prompt_template_is_found_in_the_logged_prompts(chat, trained_run):
    folder = shutil.copytree(trained_run, Path("run"))
    assert chat("run Why?")[0] == 0
    assert "Reason step by step" not in chat.prompts[0].text
    for file in folder.glob("rollouts/*"):
        write_jsonl(
            file, [row | {"prompt": Clevr.prompt_template.replace("{question}", "A?")} for row in read_jsonl(file)]
        )
    assert chat("run Why?")[0] == 0
    assert Clevr.prompt_template.replace("{question}", "Why?") in chat.prompts[0].text


def test_a_session_keeps_its_turns_and_outlives_its_mistakes(chat):
    write_samples(Path("m"), rounds=1)
    Path("torn.png").write_text("no picture")
    lines = [
        "First?",
        "",
        "/image gone.png",
        "/image torn.png",
        "/image",
        "/imge a",
        "1 2 " * 900,
        "Second, \\",
        "too?",
    ]
    lines += ["/reset", "/help", "/image 'm/00-first.png'", "/video m/00-silent.mp4", "/audio m/00-beeps.wav"]
    lines += ["/video+audio m/00-with-sound.mp4", "//Third?", "/exit", "Never?"]
    status, _, err = chat("builtin:tiny-omni --max-new-tokens 4 --context-length 1500", "\n".join(lines))
    first, second, third = chat.prompts
    assert "First?" in first.text and second.text.index("First?") < second.text.index("Second, \ntoo?")
    assert second.text.count("assistant") == 2
    assert "First?" not in third.text and "/Third?" in third.text and "//" not in third.text
    assert [media.kind for media in third.media] == ["image", "video", "audio", "video", "audio"]
    for message in ("gone.png is no file", "not an image", "needs a file", "/imge is no command", "fills the context"):
        assert message in err
    assert "row" not in err
    assert status == 1  # since the lines were piped


def test_ctrl_c_stops_a_reply_and_keeps_the_session(chat, monkeypatch):
    update = Stream.update
    seen = []

    def interrupted(stream, text):
        update(stream, text)
        seen.append(text)
        if len(seen) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Stream, "update", interrupted)
    status, out, err = chat("builtin:tiny-omni --max-new-tokens 6 --temperature 9 --seed 0", "One?\nTwo?\n", Keyboard)
    assert (status, len(chat.prompts)) == (0, 2)
    assert out.startswith(printable(seen[2]) + "\n")
    assert "One?" in chat.prompts[1].text
    assert "Stopped" in err


@pytest.fixture
def with_tools(trained_run):
    """A run whose data set has tools and an environment, and that lies in another folder than the current one."""
    folder = shutil.copytree(trained_run, Path("elsewhere/run"))
    Path("elsewhere/tools.py").write_text(TOOLS)
    write_jsonl(folder / "origin.jsonl", [{"working_dir": str(Path("elsewhere").absolute()), "run_folder": "run"}])
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["data"]["train"] = {"rows": {"path": "gone.jsonl", "tools": ["zoom", "tools.py:shout"]}}
    config["data"] |= {"environment": "tools.py:Guess", "tool_limits": {"result_characters": 30}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def test_a_runs_tools_answer_its_calls_and_stay_in_the_conversation(chat, with_tools, monkeypatch):
    picture().load().save("a.png")
    look = call("zoom", bbox_2d=[0, 0, 500, 500]) + call("shout", text="hey")
    turns = [look, "<tool_call>{</tool_call>", "Red.", call("shout", text="crash"), *[call("shout", text="a" * 40)] * 3]
    prompts = []
    monkeypatch.setattr(streaming, "TorchEngine", saying(turns, prompts))
    limits = "--context-length 4000 --max-new-tokens 400 --max-turns 3"
    status, out, err = chat(f"{with_tools} --image a.png {limits}", "Which?\nAnd?\nAgain?\n")
    assert out.replace("<think></think>", "").startswith(f"{look}\n<tool_call>{{</tool_call>\nRed.\n")
    for shown in (
        "tools: zoom, shout",
        "tools.py:Guess is left out",
        "call: zoom(bbox_2d=[0, 0, 500, 500])\n  result: [image: ",
        'pixels [0, 0, 48, 32]]\n  call: shout(text="hey")\n  result: HEY\\x1b[2J\n',
        "call: (malformed)\n  result: Error",
        "ended early, since the tool `shout` raised AssertionError",
        "14 more characters are left out",
        "run out of turns. --max-turns allows more",
    ):
        assert shown in err
    assert (status, turns) == (1, [])
    assert Path("calls.txt").read_text().split() == ["hey", "crash", "a" * 40, "a" * 40]
    order = [prompts[-1].index(text) for text in ("Which?", '"hey"', "HEY", "Error", "Red.", "And?", "crash", "Again?")]
    assert order == sorted(order)
    assert prompts[3].count("<img>") == 2  # the picture and its crop


def test_flags_name_other_tools_or_none(chat, with_tools, monkeypatch):
    monkeypatch.setattr(streaming, "TorchEngine", saying(["calculator(6 * 7)", "So."], []))
    Path("elsewhere/tools.py").unlink()
    flags = "--tools calculator --tools [zoom] --tool-format short --max-new-tokens 99"
    assert "result: 42" in chat(f"{with_tools} Why? {flags}")[2]
    assert chat(f"{with_tools} Why? --tools none --max-new-tokens 2")[0] == 0
    assert "zoom" not in chat.prompts[0].text


def test_ctrl_c_during_a_call_closes_its_session_and_keeps_the_conversation(chat, monkeypatch):
    sessions = []

    def interrupted(tool_session, *_):
        sessions.append(tool_session)
        raise KeyboardInterrupt

    prompts = []
    monkeypatch.setattr(streaming, "TorchEngine", saying([call("calculator", expression="1+1"), "Two."], prompts))
    monkeypatch.setattr(ToolSession, "step", interrupted)
    closed = []
    close = ToolSession.close
    monkeypatch.setattr(ToolSession, "close", lambda each: closed.append(each) or close(each))
    assert chat("builtin:tiny-omni --tools calculator", "One?\nTwo?\n", Keyboard)[0] == 0
    assert closed == sessions and len(closed) == 2
    assert prompts[1].index("One?") < prompts[1].index("1+1") < prompts[1].index("Two?")


def test_a_reply_is_written_in_whole_characters_and_without_escapes(capsys):
    data = "a€\x1b[2J😀".encode() + b"\xe2"
    stream = Stream()
    written = []
    for length in range(1, len(data) + 1):
        stream.update(data[:length].decode(errors="replace"))
        written.append(capsys.readouterr().out)
    assert written == ["a", "", "", "€", "\\x1b", "[", "2", "J", "", "", "", "😀", ""]
    stream.finish(data.decode(errors="replace"))
    assert capsys.readouterr().out == "\ufffd\n"


def test_a_model_with_few_positions_gets_a_shorter_context(chat, checkpoint):
    config = shutil.copytree(checkpoint("llama"), Path("short")) / "config.json"
    config.write_text(config.read_text().replace("4096", "24"))
    status, _, err = chat("short Why? --temperature 0")
    assert status == 0
    assert "within 24 tokens" in err and "--context-length allows more" in err


def test_a_seed_repeats_a_reply_to_all_of_stdin(chat):
    first, again, other = (chat(f"builtin:tiny-omni - --max-new-tokens 8 --seed {n}", "a\nb\n")[1] for n in (1, 1, 2))
    assert first == again != other
    assert "a\nb" in chat.prompts[0].text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("RUN --step 5", "no checkpoint of step 5"),
        ("builtin:tiny-omni --step 1", "--step needs a run folder"),
        ("RUN/checkpoints --step 0 --image gone.png", "gone.png is no file"),
        (".", "is not a run folder"),
        ("RUN --image gone.png", "gone.png is no file"),
        ("RUN --top-p 2", "top_p is 2"),
        ("RUN --device nowhere", "--device nowhere cannot be used"),
        ("RUN --prompt-template Hello", "lacks {question}"),
        ("RUN ''", "The question is empty"),
        ("RUN --tools zom", "`--tools none` does without"),
        ("RUN --tools '[zoom'", "is no YAML"),
        ("RUN --max-turns 3", "--max-turns has no effect without tools"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(chat, trained_run, arguments, message):
    status, _, err = chat(arguments.replace("RUN", str(trained_run)))
    assert status == 1
    assert message in err and "Chatting with" not in err


def test_the_help_imports_no_torch():
    code = (
        "import sys\nfrom omni.app.main import main\ntry:\n    main()\nfinally:\n    assert 'torch' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", code, "chat", "--help"], check=True, capture_output=True, text=True)
    assert "--top-p" in shown.stdout
