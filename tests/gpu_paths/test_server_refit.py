"""Refits of servers with several GPUs each. `simulated.py` says what is real."""

import json
import logging
import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

from omni.modules import OmniError
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines.server.engine import ServerEngine
from omni.modules.settings.rollout import ServerSettings
from tests.gpu_paths.stand_ins import OnGPU
from tests.helpers import perturb

pytestmark = pytest.mark.vllm


@pytest.fixture
def network(monkeypatch):
    from vllm.distributed.weight_transfer import nccl_common

    from tests.gpu_paths.simulated import Network

    network = Network()
    monkeypatch.setattr(nccl_common, "stateless_init_process_group", network.join)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    return network


@pytest.fixture
def serve(running, network):
    """Starts a server with so many workers."""
    from tests.gpu_paths.simulated import Server

    with ExitStack() as stack:
        stack.callback(running.core.resume_scheduler)  # a refit that fails leaves it paused
        yield lambda size: stack.enter_context(closing(Server(running.core, size)))


@pytest.fixture
def trainer(running, serve):
    """Makes a new trainer's engine for these servers."""
    with ExitStack() as stack:

        def start(*servers, route="auto"):
            settings = ServerSettings(urls=[server.url for server in servers], weight_transfer=route, start_timeout=60)
            engine = ServerEngine(OnGPU(running.policy), settings, Ranks(), Path("weights"), lambda: False)
            return stack.enter_context(closing(engine))

        yield start


