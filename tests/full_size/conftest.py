import os
from functools import cache, partial

import pytest

from tests import real_sizes
from tests.full_size.simulation.device import build_driver

BUILDERS = {
    "Nemotron Omni": real_sizes.nemotron_omni,
    "four layers of Nemotron Omni": partial(real_sizes.nemotron_omni, layers="ME*E"),
    "Llama-Nemotron 49B": real_sizes.llama_nemotron,
    "Qwen2.5-VL 3B": partial(real_sizes.qwen, size="3B"),
    "Qwen2.5-VL 7B": partial(real_sizes.qwen, size="7B"),
    "Qwen3.5 9B": partial(real_sizes.qwen3_5, size="9B"),
    "four layers of Qwen3.5 9B": partial(real_sizes.qwen3_5, size="9B", num_hidden_layers=4),
    "Qwen3.5 35B-A3B": partial(real_sizes.qwen3_5, size="35B-A3B"),
    "Qwen2.5-Omni 7B": real_sizes.qwen2_5_omni,
}


@pytest.fixture(scope="session", autouse=True)
def _driver(tmp_path_factory):
    """The server from which the ranks are forked loads it as it starts."""
    os.environ["LD_PRELOAD"] = str(build_driver(tmp_path_factory.mktemp("driver")))


@pytest.fixture(scope="session")
def weightless(tmp_path_factory):
    """The folder of the named model at its real sizes, built once."""
    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp("model")))
