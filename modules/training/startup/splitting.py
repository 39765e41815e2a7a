"""Refuses context parallelism where it cannot work: by the model's kind, and then by a comparison on its ranks."""

from dataclasses import replace
from itertools import chain, cycle, islice

import torch

from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.loading import empty_model
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.policy import Policy
from omni.modules.training.startup.backward import split_backward_fault
from omni.modules.training.startup.faults import attempt, median_fault
from omni.modules.training.startup.kernels import PROSE

_OPTION = "model.sharding.context_parallel_size"
_TOKENS_PER_RANK = 6  # few, so that most tokens depend on what other ranks hold


def check_splittable(family: Family, size: int, ranks: int) -> None:
    """Refuse teams of `size` for this model, or for so many `ranks`, before any weight is read."""
    if size == 1:
        return
    require(
        ranks % size == 0,
        f"{_OPTION} is {size}, which does not divide the {ranks} rank{'s' * (ranks > 1)} of this run. Change it, or "
        "trainer.devices.",
    )
    _refuse(family, Policy(family, empty_model(family)).splitting_obstacle)


@torch.no_grad()
def compare_split_pass(policy: Policy, ranks: Ranks, trains: bool) -> None:
    """Stop unless a split pass gives the log-probs of a whole one. All ranks must call this.

    If the policy `trains`, a recurrent layer's gradient is compared too.
    """
    team = policy.team
    if team is None:
        return
    _refuse(policy.family, policy.splitting_obstacle)
    tokens = islice(cycle(policy.family.tokenize(PROSE)), _TOKENS_PER_RANK * team.size)
    batch = plain_batch([policy.text_sample(list(tokens))])

    def compare() -> str | None:
        whole = policy(batch)
        split = policy(replace(batch, is_split=True))
        if not team.is_first:
            return None
        is_past_a_border = (batch.predictors >= _TOKENS_PER_RANK).to(whole.device)
        differences = (split - whole)[is_past_a_border].abs()
        return median_fault(differences, policy.compute_dtype, "its log-probs differ from those of a whole pass")

    # A rank that went on after an error would leave its team waiting.
    stop = f"Set {_OPTION} to 1: {policy.family.path} cannot split a sequence over ranks"
    own = [attempt(compare, stop)]
    if trains and policy.family.layers.has_recurrent:
        own.append(split_backward_fault(policy, team, stop))
    fault = next(filter(None, chain.from_iterable(ranks.gather(lambda: own))), None)
    _refuse(policy.family, fault and f"in a trial, {fault}")


def _refuse(family: Family, obstacle: str | None) -> None:
    require(
        obstacle is None,
        f"{family.path} cannot split a sequence over ranks: {obstacle}. Set {_OPTION} to 1, and lower "
        "model.policy.context_length if a sequence then does not fit.",
    )
