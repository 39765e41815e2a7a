"""The official client against a real server, over stdio and over HTTP on loopback."""

import asyncio
import pickle
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import uvicorn

from omni.datamodules import PromptDataModule
from omni.datamodules.grading import loop
from omni.datamodules.tools.provider import ToolError
from omni.datamodules.tools.remote import mcp_client
from omni.datamodules.tools.remote.mcp import MCPServer
from omni.modules import OmniError
from tests.datamodules.tools.remote import mcp_server
from tests.datamodules.tools.remote.playing import play, written

COMMAND = [sys.executable, mcp_server.__file__]
OPTIONS = {"command": COMMAND, "env": {"GIVEN": "a ${OMNI_TEST_SECRET}"}}


def run(work):
    return loop.background().run(work)


def begin(server):
    connection = server.connect(None, 0)
    run(connection.reset())
    return connection


def call(connection, tool, **arguments):
    return run(connection.call(tool, arguments)).parts


def process_of(connection):
    return int(call(connection, "process")[0])


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNI_TEST_SECRET", "secret")
        yield MCPServer(**OPTIONS)
    mcp_client.end_all()


@pytest.fixture
def connection(server):
    yield (connection := begin(server))
    run(connection.close())


def test_schemas_are_listed_in_the_form_that_templates_take(server):
    paint = server.schemas([])[0]
    assert (paint["type"], paint["function"]["name"]) == ("function", "paint")
    assert paint["function"]["description"] == "Paint a square."
    assert paint["function"]["parameters"]["required"] == ["color"]


def test_every_kind_of_content_comes_back(connection):
    text, image = pickle.loads(pickle.dumps(call(connection, "paint", color="red")))
    assert (text, image.load().getpixel((0, 0))) == ("Here:", (255, 0, 0))
    sound, text, image = call(connection, "assorted")
    assert (len(sound.samples(8000)), image.load().getpixel((0, 0))) == (800, (0, 0, 255))
    assert text.splitlines() == [
        *("A memo", "More: memo://more", "a,b"),
        "memo://blob: 4 bytes of application/pdf, which cannot be shown",
    ]
    assert call(connection, "structured") == ('{"city": "Köln"}',)
    assert [call(connection, "note", number=number) for number in (3, 4)] == [("3",), ("3\n4",)]


def test_a_refusal_is_the_models_mistake_and_keeps_the_connection(server, connection):
    with pytest.raises(ToolError, match="Choose red or blue"):
        call(connection, "paint", color="green")
    with pytest.raises(ToolError, match="It is negative"):
        call(connection, "note", number=-1)
    later = begin(server)
    assert process_of(later) == process_of(connection)
    run(later.close())


def test_the_server_gets_only_the_variables_that_it_is_given(connection):
    assert call(connection, "variable", name="GIVEN") == ("a secret",)
    assert call(connection, "variable", name="OMNI_TEST_SECRET") == ("unset",)


def test_only_the_listed_tools_can_be_called_and_data_sets_share_the_process(server, connection, monkeypatch):
    monkeypatch.chdir(server._server.folder)
    narrow = MCPServer(**OPTIONS, tools=["process"])
    assert [schema["function"]["name"] for schema in narrow.schemas([])] == ["process"]
    other = begin(narrow)
    assert process_of(other) == process_of(connection)
    with pytest.raises(ToolError, match="no tool 'crash'"):
        call(other, "crash")
    run(other.close())
    with pytest.raises(OmniError, match=r"has no tool `pain`\. It has: paint, note"):
        MCPServer(**OPTIONS, tools=["pain"])


def test_an_episode_looks_at_an_image_from_the_server(server, checkpoint, monkeypatch):
    monkeypatch.chdir(server._server.folder)
    tools = {"name": "mcp", "options": OPTIONS | {"tools": ["paint"]}}
    data = PromptDataModule([{"question": "Paint.", "answer": "red"}], tools=tools, prompts_per_step=1, val_fraction=0)
    scripts = [["</think>" + written("paint", color=color), "</think>red"] for color in ("red", "blue", "green")]
    (red, blue, green, crash), _ = play(
        checkpoint("omni"), data, [*scripts, ["</think>" + written("crash"), "</think>blue"]]
    )
    assert [each.episode.turns[0].results[0].parts[1].load().getpixel((0, 0))[0] for each in (red, blue)] == [255, 0]
    assert "Choose red or blue" in green.episode.turns[0].results[0].parts[0]
    assert [(each.episode.mistakes, each.score.reward) for each in (red, green, crash)] == [(0, 1), (1, 1), (1, 0)]


