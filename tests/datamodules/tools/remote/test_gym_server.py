"""Episodes on a NeMo Gym resources server: a mock, and the real one if OMNI_TEST_GYM_PYTHON names its Python."""

import json
import os
import socket
import subprocess
import urllib.request
import uuid
from pathlib import Path

import pytest
from aiohttp import web

from omni.datamodules import PromptDataModule
from omni.datamodules.grading import loop
from omni.datamodules.tools.provider import ToolError
from omni.datamodules.tools.remote.gym import GymServer
from omni.modules import OmniError
from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import Message, ToolCall
from tests.datamodules.grading.test_gym import faults
from tests.datamodules.tools.remote.playing import play, written

REAL_PYTHON = os.environ.get("OMNI_TEST_GYM_PYTHON")
ON_EACH_SERVER = pytest.mark.parametrize("kind", ["mock", "real"] if REAL_PYTHON else ["mock"])
ADD = "increment_counter"
READ = "get_counter_value"


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "name": name, "description": "", "parameters": parameters, "strict": True}


def row(**request):
    tools = [tool(ADD, count={"type": "integer"}), tool(READ)]
    request = {"input": [{"role": "user", "content": "Add 1, then 2."}], "tools": tools} | request
    return {"responses_create_params": request, "initial_count": 3, "expected_count": 6}


class Mock:
    """Like Gym's counter example. Its cookie changes with every reply, and only the latest is good."""

    def __init__(self):
        self.requests, self.counts, self.trouble = [], {}, {}

    async def answer(self, request):
        route, body = request.match_info["route"], await request.json()
        self.requests.append((route, body))
        if (trouble := self.trouble.get(route)) == "drop":
            request.transport.close()
        if isinstance(trouble, int):
            return web.Response(status=trouble, text="trouble", headers={"Location": "/verify"})
        count = self.counts.pop(request.cookies.get("session"), 0)
        status, reply = 200, {}
        if route == "seed_session":
            count = body["initial_count"]
        elif route == ADD and "count" in body:
            count, reply = count + body["count"], {"success": True}
        elif route == READ:
            reply = {"count": count}
        elif route == "verify" and not faults("MCQAVerifyRequest", body):
            reply = body | {"reward": float(count == body["expected_count"])} | (trouble or {})
        else:
            status, reply = (422, {"detail": "Field required"}) if route in (ADD, "verify") else (404, "Not Found")
        self.counts[cookie := uuid.uuid4().hex] = count
        response = web.Response(status=status, text=json.dumps(reply, separators=(",", ":")))
        response.set_cookie("session", cookie)
        return response


