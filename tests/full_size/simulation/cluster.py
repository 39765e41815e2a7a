"""A process group of any size, of which only a few ranks run. The last of those stands for all the rest.

Every collective is written down. Whenever ranks need each other's values they meet, and compare their lists.
Those within a team of context parallelism are compared only between its ranks.
"""

import pickle
from collections import Counter
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import distributed
from torch._C._distributed_c10d import FakeWork
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.testing._internal.distributed.fake_pg import FakeStore

from omni.modules.distributed import ranks
from tests.full_size.simulation.device import GPUS
from tests.full_size.simulation.tensors import Simulated, values_of

c10d = torch.ops.c10d
functional = torch.ops._c10d_functional

ALL_RANKS = "all ranks"
TEAM = "its team"


class Collective(NamedTuple):
    """What all ranks of a group must agree on. The shape of an all-to-all is that of one row."""

    kind: str
    group: str = ALL_RANKS
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    rows: tuple[int, int] | None = None  # of a team's all-to-all: from its first rank to its second, and back


class Mismatch(Exception):
    """NCCL would hang, or deliver garbage."""


class Cluster:
    def __init__(self, rank, size, pipes):
        """`pipes` lead to each other rank that runs."""
        self.rank = rank
        self.size = size
        self.pipes = pipes
        self.collectives = []
        self.received = set()  # counts of tokens, in any all-to-all on the way to the experts
        self.collective_bytes = Counter()  # that this rank sends, "within a node" and "between" nodes
        self.exchanged = 0  # the most bytes that it has sent in one all-to-all of objects
        self.observe = None  # a function that gets each collective of tensors, and the bytes that it sends
        self._met = Counter()  # by rank: how many collectives this one had made when they last met
        self._team = None
        self._team_ranks = [rank]

    def install(self, operators):
        self.operators = operators
        distributed.init_process_group("fake", rank=self.rank, world_size=self.size, store=FakeStore())
        distributed.ProcessGroup.set_timeout = lambda group, timeout: None
        distributed.all_gather_object = self._all_gather_object
        distributed.broadcast_object_list = self._broadcast_object_list
        distributed.new_subgroups = self._form_teams
        ranks.exchange_bytes = self._exchange_bytes
        distributed.barrier = lambda *args, **kwargs: self.meet("barrier")
        operators.overrides |= {
            c10d.allreduce_.default: self._all_reduce,
            c10d._allgather_base_.default: self._into_output("all-gather"),
            c10d._reduce_scatter_base_.default: self._into_output("reduce-scatter"),
            c10d.alltoall_base_.default: self._exchange_counts,
            functional.all_to_all_single.default: self._exchange_tokens,
            functional.all_gather_into_tensor.default: self._gather_shards,
            functional.wait_tensor.default: _unwrapped,
            functional._wrap_tensor_autograd.default: _unwrapped,
        }

    def meet(self, kind=None, value=None, members=None):
        """The `value` of each running rank, or of those among `members`, by rank."""
        if kind:
            self.collectives.append(Collective(kind))
        return self._trade(lambda rank: value, members)

    def leave(self):
        """Part from the other running ranks. In any further pass, all ranks have the same work as this one."""
        while self.pipes:
            self.pipes.popitem()[1].close()

    def _trade(self, value_for, members=None):
        """What each running rank has for this one. Raises unless all have come here through the same collectives."""
        others = [other for other in sorted(self.pipes) if members is None or other in members]
        shared = {other: self._since_last_meeting(other) for other in others}
        found = {self.rank: (None, value_for(self.rank))}
        for other in others:  # the lower rank speaks first, so that no pipe fills for good
            pipe = self.pipes[other]
            if other < self.rank:
                found[other] = pickle.loads(pipe.recv_bytes())
            # `send` would only lend tensors, and the sender may have left before they are read.
            pipe.send_bytes(pickle.dumps((shared[other], value_for(other))))
            if other > self.rank:
                found[other] = pickle.loads(pipe.recv_bytes())
        for other in others:
            for number, (first, second) in enumerate(zip_longest(shared[other], found[other][0]), self._met[other]):
                if first != second:
                    raise Mismatch(f"collective {number} is {first} on rank {self.rank}, but {second} on rank {other}")
            self._met[other] = len(self.collectives)
        return {rank: found[rank][1] for rank in sorted(found)}

    def _since_last_meeting(self, other):
        """The collectives on which this rank must agree with `other`. Another team's own may differ."""
        recent = self.collectives[self._met[other] :]
        return recent if other in self._team_ranks else beyond_the_team(recent)

    def _form_teams(self, size, new_subgroups=distributed.new_subgroups, **options):
        self._team, teams = new_subgroups(size, **options)
        self._team_ranks = distributed.get_process_group_ranks(self._team)
        return self._team, teams

    def _note(self, kind, group, tensor, shape=None, rows=None):
        assert tensor.is_cuda, f"NCCL cannot do an {kind} of {tensor}"
        members = distributed.get_process_group_ranks(group)
        place = f"{len(members)} ranks, {members[1] - members[0]} apart" if len(members) > 1 else "1 rank"
        place = TEAM if group is self._team else place
        # An all-gather passes every shard on, and an all-reduce is a reduce-scatter and an all-gather.
        sent = (
            (len(members) - 1)
            * tensor.nbytes
            / {"all-gather": 1, "all-reduce": len(members) / 2}.get(kind, len(members))
        )
        nodes = len({member // GPUS for member in members})
        # A ring over whole nodes crosses between them on all their GPUs' links at once.
        crossing = (nodes - 1) / nodes if kind == "all-to-all" else (nodes > 1) * nodes / len(members)
        self.collective_bytes.update({"between": sent * crossing, "within a node": sent * (1 - crossing)})
        collective = Collective(kind, place, tensor.dtype, tuple(tensor.shape if shape is None else shape), rows)
        self.collectives.append(collective)
        if self.observe:
            self.observe(collective, sent)

    def _from_all(self, values):
        """A value for every rank, given those of the running ones."""
        return [values.get(rank, values[max(values)]) for rank in range(self.size)]

    def _all_gather_object(self, outputs, value, group=None):
        outputs[:] = self._from_all(self.meet("all-gather of objects", value))

    def _exchange_bytes(self, outgoing):
        """Ranks that do not run are the home of nothing, so their parcels are empty."""
        self.exchanged = max(self.exchanged, sum(map(len, outgoing)))
        self.collectives.append(Collective("all-to-all of objects"))
        parcels = self._trade(outgoing.__getitem__)
        nothing = pickle.dumps(type(pickle.loads(min(filter(None, outgoing), key=len)))())
        return [parcels.get(rank, nothing) for rank in range(self.size)]

    def _broadcast_object_list(self, values, src=0, group=None, **_):
        is_for_team = group is not None and group is self._team
        self.collectives.append(Collective("broadcast of objects", TEAM if is_for_team else ALL_RANKS))
        own = values if src == self.rank else None
        values[:] = self.meet(value=own, members=self._team_ranks if is_for_team else None)[src]

    def _all_reduce(self, tensors, group, *_):
        (tensor,) = tensors
        self._note("all-reduce", _resolved(group), tensor)
        if not tensor.is_floating_point():  # a count, by which ranks decide
            tensor.known = torch.tensor(self._from_all(self.meet(value=tensor.tolist()))).sum(0)
        return tensors, FakeWork().boxed()

    def _into_output(self, kind):
        def run(output, given, group, *_):
            self._note(kind, _resolved(group), given)
            return output, FakeWork().boxed()

        return run

    def _exchange_counts(self, received, sent, group, *_):
        """[ranks, experts of each]. Ranks that do not run send enough for the first to get its even share."""
        group = _resolved(group)
        self._note("all-to-all of counts", group, sent)
        members = distributed.get_process_group_ranks(group)
        tables = self.meet(value=values_of(sent).tolist(), members=members)
        counts = [torch.tensor(table[members.index(self.rank)]) for table in tables.values()]
        if len(tables) > 2:  # one of them also sends for the rank with fillers
            counts.append(2 * counts[0])
        counts += [counts[0]] * len(sent)
        received.known = torch.stack(counts[: len(sent)])
        self.received.add(int(received.known.sum()))
        return FakeWork().boxed()

    def _exchange_tokens(self, sent, received_sizes, sent_sizes, group):
        assert len(sent) == sum(sent_sizes)
        group = _resolved(group)
        rows = None
        if group is self._team:
            is_first = self.rank == self._team_ranks[0]
            rows = (sent_sizes[1], received_sizes[1]) if is_first else (received_sizes[0], sent_sizes[0])
        self._note("all-to-all", group, sent, sent.shape[1:], rows)
        shape = [sum(received_sizes), *sent.shape[1:]]
        return self.operators.simulate(torch.ops.aten.new_empty.default, (sent, shape), {})

    def _gather_shards(self, shard, size, group):
        self._note("all-gather", _resolved(group), shard)
        shape = [size * len(shard), *shard.shape[1:]]
        return self.operators.simulate(torch.ops.aten.new_empty.default, (shard, shape), {})


def beyond_the_team(collectives):
    """Those on which all ranks must agree. Each team decides for itself whether a pass is split."""
    return [collective for collective in collectives if collective.group != TEAM]


def _unwrapped(tensor):
    """Another object on the same memory, as torch gives. Autograd would make a view of the very same one."""
    return Simulated(tensor.form, tensor.memory, tensor.known)


def _resolved(group):
    """The process group for which an operator got a name, or a box."""
    if isinstance(group, distributed.ProcessGroup):
        return group
    return _resolve_process_group(group) if isinstance(group, str) else distributed.ProcessGroup.unbox(group)
