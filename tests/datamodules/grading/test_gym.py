"""The `/verify` exchange, with a server on loopback that holds both sides to NeMo Gym's schemas."""

import asyncio
import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jsonschema
import pytest

from omni.datamodules import PromptDataModule, RewardSettings
from omni.datamodules.grading import gym
from omni.datamodules.grading.environment import WeightedRewards
from omni.modules import OmniError, Score
from omni.modules.types.prompts import Prompt
from tests.helpers import question, write_jsonl

SCHEMAS = json.loads(Path(__file__).with_name("gym_schemas.json").read_text())
ROW = {
    "responses_create_params": {
        "metadata": {"chat_template_kwargs": {"enable_thinking": True}},
        "input": [{"role": "user", "content": [{"type": "video", "video": {"path": "kettle.mp4"}}]}],
        "temperature": 0.5,
        "tools": None,
    },
    "options": [{"A": "milk"}, {"B": "water"}],
    "expected_answer": "B",
    "grading_mode": None,
}
JUDGE_FAILED = {"reward": 0.0, "_ng_failure_class": "judge_failed", "_ng_failure_judge_error": "overloaded"}


def faults(model, value):
    validator = jsonschema.Draft202012Validator({"$defs": SCHEMAS["$defs"], "$ref": f"#/$defs/{model}"})
    return [error.message for error in validator.iter_errors(value)]


