"""The seed of a run, which is the same on every rank, and the seeds that follow from it."""

import os

import numpy


def run_seed() -> int:
    """What `seed_everything` was given, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def derived_seed(*entropy: int) -> int:
    """A seed that depends on all of these numbers."""
    return int(numpy.random.SeedSequence(entropy).generate_state(1)[0])
