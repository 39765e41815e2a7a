import gc
import os
import runpy
import sys
import tempfile
from pathlib import Path

_STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
sys.path.append(str(_STARTUP))

# Before the libraries are imported: nothing phones home, servers bind to loopback, and no user cache is touched.
_CACHE = tempfile.TemporaryDirectory(prefix="omni-tests-")
os.environ.setdefault("OMNI_TEST_CACHE", _CACHE.name)  # pytest's workers share that of their parent
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_DATASETS_CACHE": os.environ["OMNI_TEST_CACHE"],
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",  # the models are too small for more, and the tests run side by side
    "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
    "XDG_CACHE_HOME": os.environ["OMNI_TEST_CACHE"],
}

if not os.environ.get("OMNI_TEST_GPUS"):  # which `make test-gpu` sets
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # or the compiler first builds and loads a probe per instruction set
    # Where the CUDA kernels are installed, transformers would call them for CPU tensors too.
    sys.modules |= {"mamba_ssm": None, "causal_conv1d": None, "fla": None}

import logging  # noqa: E402
from functools import cache  # noqa: E402

import pytest  # noqa: E402
import warm_start  # noqa: E402, F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Workers begin with the files that have long tests, so that neither ends up waiting for the other."""

    def is_long(item):
        starts_processes = not {"processes", "subprocess"}.isdisjoint(vars(item.module))
        return starts_processes or any(map(item.get_closest_marker, ("slow", "vllm")))

    if hasattr(config, "workerinput"):
        long_files = {item.path for item in items if is_long(item)}
        items.sort(key=lambda item: item.path not in long_files)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the libraries
    gc.set_threshold(700, 10, 10)  # Python's own again, so that each test's models are freed soon


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_stays():
    """What outlives a file of tests is mostly further libraries, which later collections need not walk through."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny random model of the named kind, built once."""
    from tests import tiny  # only now, or xdist would import torch before it starts its workers

    return cache(lambda kind: str(tiny.BUILDERS[kind](tmp_path_factory.mktemp(kind))))


@pytest.fixture(scope="session")
def sample_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real samples are not beside this checkout")
    return folder


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """Each test has its own folder, seed variable and log handlers."""
    monkeypatch.chdir(tmp_path)
    os.environ["PL_GLOBAL_SEED"] = "0"
    monkeypatch.setattr(logging.getLogger("omni"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("omni"), "propagate", True)
    yield
    os.environ["PL_GLOBAL_SEED"] = "0"  # for the ranks that the next module's fixtures start before this one runs
