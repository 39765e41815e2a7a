import os
from types import SimpleNamespace

import pytest
import torch

from omni.modules import VLLMSettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines import vllm_compat
from omni.modules.engines.vllm_engine import VLLMEngine
from tests.helpers import load_policy

SMALL = VLLMSettings(engine_kwargs={"kv_cache_memory_bytes": 64 << 20, "max_num_seqs": 16})


@pytest.fixture(scope="package", autouse=True)
def _vllm_environment():
    vllm_compat.prepare_environment(on_cpu=True)


@pytest.fixture(scope="package")
def _started(checkpoint):
    policy = load_policy(checkpoint("omni-published"), context_length=512)
    engine = VLLMEngine(policy, SMALL, 512, Ranks())
    yield policy, engine, {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    engine.close()


@pytest.fixture
def running(_started):
    """The published Omni's tiny stand-in, with its initial weights, and a CPU engine that holds them."""
    policy, engine, initial = _started
    policy.load_state_dict(initial)
    engine.refit()
    core = engine.llm.llm_engine.engine_core.engine_core
    return SimpleNamespace(policy=policy, engine=engine, core=core, worker=core.model_executor.driver_worker.worker)


@pytest.fixture
def own_process_state(monkeypatch):
    """For a test that changes the environment or the number of threads, as a GPU engine does."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
