"""Work shared between the trainer's processes."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch.distributed.distributed_c10d import _get_object_coll_device

from omni.modules.errors import OmniError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """This process among those of the run. All must call the methods that exchange results, in the same order."""

    index: int = 0
    count: int = 1
    nodes: int = 1
    # The error with which this process waits in `gather`. If the work held a collective, the others will never come.
    unshared_error: ClassVar[OmniError | None] = None

    @property
    def index_on_node(self) -> int:
        return self.index % (self.count // self.nodes)

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result, on every rank. If one rank meets a user's mistake all raise it, so none waits."""
        if self.count == 1:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except OmniError as error:
            outcome = error
            Ranks.unshared_error = error
        outcomes: list[Any] = [None] * self.count
        try:
            torch.distributed.all_gather_object(outcomes, outcome)
        finally:
            Ranks.unshared_error = None
        outcomes[self.index] = outcome
        for outcome in outcomes:
            if isinstance(outcome, OmniError):
                raise outcome
        return outcomes

    def together(self, work: Callable[[], Result]) -> Result:
        """This rank's own result, which is sent nowhere. As in `gather`, all ranks raise a mistake that one meets."""
        own: list[Result] = []
        self.gather(lambda: own.append(work()))
        return own[0]

    def from_first(self, work: Callable[[], Result]) -> Result:
        """The result of work that the first rank alone does, on every rank."""
        outcomes: list[Any] = self.gather(work if self.index == 0 else lambda: None)
        return outcomes[0]

    def broadcast(self, item: Item, source: int) -> Item:
        """The `item` of the rank `source`, on every rank. For a large one: `gather` makes room for one from each."""
        items = [item]
        if self.count > 1:
            torch.distributed.broadcast_object_list(items, src=source)
        return item if source == self.index else items[0]

    def exchange(self, parcels: Sequence[Item]) -> list[Item]:
        """Send each rank its one of `parcels`, and return what each has sent here. No third rank sees a parcel."""
        if self.count == 1:
            return list(parcels)
        outgoing = [b"" if rank == self.index else pickle.dumps(parcel) for rank, parcel in enumerate(parcels)]
        incoming = exchange_bytes(outgoing)
        return [parcels[rank] if rank == self.index else pickle.loads(data) for rank, data in enumerate(incoming)]

    def send(self, items: Mapping[int, Item], to: Callable[[int], Iterable[int]]) -> dict[int, Item]:
        """Send each item `to` the ranks that its key calls for. Returns the items that came here, from any rank."""
        parcels: list[dict[int, Item]] = [{} for _ in range(self.count)]
        for key, item in items.items():
            for rank in to(key):
                parcels[rank][key] = item
        return {key: item for parcel in self.exchange(parcels) for key, item in parcel.items()}

    def share(self, items: Sequence[Item], group_size: int = 1) -> Sequence[Item]:
        """This rank's part of `items`, dealt in turn. Each `group_size` neighbouring ranks get the same part."""
        return items[self.index // group_size :: self.count // group_size]

    def merge(self, work: Callable[[], Sequence[Result]], group_size: int = 1) -> list[Result]:
        """The reverse of `share`: `work` gives a result for each own item, and every rank gets all of them in order."""

        def once_for_each_group() -> Sequence[Result]:
            results = work()
            return results if self.index % group_size == 0 else ()

        shares = self.gather(once_for_each_group)[::group_size]
        return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]


ALONE = Ranks()  # a process that shares its work with no other


def exchange_bytes(outgoing: Sequence[bytes]) -> list[bytes]:
    """An all-to-all over all ranks, of messages that differ in size."""
    device = _get_object_coll_device()
    sent = [len(data) for data in outgoing]
    sizes = torch.empty(len(sent), dtype=torch.long, device=device)
    torch.distributed.all_to_all_single(sizes, torch.tensor(sent, device=device))
    received = sizes.tolist()
    joined = torch.frombuffer(bytearray().join(outgoing), dtype=torch.uint8).to(device)
    arrived = joined.new_empty(sum(received))
    torch.distributed.all_to_all_single(arrived, joined, received, sent)
    return [data.numpy().tobytes() for data in arrived.cpu().split(received)]


class Lockstep:
    """Every pass through a sharded model is a collective, so ranks with less work run idle passes."""

    def __init__(self, device: torch.device | None = None, with_gradients_only: bool = False) -> None:
        """Without a device, the model is not sharded and ranks need not agree."""
        self._device = device
        self._with_gradients_only = with_gradients_only

    @property
    def is_sharded(self) -> bool:
        return self._device is not None and not self._with_gradients_only

    @property
    def is_needed(self) -> bool:
        """Whether a pass that begins now is one that all ranks must run."""
        return self._device is not None and (torch.is_grad_enabled() or not self._with_gradients_only)

    def begin_pass(self) -> None:
        """Where ranks cannot know each other's work, as in decoding: tell them that this one has another pass."""
        self._any_rank_works(True)

    def idle_passes(self) -> Iterator[None]:
        """Yields once for each pass that other ranks still begin."""
        while self._any_rank_works(False):
            yield

    def _any_rank_works(self, works: bool) -> bool:
        if not self.is_needed:
            return works
        count = torch.tensor(int(works), device=self._device)
        torch.distributed.all_reduce(count)
        return works or bool(count)
