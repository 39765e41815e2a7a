"""Where samples live, and how they reach the ranks that run them.

One rank, a sample's home, holds its tokens, features and log-probs. The others hold its outline: the same object with
empty tensors, which is enough to plan passes and to count denominators. So all ranks decide alike without the payload.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from omni.modules.distributed.ranks import Ranks
from omni.modules.types.samples import Sample

Value = TypeVar("Value")


@dataclass(frozen=True)
class Homes:
    """Every rank calls each method with the same samples. One whose `home` is None is whole on all ranks."""

    ranks: Ranks

    def holds(self, sample: Sample) -> bool:
        return sample.home in (None, self.ranks.index)

    def held(self, samples: Sequence[Sample]) -> list[Sample]:
        return list(filter(self.holds, samples))

    def tell(self, samples: Sequence[Sample], measure: Callable[[Sample], Value]) -> list[Value]:
        """A small value for each sample, which its home measures and every rank gets."""
        own = {index: measure(sample) for index, sample in enumerate(samples) if self.holds(sample)}
        if any(sample.home is not None for sample in samples):
            own = {index: value for share in self.ranks.gather(lambda: own) for index, value in share.items()}
        return [own[index] for index in range(len(samples))]

    def everywhere(self, samples: Sequence[Sample]) -> list[Sample]:
        """These few samples, whole on every rank."""
        homes = dict.fromkeys(sample.home for sample in samples if sample.home is not None)
        arrived = {
            home: iter(self.ranks.broadcast([sample for sample in samples if sample.home == home], home))
            for home in homes
        }
        return [sample if sample.home is None else next(arrived[sample.home]) for sample in samples]

    def fetch(self, wanted: Sequence[Sequence[Sample]]) -> dict[Sample, Sample]:
        """`wanted` lists the samples of each rank. Returns the whole form of each of this rank's."""
        own = wanted[self.ranks.index]
        if all(sample.home is None for samples in wanted for sample in samples):
            return {sample: sample for sample in own}
        parcels = [[sample for sample in samples if sample.home == self.ranks.index] for samples in wanted]
        arrived = [iter(parcel) for parcel in self.ranks.exchange(parcels)]
        return {sample: sample if sample.home is None else next(arrived[sample.home]) for sample in own}

    def send_home(self, samples: Sequence[Sample], own: Mapping[Sample, Value]) -> dict[Sample, Value]:
        """Each rank has results for some of `samples`. Returns those of the samples that this rank holds."""
        homes = [range(self.ranks.count) if sample.home is None else [sample.home] for sample in samples]
        results = {index: own[sample] for index, sample in enumerate(samples) if sample in own}
        return {samples[index]: value for index, value in self.ranks.send(results, homes.__getitem__).items()}
