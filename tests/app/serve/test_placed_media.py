"""A real server for Qwen3-VL, which takes the trainer's features and positions."""

import concurrent.futures
import os
import signal
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from omni.app.commands import run
from omni.modules import OmniError
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines.engine import Request
from omni.modules.engines.server import servers
from omni.modules.engines.server.client import Client
from omni.modules.engines.server.engine import ServerEngine
from omni.modules.settings.rollout import ServerSettings
from omni.modules.types.prompts import Message
from tests import processes
from tests.helpers import disagreement, encode, load_policy, perturb, picture, question, read_jsonl, wait_until
from tests.modules.rollout.episodes.playing import assert_agrees_on_every_turn
from tests.recordings import video

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

AGREES = 1e-4


def serve(options):
    os.setsid()
    return run(["serve", *options.split()])


@pytest.fixture(scope="module")
def model(checkpoint):
    return f"--config tiny.yaml --model.name_or_path {checkpoint('qwen3-vl')} --model.policy.context_length 4096"


@pytest.fixture(scope="module")
def port():
    return processes.reserve_port()


@pytest.fixture(scope="module")
def server(model, port):
    (process,) = processes.start(serve, f"{model} --port {port}")
    yield process
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()


@pytest.fixture
def url(server, port):
    return f"http://127.0.0.1:{port}"


@pytest.fixture
def engine(checkpoint, url):
    policy = load_policy(checkpoint("qwen3-vl"))
    settings = ServerSettings(urls=[url], start_timeout=400)
    with closing(ServerEngine(policy, settings, Ranks(), Path("weights"), lambda: False)) as engine:
        engine.refit()
        yield engine


def mixed(policy):
    return encode(policy, (Message("user", (video(6, fps=2), "and", picture(), "Why? " * 20)),))


def test_a_server_agrees_on_images_and_video_after_a_refit_and_only_then(engine):
    policy = engine.policy
    prompts = [mixed(policy), encode(policy, question())]
    assert all(disagreement(policy, engine, encoded).max() < AGREES for encoded in prompts)
    perturb(policy.decoder, 0.1)
    assert all(disagreement(policy, engine, encoded).median() > 100 * AGREES for encoded in prompts)
    engine.refit()
    assert all(disagreement(policy, engine, encoded).max() < AGREES for encoded in prompts)


def test_episodes_fetch_images_and_clips(engine):
    assert_agrees_on_every_turn(engine.policy, engine, ("image", "video"))


def test_the_token_route_bans_stops_and_seeds_as_the_other_does(engine):
    """The model would sample little but media tokens and the stop token."""
    policy = engine.policy
    policy.head.weight.data[[*policy.banned_ids, *policy.stop_ids], 0] = 3.0
    engine.refit()
    encoded = mixed(policy)
    assert disagreement(policy, engine, encoded, temperature=0.6, count=8).max() < 10 * AGREES
    request = Request(encoded, 8, 6, seed=(1 << 62) - 100)
    first, again = engine.generate([request, replace(request, count=1, seed=request.seed + 2)], 1.0, seed=0)
    assert first[2].ids.tolist() == again[0].ids.tolist()
    assert {rollout.truncated for rollout in first} == {False, True}
    assert all(rollout.truncated or rollout.ids[-1] in policy.stop_ids for rollout in first)


def test_a_prompt_is_checked_against_the_servers_device_and_not_the_trainers(engine, monkeypatch):
    """Gemma's images need a server on a GPU. This one is on a CPU, and then says that it is not."""
    told = []
    monkeypatch.setattr(engine.policy.family, "check_engine_prompt", lambda _, on_gpu: told.append(on_gpu))
    request = Request(mixed(engine.policy), 1, 1)
    engine.generate([request], 1.0, seed=0)
    describe = servers.describe_or_end
    monkeypatch.setattr(servers, "describe_or_end", lambda *arguments: describe(*arguments) | {"on_gpu": True})
    with closing(ServerEngine(engine.policy, engine.settings, Ranks(), Path("others"), lambda: False)) as other:
        other.refit()
        other.generate([request], 1.0, seed=0)
    assert told == [False, True]


def test_weights_that_have_diverged_are_an_error(engine):
    engine.policy.decoder.norm.weight.data.fill_(float("nan"))
    engine.refit()
    with pytest.raises(OmniError, match="not finite"):
        engine.generate([Request(mixed(engine.policy), 1, 2)], 0.0, seed=0)


def test_the_asynchronous_video_recipe_trains(model, url):
    options = f"fit --config video-async.yaml {model} --model.engine server --model.server.urls [{url}]"
    options += " --model.server.start_timeout 400 --model.rollout.max_new_tokens 4 --data.max_val_prompts 4"
    options += " --trainer.max_steps 2 --data.prompts_per_step 2 --trainer.default_root_dir run"
    options += " --model.policy.freeze_router false"  # this model has none
    assert run(options.split()) == 0
    steps = [record for record in read_jsonl("run/metrics.jsonl") if "train/loss" in record]
    assert [record["train/rollout_age"] for record in steps] == [0, 1]
    assert steps[0]["train/token_mult_prob_error"] < 1.001


def test_a_server_exits_although_its_engine_died_without_answering_a_call(server, url):
    """It comes last, since it leaves no server."""
    with closing(Client(400)) as client:
        wait_until(lambda: client.start(client.call(url, "version")).exception() is None)
        engine = psutil.Process(server.pid).children(recursive=True)
        for process in engine:
            process.suspend()
        call = client.start(client.call(url, "collective_rpc", {"method": "omni_describe"}))
        assert not concurrent.futures.wait([call], timeout=3).done
        for process in engine:
            process.kill()
        server.join(120)
        assert not server.is_alive()
