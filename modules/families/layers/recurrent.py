"""Layers that carry a state from token to token, such as Mamba and the gated delta net."""

import importlib
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from omni.modules.types import Arguments


class Recurrent(nn.Module):
    """A mixer whose `forward` takes `branches`: a prompt's state goes to its responses, and no further."""

    title: ClassVar[str] = "recurrent"  # as in "its Mamba layers" and "the fused Mamba kernels"
    kernel_packages: ClassVar[Mapping[str, str]] = {}  # for a GPU: each one's name for pip, and a module to import
    fallback_cost: ClassVar[str] = "is much slower"  # completes "The fallback ...", for a run without those packages
    kernels_break_cpu: ClassVar[bool] = False  # whether they are called for tensors on a CPU too, once installed
    can_split: ClassVar[bool] = False  # whether `forward` also takes `split`, for context parallelism
    pads_responses: ClassVar[bool] = True  # whether it pays for padding a prompt's responses to the longest
    min_saving_on_gpu: ClassVar[float] = 1.05  # the factor in tokens from which sharing a prompt pays there

    hidden_size: int
    chunk_size: int

    @classmethod
    def missing_kernels(cls) -> list[str]:
        """Those of `kernel_packages` that cannot be imported. A broken build counts as missing."""
        return [package for package, module in cls.kernel_packages.items() if not can_import(module)]

    @classmethod
    def engine_arguments(cls, config: Any, dtype: torch.dtype, on_gpu: bool) -> Arguments:
        """What vLLM must be told for a language model with such layers. It refuses what vLLM cannot compute."""
        return {"mamba_ssm_cache_dtype": "float32"}  # vLLM's name for the state of any recurrent layer

    @classmethod
    def example(cls, device: torch.device) -> "Recurrent | None":
        """A random layer of usual widths, on which `omni doctor` tries the kernels without a model."""
        return None

    @property
    def state_size(self) -> int:
        """The values that an engine keeps for one sequence."""
        return 0

    @property
    def inner_activations(self) -> int:
        """The values that a pass keeps for each token, beyond twice the inputs and outputs of its projections."""
        return 0

    def without_kernels(self, hidden: Tensor) -> Tensor:
        """What the layer computes for `hidden` [B, L, width], in plain arithmetic. Start-up compares the two."""
        raise NotImplementedError


class Mamba(Recurrent):
    """A Mamba 2 mixer, which runs on the kernels that transformers finds."""

    title = "Mamba"
    kernel_packages: ClassVar = {"mamba-ssm": "mamba_ssm", "causal-conv1d": "causal_conv1d"}
    fallback_cost = "is much slower and keeps about 4 GiB per layer at 8,000 tokens"
    kernels_break_cpu = True
    min_saving_on_gpu = 1.5  # sharing gives up the fully fused kernel

    intermediate_size: int
    ssm_state_size: int

    @property
    def state_size(self) -> int:
        return self.intermediate_size * self.ssm_state_size


@cache
def can_import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except Exception:  # a build for another torch or CUDA fails in many ways
        return False
    return True
