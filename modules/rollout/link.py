"""Which ranks talk to which engine, and how requests get there from a group's home and rollouts back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from omni.modules.distributed.ranks import Ranks
from omni.modules.distributed.seeds import derived_seed
from omni.modules.engines.engine import Collect, Engine, Request
from omni.modules.types.rollouts import Encoded

Item = TypeVar("Item")


@dataclass(frozen=True)
class EngineLink:
    """This rank's way to its engine. All ranks must call the methods that move something, in the same order."""

    engine: Engine
    ranks: Ranks

    def home(self, prompt: Encoded) -> int:
        """The rank that encodes, plays and grades this prompt's group."""
        return self.ranks.index if prompt.home is None else prompt.home

    def readers(self, home: int) -> range:
        """The ranks that hand the requests of that home to its engine."""
        size = self.engine.parallel_size
        first = home // size * size
        return range(first, first + (1 if self.engine.is_remote else size))

    def to_readers(self, own: Mapping[int, Item]) -> dict[int, Item]:
        """Each home gives its items. Returns those that this rank hands to its engine, in the order of their keys."""
        if self.engine.parallel_size > 1:
            own = self.ranks.send(own, lambda _: self.readers(self.ranks.index))
        return dict(sorted(own.items()))

    def to_homes(self, results: Mapping[int, Item], home_of: Callable[[int], int]) -> dict[int, Item]:
        """Of its engine's results, those whose home this rank is. Those of servers have come to the first rank."""
        if self.engine.is_remote:
            return self.ranks.send(results, lambda key: [home_of(key)])
        return {key: result for key, result in results.items() if home_of(key) == self.ranks.index}

    def submit(self, requests: Sequence[Request], temperature: float) -> Collect:
        """A user's engine may read only the seed of the call, so that differs between engines and between draws."""
        return self.engine.submit(requests, temperature, derived_seed(*(request.seed or 0 for request in requests)))
