"""Measures what a split training pass holds and sends, beside the same pass on a single rank.

Activations are the simulated bytes that a pass holds beyond a filler pass of two tokens, which gathers the same weights
and makes the same gradients. Their peaks are compared layer by layer: from each of FSDP's collectives to the next.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from tests.full_size.simulation.cluster import TEAM
from tests.full_size.simulation.tensors import HELD, PEAK

_OF_FSDP = ("all-gather", "reduce-scatter")


class Activations(NamedTuple):
    """Bytes on one GPU."""

    kept: int  # between the forward and the backward pass
    peak: int  # the most in any layer of either, the output head included


class LongPass(NamedTuple):
    split: Activations
    whole: Activations  # as without context parallelism
    sent: Counter  # bytes of the split pass, for the "team", "FSDP" and the "experts"


@dataclass
class _Trace:
    """Bytes beyond those that were held before the pass."""

    peaks: list[int] = field(default_factory=list)  # up to each of FSDP's collectives, and after the last
    kept: int = 0
    sent: Counter = field(default_factory=Counter)


def measure_long_pass(policy, batch, cluster):
    """Run the split `batch` again, and then whole. Simulated memory has no limit, so the latter fits."""
    filler = _trace(policy, policy.filler(), cluster)
    split = _trace(policy, batch, cluster)
    whole = _trace(policy, replace(batch, is_split=False), cluster)
    return LongPass(_beyond(filler, split), _beyond(filler, whole), split.sent)


def _beyond(filler, trace):
    peak = max(own - fillers for own, fillers in zip(trace.peaks, filler.peaks, strict=True))
    return Activations(trace.kept - filler.kept, peak)


def _trace(policy, batch, cluster):
    trace = _Trace()
    policy.zero_grad()
    before = HELD["cuda"]
    PEAK["cuda"] = before

    def note_peak():
        trace.peaks.append(PEAK["cuda"] - before)
        PEAK["cuda"] = HELD["cuda"]

    def observe(collective, sent):
        if collective.kind in _OF_FSDP:
            note_peak()
            trace.sent["FSDP"] += sent
        else:
            trace.sent["team" if collective.group == TEAM else "experts"] += sent

    cluster.observe = observe
    with torch.enable_grad(), policy.attention_kernels():
        loss = policy(batch).sum()
        trace.kept = HELD["cuda"] - before
        loss.backward()
    note_peak()
    return trace
