"""The tests that only a GPU can run. `make test-gpu` runs them; every other test run hides the GPUs."""

import pytest
import torch


def _need_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPU{'s' * (count > 1)} and `make test-gpu`")


@pytest.fixture(autouse=True)
def _one_gpu():
    _need_gpus(1)


@pytest.fixture
def two_gpus():
    _need_gpus(2)
