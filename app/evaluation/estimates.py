"""Estimates from one value per prompt. A prompt's samples are not independent, so the prompt is the unit."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import TypedDict

_Z = NormalDist().inv_cdf(0.975)


class Estimate(TypedDict):
    """A mean with its 95% confidence interval, where it has one."""

    value: float
    low: float | None
    high: float | None


def share(values: Sequence[float]) -> Estimate:
    """Of values from 0 to 1. For zeros and ones, this is the Agresti-Coull interval."""
    return _bounded(values, 0, 1, _Z**2 / 2)


def share_difference(differences: Sequence[float]) -> Estimate:
    """Of values from -1 to 1. For one sample per prompt, this is Bonett and Price's interval for paired data."""
    return _bounded(differences, -1, 1, 1)


def unbounded_mean(values: Sequence[float]) -> Estimate:
    """The normal approximation."""
    value = fmean(values)
    if len(values) < 2:
        return {"value": value, "low": None, "high": None}
    margin = _Z * stdev(values) / math.sqrt(len(values))
    return {"value": value, "low": value - margin, "high": value + margin}


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def sign_test(better: int, worse: int) -> float:
    """The exact two-sided p-value. For one sample per prompt, this is McNemar's test."""
    count, log_factorial = better + worse, lambda number: math.lgamma(number + 1)
    scale = log_factorial(count) - count * math.log(2)
    tail = sum(math.exp(scale - log_factorial(k) - log_factorial(count - k)) for k in range(min(better, worse) + 1))
    return min(2 * tail, 1.0)


def _bounded(values: Sequence[float], low: float, high: float, weight: float) -> Estimate:
    """`weight` imagined prompts at each end keep the interval honest where few prompts, or none, differ."""
    count = len(values) + 2 * weight
    center = (sum(values) + weight * (low + high)) / count
    squares = sum((value - center) ** 2 for value in values) + weight * ((low - center) ** 2 + (high - center) ** 2)
    margin = _Z * math.sqrt(squares) / count
    return {"value": fmean(values), "low": max(center - margin, low), "high": min(center + margin, high)}