class Handler(BaseHTTPRequestHandler):
    """Follows the server's script, an entry for each request: a status, a raw text, `trickle`, or reply fields."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.together.wait()
        step = self.server.script.pop(0) if self.server.script else {}
        if self.path != "/verify" or self.headers["Content-Type"] != "application/json":
            self.reply(404, "")
        elif found := faults("MCQAVerifyRequest", request):
            self.reply(422, str(found))
        elif step == "trickle":
            self.reply(200, "", length=10**6)
            with suppress(OSError):
                while not self.server.closing.wait(0.05):
                    self.wfile.write(b" ")
        elif isinstance(step, dict):
            given = request["response"]["output"][-1]["content"][0]["text"]
            verdict = request | {"reward": float(given == request["expected_answer"]), "extracted_answer": given} | step
            self.reply(400 if faults("MCQAVerifyResponse", verdict) else 200, json.dumps(verdict))
        elif step is not None:  # None drops the connection
            self.reply(*((step, "busy") if isinstance(step, int) else (200, step)))

    def reply(self, status, text, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(text))
        self.send_header("Location", "/verify")
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(gym, "_FIRST_PAUSE", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.script, server.closing = [], [], threading.Event()
        server.together, server.url = threading.Barrier(1), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def score(url, responses=("B",), row=ROW, timeout=None, **options):
    environment = WeightedRewards([RewardSettings("gym", options={"url": url, **options}, timeout=timeout)])
    return environment.score(Prompt("row", "test", question(1), "A", environment, row), responses)


def test_a_gym_row_is_posted_as_gym_expects(server):
    assert score(server.url, ["<think>A?</think>B"]) == [Score(1, True, {"gym": 1})]
    (request,) = server.requests
    assert request["options"] == ROW["options"]
    assert request["response"]["output"][0]["summary"][0]["text"] == "A?"
    assert request["responses_create_params"] == {
        "metadata": {"chat_template_kwargs": '{"enable_thinking": true}'},
        "input": [{"role": "user", "content": "Picture 0:<image>What is shown?"}],
        "temperature": 0.5,
    }
    assert faults("MCQAVerifyRequest", request | {"responses_create_params": ROW["responses_create_params"]})


def test_a_row_keeps_its_numbers_from_the_file_to_the_server(server):
    parameters = {"input": [{"role": "user", "content": "What boils?\nA. milk\nB. water"}], "temperature": 0.5}
    rows = write_jsonl("rows.jsonl", [ROW | {"responses_create_params": parameters, "metadata": {"weights": [0.25]}}])
    data = PromptDataModule(rows, rewards=[RewardSettings("gym", options={"url": server.url})])
    data.setup("fit")
    (prompt,) = data.stream.take(1)
    assert prompt.environment.score(prompt, ["B"]) == [Score(1, True, {"gym": 1})]
    assert server.requests[0]["responses_create_params"] == parameters
    assert server.requests[0]["metadata"] == {"weights": [0.25]}


def test_any_row_can_be_graded_in_parallel_and_from_a_notebooks_loop(server):
    async def cell():
        return score(server.url + "/verify/", ["B", "A", "<think>A"], row={})

    server.together = threading.Barrier(3, timeout=60)
    assert [(result.reward, result.error) for result in asyncio.run(cell())] == [(0, None), (1, None), (0, None)]
    assert server.requests[0]["question"] == "Picture 0:<image>What is shown?"


def test_passing_trouble_is_retried(server):
    server.script = [503, 429, None, JUDGE_FAILED]
    assert score(server.url, retries=4)[0].correct
    assert len(server.requests) == 5


def test_a_failure_stored_in_the_row_is_not_taken_for_the_servers(server):
    assert score(server.url, row=ROW | JUDGE_FAILED)[0].correct


@pytest.mark.parametrize(
    ("step", "tries", "complaint"),
    [
        (500, 3, "on try 3, got HTTP 500: busy"),
        (422, 1, "on try 1, got HTTP 422"),
        (307, 1, "got HTTP 307"),
        ("<html>", 1, "without a number as `reward`: <html>"),
        ('{"reward": null}', 1, "without a number"),
        ('{"reward": NaN}', 1, "returned nan"),
        ({"mask_sample": True, "failure_reason": "the judge is down"}, 1, "mask the sample: the judge is down"),
        ({"instance_config": {"mask_sample": True}}, 1, "mask the sample"),
        (JUDGE_FAILED, 3, "on try 3, was told that grading failed (judge_failed): overloaded"),
        (JUDGE_FAILED | {"mask_sample": True}, 3, "overloaded"),
        (JUDGE_FAILED | {"_ng_failure_terminal": True}, 1, "overloaded"),
    ],
)
def test_lasting_trouble_is_an_error(server, step, tries, complaint):
    server.script = [step] * 5
    assert complaint in score(server.url)[0].error
    assert len(server.requests) == tries


def test_the_time_limit_covers_the_whole_reply(server):
    server.script = ["trickle"] * 2
    assert "on try 2, timed out after 0.5 s" in score(server.url, timeout=0.5, retries=1)[0].error


@pytest.mark.parametrize(
    ("script", "rest", "requests"),
    [([503] * 8, 600, 5), ([503] * 8, 0, 8), ([422] * 8, 600, 8), ([503] * 4 + [{}] + [503] * 3, 600, 8)],
)
def test_a_grader_that_stays_unavailable_is_rested(server, monkeypatch, script, rest, requests):
    monkeypatch.setattr("omni.datamodules.grading.concurrency._REST_SECONDS", rest)
    server.script = list(script)
    environment = WeightedRewards([RewardSettings("gym", options={"url": server.url, "retries": 0})])
    errors = [environment.grade("A", "A").error for _ in script]
    assert f"HTTP {script[-1]}" in errors[-1]
    assert len(server.requests) == requests


def test_a_server_that_is_down_is_named_without_its_password():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        where = f"127.0.0.1:{unused.getsockname()[1]}"
        error = score(f"http://me:secret@{where}", retries=0)[0].error
    assert f"at {where}, on try 1, raised ClientConnectorError" in error
    assert "secret" not in error


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "missing a required argument: 'url'. Its options are: url, retries"),
        ({"url": "127.0.0.1:8000"}, "http://HOST:PORT"),
        ({"url": "http://127.0.0.1:PORT"}, "http://HOST:PORT"),
        ({"url": "http://127.0.0.1", "retries": -1}, "whole number"),
    ],
)
def test_bad_settings_are_refused(options, complaint):
    with pytest.raises(OmniError, match=complaint):
        WeightedRewards([RewardSettings("gym", options=options)])