@pytest.fixture
def mock():
    mock, application = Mock(), web.Application()
    application.router.add_post("/{route}", mock.answer)
    loop.background().run((runner := web.AppRunner(application)).setup())
    loop.background().run(web.TCPSite(runner, "127.0.0.1", 0).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield mock
    loop.background().run(runner.cleanup())


@pytest.fixture(scope="module")
def real():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [REAL_PYTHON, "-P", Path(__file__).with_name("real_gym.py"), str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        process.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        urllib.request.urlopen(f"{process.url}/reverify_mode", timeout=300).close()
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def url(request, kind):
    return request.getfixturevalue(kind).url


def prompt_of(row, **options):
    data = PromptDataModule([row], val_fraction=0, **options)
    data.setup("fit")
    return data.stream.take(1)[0]


def episode_of(prompt, *turns):
    """What came back for each turn's calls, and the verdict. It stops at a fault."""
    session = prompt.toolbox.open(prompt, 0)
    feedback, played = [session.reset()()], []
    for calls in turns:
        if feedback[-1].fault is None:
            feedback.append(session.step("", reply := Message("assistant", (), tuple(calls)), is_last=False)())
            played.append(Turn("", reply, 1, feedback[-1].messages))
    episode = Episode((*played, Turn("Done", Message("assistant", ("Done",)), 1)), "answer")
    verdict = None if feedback[-1].fault else session.finish(episode)()
    session.close()()
    return feedback, verdict


def texts(messages):
    return ["".join(message.parts) for message in messages]


@ON_EACH_SERVER
def test_the_right_calls_score_1_and_wrong_ones_0_in_episodes_that_share_no_state(checkpoint, url):
    right = ["<think>First 1.</think>" + written(ADD, count=1), written(ADD, count=2) + written(READ), "It is 6."]
    wrong = [written(ADD, count=1), written(ADD, count=1) + written(READ), "It is 6."]
    cheating = [written("verify"), written("seed_session", initial_count=6), "<tool_call>{</tool_call>", "It is 6."]
    data = PromptDataModule([row()], environment=url, prompts_per_step=1, val_fraction=0)
    rollouts, metrics = play(checkpoint("llama"), data, [right, wrong, right, cheating])
    assert [(each.score.reward, each.score.correct, each.score.error) for each in rollouts] == [
        *[(1, True, None), (0, False, None)] * 2
    ]
    assert [texts(each.episode.turns[1].results)[1] for each in rollouts[:3]] == [
        f'{{"count":{count}}}' for count in (6, 5, 6)
    ]
    assert [each.episode.mistakes for each in rollouts] == [0, 0, 0, 3]
    assert (metrics["train/accuracy"], metrics["train/reward/environment"]) == (0.5, 0.5)


@ON_EACH_SERVER
def test_what_the_server_refuses_is_shown_to_the_model_and_the_session_lasts(url):
    prompt = prompt_of(row(tools=[*row()["responses_create_params"]["tools"], tool("absent")]), environment=url)
    (_, feedback), verdict = episode_of(prompt, [ToolCall(ADD), ToolCall("absent"), ToolCall(ADD, {"count": 3})])
    first, second, _ = texts(feedback.messages)
    assert ("Field required" in first, "Not Found" in second, feedback.mistakes, verdict.reward) == (True, True, 2, 1)


@ON_EACH_SERVER
def test_a_prompt_may_hold_earlier_calls_and_a_row_may_allow_one_call_a_turn(url):
    earlier = [
        {"role": "user", "content": "Add 1, then 2."},
        {"type": "function_call", "call_id": "a", "name": READ, "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "3"},
    ]
    prompt = prompt_of(row(input=earlier, parallel_tool_calls=False, tool_choice="auto"), environment=url)
    assert [(turn.role, turn.calls) for turn in prompt.messages[1:]] == [("assistant", (ToolCall(READ),)), ("tool", ())]
    function = {"name": READ, "description": "", "parameters": {"type": "object", "properties": {}}}
    assert prompt.template_kwargs["tools"][1] == {"type": "function", "function": function}
    (_, feedback), verdict = episode_of(prompt, [ToolCall(ADD, {"count": 3})] * 2)
    assert ("at most 1" in texts(feedback.messages)[1], verdict.reward) == (True, 1)


def test_verify_gets_the_whole_episode_with_calls_paired_by_id(mock):
    prompt = prompt_of(row(), environment=mock.url)
    calls = (ToolCall(ADD, {"count": 3}), ToolCall("", fault="Broken."), ToolCall(READ))
    results = tuple(Message("tool", (text,)) for text in ("added", "Error: Broken.", "6"))
    turns = [
        Turn("", Message("assistant", ("<think>Add.</think>Wait.",), calls), 1, results),
        Turn("<think>So.</think>6", Message("assistant", ("<think>So.</think>6",)), 1),
    ]
    session = prompt.toolbox.open(prompt, 0)
    session.reset()()
    assert session.finish(Episode(tuple(turns), "answer"))().error is None
    (_, seeded), (_, verified) = mock.requests
    output = verified.pop("response")["output"]
    assert seeded == verified == row() | {"question": "Add 1, then 2.", "expected_answer": ""}
    assert [(item.get("summary") or item["content"])[0]["text"] for item in output[:2] + output[-2:]] == [
        *("Add.", "Wait.", "So.", "6")
    ]
    assert output[2:-2] == [
        {"type": "function_call", "call_id": "call_0", "name": ADD, "arguments": '{"count": 3}'},
        {"type": "function_call", "call_id": "call_1", "name": READ, "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_0", "output": "added"},
        {"type": "function_call_output", "call_id": "call_1", "output": "6"},
    ]


@pytest.mark.parametrize(
    ("route", "trouble", "complaint"),
    [
        *[(ADD, status, f"got HTTP {status}: trouble") for status in (500, 429, 401, 307)],
        *[(route, 422, "got HTTP 422") for route in ("seed_session", "verify")],
        *[(route, "drop", "raised ServerDisconnectedError") for route in (ADD, "verify")],
        ("verify", {"mask_sample": True}, "mask the sample"),
        ("verify", {"_ng_failure_class": "judge_failed"}, "grading failed"),
        ("verify", {"reward": None}, "without a number"),
    ],
)
def test_the_servers_trouble_masks_the_episode_and_nothing_is_sent_twice(mock, route, trouble, complaint):
    mock.trouble[route] = trouble
    feedback, verdict = episode_of(prompt_of(row(), environment=mock.url), [ToolCall(ADD, {"count": 3})])
    fault = feedback[-1].fault or verdict.error
    assert f"/{route} at 127.0.0.1" in fault
    assert complaint in fault
    routes = [route for route, _ in mock.requests]
    assert routes == ["seed_session", ADD, "verify"][: routes.index(route) + 1]


def test_the_components_of_a_reward_are_its_parts(mock):
    mock.trouble["verify"] = {"reward_components": {"speed": 0.5}}
    assert episode_of(prompt_of(row(), environment=mock.url))[1].parts == {"speed": 0.5}


@pytest.mark.parametrize("name", ["verify", "seed_session", "..", "a/../verify", "verify?", "verify#", "%76erify"])
def test_no_name_leads_to_another_route(mock, name):
    with pytest.raises(OmniError, match="not a tool's route"):
        prompt_of(row(tools=[tool(name)]), environment=mock.url)
    connection = GymServer(mock.url).connect(prompt_of(row(), environment=mock.url), 0)
    with pytest.raises(ToolError, match="no tool"):
        loop.background().run(connection.call(name, {}))
    assert not mock.requests


def test_a_row_with_tools_needs_its_server_and_a_free_choice(mock):
    for options in ({}, {"rewards": {"name": "gym", "options": {"url": mock.url}}}, {"tools": "calculator"}):
        with pytest.raises(OmniError, match=r"Set data\.environment to that server's URL"):
            prompt_of(row(), **options)
    with pytest.raises(OmniError, match="`tool_choice` is 'required'"):
        prompt_of(row(tool_choice="required"), environment=mock.url)


def test_a_server_that_is_down_is_named_at_the_start_without_its_password():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        where = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(OmniError, match=f"no NeMo Gym server answers at {where} "):
            GymServer(f"http://me:secret@{where}")
