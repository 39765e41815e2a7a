"""How ranks still work together after a failure, when some of them wait in a collective that will never end."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

from torch import distributed

from omni.modules.distributed.ranks import Ranks, Result
from omni.modules.errors import OmniError, first_line

SAVING_LIMIT = timedelta(minutes=20)
_ROLL_CALL = timedelta(seconds=10)


@dataclass(frozen=True, kw_only=True)
class StoreRanks(Ranks):
    """Ranks that exchange small results through the process group's key-value store."""

    store: distributed.Store
    _calls: Iterator[int] = field(default_factory=count)

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        return self._exchange(work, range(self.count), SAVING_LIMIT)

    def roll_call(self, work: Callable[[], Result]) -> list[Result]:
        """`gather` for quick work. It soon gives up on a rank that has been killed."""
        return self._exchange(work, range(self.count), _ROLL_CALL)

    def from_first(self, work: Callable[[], Result]) -> Result:
        """It needs no other rank to be alive."""
        return self._exchange(work, [0], SAVING_LIMIT)[0]

    def _exchange(self, work: Callable[[], Result], workers: Sequence[int], limit: timedelta) -> list[Result]:
        call = next(self._calls)
        keys = [f"{call}/{rank}" for rank in workers]
        try:
            if self.index in workers:
                self.store.set(f"{call}/{self.index}", pickle.dumps(_outcome(work)))  # type: ignore[arg-type]
            self.store.wait(keys, limit)
            outcomes = [pickle.loads(value) for value in self.store.multi_get(keys)]
        except distributed.DistError as error:
            raise OmniError("another rank does not answer") from error
        for outcome in outcomes:
            if isinstance(outcome, OmniError):
                raise outcome
        return outcomes


def _outcome(work: Callable[[], Any]) -> Any:
    """The result, or else the error, which the others must hear of, whatever it is."""
    try:
        return work()
    except Exception as error:
        return OmniError(first_line(error))
