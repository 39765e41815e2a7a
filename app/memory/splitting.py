"""What context parallelism adds to a pass, in which the ranks of a team trade tokens for heads.

Bytes are for each token of a rank's own part of the row. Without a team, they are 0.
"""

from omni.app.memory.setup import Setup
from omni.app.memory.sizes import ModelSizes
from omni.modules.distributed.context import deal_heads


def exchange_buffers(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes that the widest layer sends and receives, on the way to the heads and back."""
    if setup.team_size == 1:
        return 0.0
    attention = 2 * sizes.head_size * (heads_of_the_team(sizes, setup) + _key_heads_of_the_team(sizes, setup))
    return 2.0 * setup.width * max(attention, sizes.widest_recurrent_exchange)


def repeated_heads(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes that an attention layer keeps for heads and key heads that more than one rank holds."""
    heads = heads_of_the_team(sizes, setup) - sizes.attention_heads
    key_heads = _key_heads_of_the_team(sizes, setup) - sizes.key_value_heads
    return 2.0 * setup.width * sizes.head_size * (heads + key_heads)


def heads_of_the_team(sizes: ModelSizes, setup: Setup) -> int:
    """The attention heads of all its ranks together. Each has equally many, even if they do not divide evenly."""
    heads, _ = deal_heads(sizes.attention_heads, sizes.key_value_heads, setup.team_size)
    return len(heads)


def _key_heads_of_the_team(sizes: ModelSizes, setup: Setup) -> int:
    _, key_heads = deal_heads(sizes.attention_heads, sizes.key_value_heads, setup.team_size)
    return len(key_heads)
