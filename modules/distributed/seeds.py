"""The seed of a run, which is the same on every rank, and the seeds that follow from it.

    run -> step -> group (by its prompt's position in the data) -> rollout (by its index in the group)

Nothing in that chain knows of ranks or batches, so they do not change a rollout's random numbers.
"""

import os

import numpy


def run_seed() -> int:
    """What `seed_everything` was given, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def training_seed(finished_steps: int) -> int:
    """The seed of the step that follows that many, so neither validation nor a restart changes what it samples."""
    return derived_seed(run_seed(), finished_steps, 0)


def validation_seed(finished_steps: int, batch_index: int) -> int:
    """The seed of one batch of the validation after that many steps."""
    return derived_seed(run_seed(), finished_steps, 1 + batch_index)


def derived_seed(*entropy: int) -> int:
    """A seed that depends on all of these numbers. It has 32 bits, which every library takes."""
    return int(numpy.random.SeedSequence(entropy).generate_state(1)[0])


def request_seed(*entropy: int) -> int:
    """A seed for `Request.seed`. It has 62 bits, so that no two of a run's millions of rollouts get the same."""
    return int(numpy.random.SeedSequence(entropy).generate_state(1, numpy.uint64)[0]) >> 2