def post(server, route, body=None):
    request = urllib.request.Request(
        f"{server.url}/{route}", json.dumps(body or {}).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


def assert_hold_the_policy(running, *servers):
    """The yardstick is the colocated engine, whose log-probs other tests compare with the trainer's."""
    running.engine.refit()
    expected = dict(running.worker.get_model().named_parameters())
    assert len(expected) > 30
    for server in servers:
        assert server.unread_replies() == 0
        for worker in server.workers:
            torch.testing.assert_close(dict(worker.get_model().named_parameters()), expected, atol=0, rtol=0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("sizes", [[2], slow([4]), slow([2, 1])], ids=str)
def test_every_worker_gets_every_parameter_over_nccl(running, network, serve, trainer, sizes):
    servers = [serve(size) for size in sizes]
    engine = trainer(*servers)
    for _ in range(2):
        perturb(running.policy.decoder)
        engine.refit()
        assert_hold_the_policy(running, *servers)
    assert sorted(network.joined) == list(range(1 + sum(sizes)))
    assert [server.restarts for server in servers] == [0] * len(servers)


@pytest.mark.parametrize(("size", "route"), [(2, "nccl"), slow(4, "nccl"), slow(2, "folder")])
def test_a_trainer_takes_over_from_one_that_left_in_mid_update(running, network, serve, trainer, size, route):
    """The earlier one got as far as part of a layer's experts."""
    server = serve(size)
    weights = list(running.policy.engine_weights())
    sent = dict(weights[: [name for name, _ in weights].index(expert_name(weights))])
    group = {"master_address": "127.0.0.1", "master_port": 0, "rank_offset": 1, "world_size": 1 + size}
    post(server, "init_weight_transfer_engine", {"init_info": group})
    post(server, "start_weight_update")
    sender = network.join("127.0.0.1", 0, 0, 1 + size, None)
    for tensor in sent.values():
        sender.broadcast(tensor, 0, None)
    update = {"names": list(sent), "dtype_names": ["float32"] * len(sent), "shapes": [t.shape for t in sent.values()]}
    post(server, "update_weights", {"update_info": update})

    perturb(running.policy.decoder)
    trainer(server, route=route).refit()
    assert_hold_the_policy(running, server)
    assert server.restarts == 0


def expert_name(weights):
    return next(name for name, _ in weights if ".experts.down_proj" in name)


@pytest.mark.parametrize("size", [2, slow(4)])
def test_a_broadcast_that_breaks_is_made_good_after_a_restart(running, network, serve, trainer, size):
    server = serve(size)
    engine = trainer(server)
    engine.refit()
    perturb(running.policy.decoder)
    network.breaks_after = 20
    engine.refit()
    assert_hold_the_policy(running, server)
    assert server.restarts == 1


@pytest.mark.parametrize("route", [slow("nccl"), "folder"])
def test_an_exception_in_one_worker_is_reported_and_restarts_its_server_alone(
    running, network, serve, trainer, route, caplog
):
    def fail(weights):
        raise ValueError("planted")

    failing = serve(2)
    healthy = serve(2)
    failing.workers[0].get_model().load_weights = fail
    trainer(failing, healthy, route=route).refit()
    assert f"A worker of {failing.url} has failed (ValueError: planted)" in caplog.text
    assert network.unreceived() == 0
    assert (failing.restarts, healthy.restarts) == (1, 0)
    assert_hold_the_policy(running, failing, healthy)


@pytest.mark.parametrize("failing", [[0, 1], slow([0])], ids=["an unread failure", "an unread result"])
def test_a_server_whose_replies_are_out_of_step_is_restarted(running, serve, trainer, failing, caplog):
    caplog.set_level(logging.INFO, "omni")
    server = serve(2)
    for worker in server.workers:
        worker.foreign_call = (lambda: 1 / 0) if worker.rank in failing else dict
    with pytest.raises(urllib.error.HTTPError, match="500"):
        post(server, "collective_rpc", {"method": "foreign_call"})
    assert server.unread_replies() == 1
    trainer(server).refit()
    assert "It has been told to end" in caplog.text
    assert server.restarts == 1
    assert_hold_the_policy(running, server)


@pytest.mark.parametrize("route", ["nccl", slow("folder")])
def test_a_parameter_that_receives_nothing_is_an_error(running, serve, trainer, route, monkeypatch):
    weights = {name: tensor for name, tensor in running.policy.engine_weights() if "lm_head" not in name}
    server = serve(2)
    engine = trainer(server, route=route)
    monkeypatch.setattr(engine.policy, "engine_weights", weights.items)
    monkeypatch.setattr(engine.policy, "engine_shapes", lambda: {name: t.shape for name, t in weights.items()})
    with pytest.raises(OmniError, match=r"1 of its tensors received nothing.*lm_head"):
        engine.refit()
    assert (server.restarts, server.unread_replies()) == (0, 0)


def test_a_file_that_a_server_cannot_read_is_a_fault_that_needs_no_restart(serve):
    Path("damaged").write_text("no tensors")
    server = serve(2)
    for file in ("absent", "damaged"):
        replies = post(server, "collective_rpc", {"method": "omni_reload", "args": [file]})["results"]
        assert [("shared disk" in reply["fault"], reply["needs_restart"]) for reply in replies] == [(True, False)] * 2


def test_a_server_of_an_earlier_omni_is_refused_and_left_in_step(serve, trainer):
    server = serve(2)
    for worker in server.workers:
        worker.omni_describe = lambda: {"dtype": "torch.float32"}
    with pytest.raises(OmniError, match="runs an earlier Omni"):
        trainer(server).refit()
    assert (server.restarts, server.unread_replies()) == (0, 0)


def test_a_running_rollout_keeps_its_cache_through_a_refit(running, serve, trainer):
    from vllm import SamplingParams

    llm = running.engine.llm.llm_engine
    sampling = SamplingParams(max_tokens=6, ignore_eos=True, detokenize=False)
    llm.add_request("rollout", {"prompt_token_ids": list(range(40, 60))}, sampling)
    llm.step()
    llm.step()
    (request,) = running.core.scheduler.requests.values()
    before = request.num_computed_tokens
    trainer(serve(1)).refit()
    after = request.num_computed_tokens
    while llm.has_unfinished_requests():
        llm.step()
    assert after == before > 20
    assert request.num_preemptions == 0


def test_servers_that_can_never_get_work_are_pointed_out(running, caplog):
    settings = ServerSettings(urls=[f"http://127.0.0.1:{port}" for port in range(1, 11)])  # none is contacted
    with closing(ServerEngine(running.policy, settings, Ranks(), Path("weights"), lambda: False)) as engine:
        engine.expect_load(10)
        assert not caplog.text
        engine.expect_load(8)
    assert "At least 2 of the 10 servers are always idle" in caplog.text
