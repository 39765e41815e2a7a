"""The bytes that teachers add to a plan. They have a phase of their own, between generating and the update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from omni.app.memory.setup import Setup
from omni.app.memory.sizes import ModelSizes
from omni.app.memory.splitting import exchange_buffers
from omni.modules.distributed.layout import Layout
from omni.modules.training.teachers.reading import OVERRUN


@dataclass(frozen=True)
class TeacherBytes:
    """Per rank."""

    staying: float = 0.0  # weights that are on the device in every phase
    coming: float = 0.0  # the weights of the largest teacher that is there only while it scores
    gathered: float = 0.0  # of its sharded weights, during a pass
    activations: float = 0.0  # of its longest pass
    heads: float = 0.0  # the whole copies of output heads that an update needs
    states_in_update: float = 0.0  # the hidden states of a split micro-batch, which each rank of a team holds whole
    parked: float = 0.0  # weights in host memory
    kept_on_host: float = 0.0  # the heads, and the hidden states of a step's responses at their longest


def teacher_bytes(policy: ModelSizes, others: Sequence[ModelSizes], setup: Setup) -> TeacherBytes:
    """For the teachers that are `others`, and for the policy if it is a teacher itself."""
    own = {teacher.name_or_path for teacher in setup.teacher.teachers if teacher.is_self}
    scoring = [*others, *[policy] * len(own)]
    if not (scoring and setup.trains):
        return TeacherBytes()
    shards = [_language_weights(sizes, setup) for sizes in others]
    towers = [4.0 * sizes.frozen_towers for sizes in others]
    whole = [sum(pair) for pair in zip(shards, towers, strict=True)]
    heads = sum(setup.width * policy.vocabulary * sizes.hidden_size for sizes in scoring)
    keeps_states = setup.teacher.divergence != "sampled"
    # A sample's states are at its home, and at the rank that trains on it.
    states = (1 + keeps_states) * setup.width * setup.sampled_tokens * max(sizes.hidden_size for sizes in scoring)
    are_parked = bool(setup.gpu_memory) and not setup.offloads and setup.strategy != "deepspeed_stage_3"
    return TeacherBytes(
        staying=0.0 if are_parked else sum(towers if setup.offloads else whole),
        coming=max(whole, default=0.0) if are_parked else 0.0,
        gathered=max(_gathered(sizes, setup) for sizes in scoring),
        activations=max(_activations(sizes, setup) for sizes in scoring),
        heads=heads * keeps_states * bool(setup.gpu_memory),
        states_in_update=keeps_states * max(_whole_states(sizes, setup) for sizes in scoring),
        parked=sum(whole) if are_parked else sum(shards) * setup.offloads,
        kept_on_host=heads + states,
    )


def _language_weights(sizes: ModelSizes, setup: Setup) -> float:
    count = sizes.trained + sizes.frozen
    if setup.strategy == "deepspeed_stage_3":  # which leaves the embeddings and the head whole
        in_blocks = sum(block.parameters for block in sizes.blocks)
        return 4.0 * (in_blocks / setup.ranks + count - in_blocks)
    return setup.width * count / (_layout(sizes, setup).shards if setup.strategy == "fsdp" else 1)


def _gathered(sizes: ModelSizes, setup: Setup) -> float:
    """The embeddings and the head with their buffer, the running block with its buffer, and the next."""
    elsewhere = 1 - 1 / _layout(sizes, setup).expert_ranks
    block = max(block.parameters - elsewhere * block.expert_parameters for block in sizes.blocks)
    return setup.gathered_width * (2 * (sizes.head + sizes.embedding) + 3 * block)


def _activations(sizes: ModelSizes, setup: Setup) -> float:
    """A pass without gradients holds one block's values at a time. A team's first rank then gathers its result."""
    tokens = max(setup.policy.micro_batch_tokens, OVERRUN * setup.policy.context_length)
    per_token = setup.width * max(block.activations for block in sizes.blocks) + exchange_buffers(sizes, setup)
    return math.ceil(tokens / setup.team_size) * per_token + 2 * _whole_states(sizes, setup)  # in parts, and joined


def _whole_states(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes of the final hidden states of a pass that is split. Those of a whole pass are among its activations."""
    return setup.width * setup.policy.longest_pass() * sizes.hidden_size if setup.team_size > 1 else 0.0


def _layout(sizes: ModelSizes, setup: Setup) -> Layout:
    sharding = setup.sharding
    layout = Layout(setup.ranks, sizes.experts, sharding.expert_parallel_size, sharding.shard_group_size)
    return layout.as_far_as_possible()
