"""The judge against a real `vllm serve` on loopback. Its model is random, so all sense comes from the schema."""

import json
import os
import signal
import socket
import sys

import pytest

from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.settings import as_rewards
from omni.modules import OmniError
from omni.modules.engines import vllm_compat
from omni.modules.types.prompts import Message, Prompt
from tests import processes, recordings
from tests.datamodules.grading.judges.conftest import KEY
from tests.helpers import question

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def serve(model, port):
    os.setsid()
    vllm_compat.prepare_environment(on_cpu=True)
    os.environ |= vllm_compat.CPU_SERVER_ENVIRONMENT
    flags = f"--model {model} --served-model-name umpire --host 127.0.0.1 --port {port} --api-key {KEY} --dtype float32"
    flags += " --max-model-len 2048 --kv-cache-memory-bytes 100000000 --enforce-eager"
    flags += " --distributed-executor-backend uni --structured-outputs-config"
    compact = json.dumps({"backend": "xgrammar", "disable_any_whitespace": True})
    os.execv(
        sys.executable, [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", *flags.split(), compact]
    )


@pytest.fixture
def url(checkpoint):
    port = processes.reserve_port()
    (server,) = processes.start(serve, checkpoint("idefics"), port)
    try:
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            server.join(0.2)
            assert server.is_alive()
        yield f"http://127.0.0.1:{port}"
    finally:
        if server.is_alive():
            os.killpg(server.pid, signal.SIGKILL)
            server.join()


def test_vllm_takes_the_request_keeps_to_the_schema_and_its_refusals_are_understood(url, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)

    def grade(response="7", messages=None, **options):
        options = {"url": url, "model": "umpire", "api_key_env": "JUDGE_KEY", "max_reason": 4} | options
        judge = WeightedRewards(as_rewards({"name": "judge", "options": options, "timeout": 600}))
        return judge.score(Prompt("row", "test", messages or question(1), "7", judge), [response])[0]

    criteria = [{"name": "right", "text": "Right."}, {"name": "clear", "text": "Clear.", "choices": [1, 2, 3]}]
    score = grade("7 <image> <end_of_utterance>", criteria=criteria, media=True)
    assert score.error is None
    assert score.reward == (score.parts["judge/right"] + score.parts["judge/clear"]) / 2
    assert "it was cut off" in grade(max_tokens=3).error
    assert "HTTP 400" in grade("seven " * 3000).error
    assert "The request held audio" in grade(messages=[Message("user", (recordings.sound(),))], media=True).error
    with pytest.raises(OmniError, match="HTTP 401"):
        grade(api_key_env=None)
    with pytest.raises(OmniError, match=r"HTTP 404.*`other` does not exist"):
        grade(model="other")
