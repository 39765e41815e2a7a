"""The engine in the trainer's process: its sleep, its end, and what it does to the rest of the process."""

import logging
import os
import shutil
import tempfile
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from omni.modules import VLLMSettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines import vllm_compat
from omni.modules.engines.engine import Request
from omni.modules.engines.vllm_engine import VLLMEngine
from omni.modules.rollout.callback import RolloutCallback
from omni.modules.settings.rollout import RolloutSettings
from tests.gpu_paths.stand_ins import OnGPU
from tests.helpers import disagreement, encode, perturb, question

pytestmark = pytest.mark.vllm


class ForgetfulMemory:
    """In the place of vLLM's GPU allocator: whatever sleeps is lost."""

    def __init__(self, model):
        self.model = model
        self.asleep = set()

    def suspend(self, level):
        assert level == 2
        self.asleep = {"weights", "kv_cache"}
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data.fill_(torch.nan if tensor.is_floating_point() else -1)

    def resume(self, tags):
        self.asleep -= set(tags or self.asleep)


@pytest.fixture
def memory(running, monkeypatch):
    """Makes the CPU engine sleep and wake by the GPU worker's code."""
    from vllm.v1.worker.gpu_worker import Worker

    worker = running.worker
    memory = ForgetfulMemory(worker.get_model())
    monkeypatch.setattr(running.engine, "_on_gpu", True)
    monkeypatch.setattr(worker, "_sleep_mode_backend", memory)
    monkeypatch.setattr(worker, "sleep", partial(Worker.sleep, worker))
    monkeypatch.setattr(worker, "wake_up", partial(Worker.wake_up, worker))
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda: (1, 2))
    yield memory
    running.engine.refit()
    running.engine.generate([], 1.0, seed=0)


@pytest.fixture
def shutdowns(running, memory, monkeypatch):
    """For each shutdown, what was asleep at that moment. The engine itself lives on, for other tests."""
    seen = []
    monkeypatch.setattr(running.core, "shutdown", lambda: seen.append(set(memory.asleep)))
    client = running.engine.llm.llm_engine.engine_core
    monkeypatch.setattr(client, "_finalizer", weakref.finalize(client, lambda: None))  # it lets one shutdown pass
    monkeypatch.setattr(running.engine, "_scratch", tempfile.TemporaryDirectory())
    monkeypatch.setattr(vllm_compat, "_left_asleep", [])
    return seen


def test_nothing_of_the_model_is_missing_after_a_sleep_and_a_refit(running, memory):
    encoded = encode(running.policy, question(2), context=512)
    for _ in range(2):
        assert running.engine.sleep()
        assert all(parameter.isnan().all() for parameter in memory.model.parameters())
        perturb(running.policy.decoder, 0.1)
        running.engine.refit()
        assert memory.asleep == {"kv_cache"}  # until the trainer has made room for it
        assert disagreement(running.policy, running.engine, encoded).max() < 1e-3
        assert not memory.asleep


def test_a_sleeping_engine_is_woken_before_it_is_shut_down(running, shutdowns):
    running.engine.sleep()
    running.engine.close()
    assert shutdowns == [set()]


def test_after_an_exception_a_sleeping_engine_is_left_until_another_starts(running, memory, shutdowns, monkeypatch):
    callback = RolloutCallback(None, RolloutSettings(), validation=None)
    callback.collector = SimpleNamespace(engine=running.engine)
    running.engine.sleep()
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError as error:  # where Lightning calls the hook
        callback.on_exception(None, None, error)
    assert memory.asleep
    assert shutdowns == []
    assert not running.engine.llm.llm_engine.engine_core._finalizer.atexit
    monkeypatch.setattr("vllm.LLM", lambda model: None)
    vllm_compat.start_llm("another")
    assert shutdowns == [set()]


@pytest.mark.parametrize("variable", [None, "3"])
def test_a_gpu_engine_starts_on_one_thread_and_gives_the_trainers_back(
    running, own_process_state, monkeypatch, caplog, variable
):
    from vllm.utils import torch_utils

    os.environ.pop("OMP_NUM_THREADS")
    os.environ |= {"OMP_NUM_THREADS": variable} if variable else {}
    monkeypatch.setattr(logging.getLogger(torch_utils.__name__), "handlers", [caplog.handler])
    caplog.set_level(logging.WARNING, torch_utils.__name__)
    seen = []

    def start_as_the_gpu_worker(model, **arguments):
        torch_utils.set_torch_threads_for_runtime()
        seen.append(torch.get_num_threads())

    monkeypatch.setattr("vllm.LLM", start_as_the_gpu_worker)
    torch.set_num_threads(3)
    VLLMEngine(OnGPU(running.policy), VLLMSettings(), 512, Ranks())
    assert seen == [1]
    assert torch.get_num_threads() == 3  # which also shows that the CPU engine has left torch's setter working
    assert "OMP_NUM_THREADS" not in caplog.text


@pytest.mark.parametrize(("on_gpu", "threads"), [(True, 1), (False, 2)])
def test_only_a_gpu_engine_generates_on_one_thread(running, own_process_state, monkeypatch, on_gpu, threads):
    monkeypatch.setattr(running.engine, "_on_gpu", on_gpu)
    request = Request(encode(running.policy, question(), context=512), 1, 1)
    seen = set()
    norm = running.worker.get_model().language_model.model.norm_f
    torch.set_num_threads(2)
    with norm.register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads())):
        running.engine.generate([request], 1.0, seed=0)
    assert seen == {threads}
    assert torch.get_num_threads() == 2


def test_a_gpu_engine_needs_no_compiler_for_its_all_reduce_and_finds_ninja(own_process_state):
    from vllm import envs

    uses_flashinfer = envs.environment_variables["VLLM_ALLREDUCE_USE_FLASHINFER"]
    os.environ["PATH"] = "/nowhere"
    assert uses_flashinfer()
    vllm_compat.prepare_environment(on_cpu=False)
    assert not uses_flashinfer()
    assert shutil.which("ninja")
    os.environ["VLLM_ALLREDUCE_USE_FLASHINFER"] = "1"  # a user's own choice stands
    vllm_compat.prepare_environment(on_cpu=False)
    assert uses_flashinfer()


def test_an_engine_that_cannot_capture_graphs_says_how_to_start_without(running, own_process_state, monkeypatch):
    def start(model, **arguments):
        assert arguments["compilation_config"]["cudagraph_mode"] == "FULL_DECODE_ONLY"
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr("vllm.LLM", start)
    with pytest.raises(RuntimeError, match=r"(?s)is capturing.*--model\.vllm\.enforce_eager true"):
        VLLMEngine(OnGPU(running.policy), VLLMSettings(enforce_eager=False), 512, Ranks())


@pytest.mark.parametrize("moves", [False, True])
def test_graphs_are_left_if_a_refit_moves_a_weight(running, monkeypatch, caplog, moves):
    def move(model):
        weight = model.language_model.model.norm_f.weight
        weight.data = weight.data.clone()

    stopped = []
    monkeypatch.setattr(running.engine, "_has_graphs", True)
    monkeypatch.setattr(vllm_compat, "stop_replaying_graphs", stopped.append)
    if moves:
        monkeypatch.setattr(vllm_compat, "refresh_mamba_convolutions", move)
    running.engine.refit()
    assert (len(stopped), running.engine.can_fall_back()) == (moves, not moves)
    assert ("has moved language_model.model.norm_f.weight" in caplog.text) == moves