def test_a_lost_or_stuck_server_is_replaced_for_later_episodes(server):
    first = begin(server)
    beside = begin(server)
    with pytest.raises(OmniError, match=r"mcp_server\.py` failed: Connection closed"):
        call(first, "crash")
    with pytest.raises(OmniError):
        process_of(beside)
    second = begin(server)
    stuck = process_of(second)
    with pytest.raises(TimeoutError):
        run(asyncio.wait_for(second.call("hang", {}), 0.05))
    assert process_of(second) == stuck  # an episode keeps its server, and that server's state
    for connection in (first, beside, second):
        run(connection.close())
    assert not psutil.pid_exists(stuck)


@pytest.mark.slow
def test_each_episode_can_have_a_process_of_its_own():
    server = MCPServer(COMMAND, per_episode=True)
    connections = [begin(server), begin(server)]
    assert [call(each, "note", number=number) for number, each in enumerate(connections)] == [("0",), ("1",)]
    processes = list(map(process_of, connections))
    for connection in connections:
        run(connection.close())
    assert not any(map(psutil.pid_exists, processes))


@pytest.mark.slow
def test_a_server_that_outstays_its_input_ends_with_the_run():
    lingers = f"echo $$ > pid; {' '.join(COMMAND)}; exec sleep 600"
    script = f"from omni.datamodules.tools.remote.mcp import MCPServer; MCPServer(['sh', '-c', {lingers!r}])"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not psutil.pid_exists(int(Path("pid").read_text()))


def test_over_http_a_header_comes_from_the_environment_and_a_lost_server_is_a_fault(monkeypatch):
    monkeypatch.setenv("OMNI_TEST_TOKEN", "secret")
    web = uvicorn.Server(uvicorn.Config(mcp_server.server.streamable_http_app(), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        (thread := threading.Thread(target=web.run, args=([listener],))).start()
        try:
            server = MCPServer(url=url, headers={"Authorization": "Bearer ${OMNI_TEST_TOKEN}"})
            connection = begin(server)
            assert call(connection, "header", name="authorization") == ("Bearer secret",)
            assert call(connection, "paint", color="blue")[1].size() == (32, 32)
            with pytest.raises(OmniError, match="/other cannot be reached: Not Found"):
                MCPServer(url=url.replace("/mcp", "/other"))
            own = MCPServer(url=url, per_episode=True)
            first, second = begin(own), begin(own)
            sessions = [call(each, "header", name="mcp-session-id") for each in (first, second, first)]
            assert sessions[0] == sessions[2] != sessions[1]
            for each in (first, second):
                run(each.close())
        finally:
            web.should_exit = True
            thread.join()
    with pytest.raises(OmniError, match=url):
        call(connection, "process")
    run(connection.close())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "either a `command` or a `url`"),
        ({"command": "x", "url": "http://127.0.0.1"}, "and not both"),
        ({"command": ""}, "a text or a list of words"),
        ({"command": "x 'y"}, "cannot split"),
        ({"command": "x", "tools": []}, "Give a list of names"),
        ({"command": "x", "per_episode": "no"}, "true or false"),
        ({"command": "x", "headers": {"A": "b"}}, "only to a `url`"),
        ({"command": "x", "env": {"A": "${OMNI_TEST_UNSET}"}}, "OMNI_TEST_UNSET} in its `env`, which is not set"),
        ({"command": "./absent"}, "`./absent` cannot be reached: .*No such file"),
        ({"command": "true"}, "`true` cannot be reached: Connection closed. Check that the `command`"),
        ({"command": "sh -c 'cat > /dev/null'", "start_timeout": 0.1}, "within its `start_timeout` of 0.1 s"),
        ({"url": "127.0.0.1:1"}, "http://HOST:PORT/mcp"),
        ({"url": "http://me:secret@127.0.0.1"}, "has a login"),
        ({"url": "http://127.0.0.1", "env": {"A": "b"}}, "only to a `command`"),
        ({"url": "http://127.0.0.1", "headers": {"X-Api-Key": "secret"}}, "`X-Api-Key` written out"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(OmniError, match=complaint) as refusal:
        MCPServer(**options)
    assert "secret" not in str(refusal.value)


def test_without_the_client_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(OmniError, match=r"omni-grpo\[mcp\]"):
        MCPServer(COMMAND)
