"""What all start-up comparisons share. A fault is a clause that says why a fast path cannot be trusted."""

from collections.abc import Callable

import torch
from torch import Tensor

from omni.modules.errors import require

# Bounds on the median log-prob difference. Single tokens of a bf16 MoE differ by more than 1.
MEDIAN_BOUND = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def attempt(compare: Callable[[], str | None], stop_with: str | None = None) -> str | None:
    """The fault that `compare` finds, if any. A kernel that raises is a fault too, unless memory ran out.

    Given `stop_with`, a remedy, such a kernel ends the run instead.
    """
    try:
        return compare()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, AssertionError) as error:  # what a kernel raises for inputs it cannot take
        fault = f"it raised {type(error).__name__}: {error}"
        require(stop_with is None, f"{stop_with}, because {fault}")
        return fault


def median_fault(differences: Tensor, dtype: torch.dtype, complaint: str) -> str | None:
    """`complaint` with its figures, if the median of `differences` is more than rounding in `dtype` explains."""
    median = float(differences.median())
    bound = MEDIAN_BOUND[dtype]
    return None if median <= bound else f"{complaint} by a median of {median:.2g} (bound {bound:g})"
