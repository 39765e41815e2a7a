"""A process group of any size, of which only the first few ranks run. The last of those stands for all the rest.

Every collective is written down. Whenever ranks need each other's values they meet, and compare their lists.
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
from tests.full_size.simulation.tensors import values_of

c10d = torch.ops.c10d
functional = torch.ops._c10d_functional


class Collective(NamedTuple):
    """What all ranks of a group must agree on. The shape of an all-to-all is that of one row."""

    kind: str
    group: str = "all ranks"
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()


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
        self._compared = 0

    def install(self, operators):
        self.operators = operators
        distributed.init_process_group("fake", rank=self.rank, world_size=self.size, store=FakeStore())
        distributed.ProcessGroup.set_timeout = lambda group, timeout: None
        distributed.all_gather_object = self._all_gather_object
        distributed.broadcast_object_list = self._broadcast_object_list
        ranks.exchange_bytes = self._exchange_bytes
        distributed.barrier = lambda *args, **kwargs: self.meet("barrier")
        operators.overrides |= {
            c10d.allreduce_.default: self._all_reduce,
            c10d._allgather_base_.default: self._into_output("all-gather"),
            c10d._reduce_scatter_base_.default: self._into_output("reduce-scatter"),
            c10d.alltoall_base_.default: self._exchange_counts,
            functional.all_to_all_single.default: self._exchange_tokens,
            functional.all_gather_into_tensor.default: self._gather_shards,
            functional.wait_tensor.default: lambda tensor: tensor,
            functional._wrap_tensor_autograd.default: lambda tensor: tensor,
        }

    def meet(self, kind=None, value=None):
        """Every running rank's `value`. Raises unless all have come here through the same collectives."""
        if kind:
            self.collectives.append(Collective(kind))
        own = (self.collectives[self._compared :], value)
        found = {self.rank: own}
        message = pickle.dumps(own)  # `send` would only lend tensors, and the sender may have left before they are read
        for other, pipe in sorted(self.pipes.items()):  # the lower rank speaks first, so that no pipe fills for good
            if other < self.rank:
                found[other] = pickle.loads(pipe.recv_bytes())
            pipe.send_bytes(message)
            if other > self.rank:
                found[other] = pickle.loads(pipe.recv_bytes())
        for other, (theirs, _) in found.items():
            for number, (first, second) in enumerate(zip_longest(own[0], theirs), self._compared):
                if first != second:
                    raise Mismatch(f"collective {number} is {first} on rank {self.rank}, but {second} on rank {other}")
        self._compared = len(self.collectives)
        return [found[rank][1] for rank in sorted(found)]

    def _note(self, kind, group, tensor, shape=None):
        assert tensor.is_cuda, f"NCCL cannot do an {kind} of {tensor}"
        if not isinstance(group, distributed.ProcessGroup):
            is_name = isinstance(group, str)
            group = _resolve_process_group(group) if is_name else distributed.ProcessGroup.unbox(group)
        members = distributed.get_process_group_ranks(group)
        place = f"{len(members)} ranks, {members[1] - members[0]} apart" if len(members) > 1 else "1 rank"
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
        self.collectives.append(Collective(kind, place, tensor.dtype, tuple(tensor.shape if shape is None else shape)))

    def _from_all(self, values):
        return values + values[-1:] * (self.size - len(values))

    def _all_gather_object(self, outputs, value, group=None):
        outputs[:] = self._from_all(self.meet("all-gather of objects", value))

    def _exchange_bytes(self, outgoing):
        """Ranks that do not run are the home of nothing, so their parcels are empty."""
        self.exchanged = max(self.exchanged, sum(map(len, outgoing)))
        shares = self.meet("all-to-all of objects", outgoing)
        nothing = pickle.dumps(type(pickle.loads(outgoing[self.rank - 1]))())
        return [share[self.rank] for share in shares] + [nothing] * (self.size - len(shares))

    def _broadcast_object_list(self, values, src=0, group=None, **_):
        values[:] = self.meet("broadcast of objects", values)[src]

    def _all_reduce(self, tensors, group, *_):
        (tensor,) = tensors
        self._note("all-reduce", group, tensor)
        if not tensor.is_floating_point():  # a count, by which ranks decide
            tensor.known = torch.tensor(self._from_all(self.meet(value=tensor.tolist()))).sum(0)
        return tensors, FakeWork().boxed()

    def _into_output(self, kind):
        def run(output, given, group, *_):
            self._note(kind, group, given)
            return output, FakeWork().boxed()

        return run

    def _exchange_counts(self, received, sent, group, *_):
        """[ranks, experts of each]. Ranks that do not run send enough for the first to get its even share."""
        self._note("all-to-all of counts", group, sent)
        counts = [torch.tensor(table[self.rank]) for table in self.meet(value=values_of(sent).tolist())]
        if self.pipes:  # one of them also sends for the rank with fillers
            counts.append(2 * counts[0])
        counts += [counts[0]] * len(sent)
        received.known = torch.stack(counts[: len(sent)])
        self.received.add(int(received.known.sum()))
        return FakeWork().boxed()

    def _exchange_tokens(self, sent, received_sizes, sent_sizes, group):
        assert len(sent) == sum(sent_sizes)
        self._note("all-to-all", group, sent, sent.shape[1:])
        shape = [sum(received_sizes), *sent.shape[1:]]
        return self.operators.simulate(torch.ops.aten.new_empty.default, (sent, shape), {})

    def _gather_shards(self, shard, size, group):
        self._note("all-gather", group, shard)
        shape = [size * len(shard), *shard.shape[1:]]
        return self.operators.simulate(torch.ops.aten.new_empty.default, (shard, shape), {})
