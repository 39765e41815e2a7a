from functools import cache, partial

import pytest

from tests import real_sizes

BUILDERS = {
    "omni": real_sizes.nemotron_omni,
    "49B": real_sizes.llama_nemotron,
    "3B": partial(real_sizes.qwen, size="3B"),
    "7B": partial(real_sizes.qwen, size="7B"),
}


@pytest.fixture(scope="session")
def weightless(tmp_path_factory):
    """The option that names a folder with the published sizes of a Nemotron, or of Qwen2.5-VL `3B` or `7B`."""
    return cache(lambda name: f"--model.name_or_path {BUILDERS[name](tmp_path_factory.mktemp(name))}")
