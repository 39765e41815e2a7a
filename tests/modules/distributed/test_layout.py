"""The arithmetic that divides ranks into copies, shards and groups of experts."""

import math

import pytest

from omni.modules.distributed.layout import Layout
from omni.modules.errors import OmniError


@pytest.mark.parametrize(
    ("ranks", "experts", "copies", "shards"),
    [(1, 128, 1, 1), (8, 128, 1, 8), (24, 128, 3, 8), (512, 128, 4, 128), (3, 8, 3, 1), (6, 0, 1, 6)],
)
def test_a_copy_is_spread_as_widely_as_whole_experts_allow(ranks, experts, copies, shards):
    layout = Layout(ranks, experts)
    layout.check()
    assert (layout.copies, layout.shards) == (copies, shards)


def test_the_last_shard_may_be_smaller_unless_the_experts_are_spread():
    assert Layout(8, 60).shards == 8
    assert Layout(6, 128).shards == 6
    assert Layout(8, 60, expert_ranks=2).shards == 4
    assert Layout(16, 60).shards == 4  # the last rank would hold none


@pytest.mark.parametrize("experts", [0, 128])
def test_a_shard_group_may_be_kept_within_a_node(experts):
    layout = Layout(512, experts, shard_ranks=8)
    layout.check()
    assert layout.weight_axes == {"copies": 64, "shards": 8}


def test_the_axes_end_with_those_that_carry_most_traffic():
    assert list(Layout(8, 128, 8).weight_axes.items()) == [("shards", 8)]
    assert list(Layout(8, 128, 8).expert_axes.items()) == [("replicas", 1), ("experts", 8)]
    assert list(Layout(24, 128, 4).weight_axes.items()) == [("copies", 3), ("shards", 8)]
    assert list(Layout(24, 128, 4).expert_axes.items()) == [("copies", 3), ("replicas", 2), ("experts", 4)]


def test_both_meshes_hold_every_rank_once():
    for ranks in range(8, 520, 8):
        layout = Layout(ranks, 128, 8)
        layout.check()
        assert math.prod(layout.weight_axes.values()) == math.prod(layout.expert_axes.values()) == ranks
        assert 128 % layout.shards == 0


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [
        (Layout(4, 128, 8), "is 8, which does not divide the 4 ranks"),
        (Layout(4, 0, 2), "whose family can spread its experts"),
        (Layout(6, 8, 3), "does not divide the model's 8 experts. Use 2, or"),
        (Layout(12, 0, shard_ranks=8), "shard_group_size is 8, which does not divide the 12 ranks of this run. Use 4"),
        (Layout(24, 128, shard_ranks=24), "and the 128 experts. Use 8"),
    ],
)
def test_a_size_that_does_not_fit_is_refused(layout, complaint):
    with pytest.raises(OmniError, match=complaint):
        layout.check()
