"""Work shared between the trainer's processes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch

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

    def map(self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
        """Divide work on `items` among the ranks. Every rank gets one result for each item, in order."""
        return self.merge(lambda: work(self.share(items)))


class Lockstep:
    """Every pass through a sharded model is a collective, so ranks with less work run idle passes."""

    def __init__(self, device: torch.device | None = None, with_gradients_only: bool = False) -> None:
        """Without a device, the model is not sharded and ranks need not agree."""
        self._device = device
        self._with_gradients_only = with_gradients_only

    @property
    def is_sharded(self) -> bool:
        return self._device is not None and not self._with_gradients_only

    def begin_pass(self) -> None:
        """Tell the other ranks that this one has work for another pass."""
        self._any_rank_works(True)

    def idle_passes(self) -> Iterator[None]:
        """Yields once for each pass that other ranks still begin."""
        while self._any_rank_works(False):
            yield

    def _any_rank_works(self, works: bool) -> bool:
        if self._device is None or (self._with_gradients_only and not torch.is_grad_enabled()):
            return works
        count = torch.tensor(int(works), device=self._device)
        torch.distributed.all_reduce(count)
        return works or bool(count)
