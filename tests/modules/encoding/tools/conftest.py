from functools import cache

import pytest

from tests.helpers import load_policy
from tests.templates import model_with


@pytest.fixture(scope="package")
def policy_with(tmp_path_factory):
    """A tiny policy with one of `TEMPLATES`, loaded once for each format of calls."""
    folder = cache(lambda name: model_with(name, tmp_path_factory.mktemp(name)))
    return cache(lambda name, tool_format="auto": load_policy(folder(name), tool_format=tool_format))
