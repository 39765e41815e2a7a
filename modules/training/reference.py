"""Models that the policy is compared with, such as the initial one under a KL penalty."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from omni.modules.training.passes import Passes
from omni.modules.types.samples import LogProbs, Sample


class LogProbSource(Protocol):
    """Another model's view of the policy's tokens. `Passes` over a frozen copy of the policy is one."""

    def logprobs(self, samples: Sequence[Sample]) -> LogProbs:
        """For each sample, without gradients, in the host memory of its home. All ranks give it the same samples."""


@dataclass(frozen=True)
class FrozenCopy:
    """The initial model of a run that trains all weights. It need be on the GPU only while it is `present`."""

    passes: Passes
    present: Callable[[], AbstractContextManager[None]]

    def logprobs(self, samples: Sequence[Sample]) -> LogProbs:
        with self.present():
            return self.passes.logprobs(samples)


@dataclass(frozen=True)
class WithoutAdapters:
    """The initial model of a LoRA run needs no copy: it is the policy with its adapters as they began."""

    passes: Passes

    def logprobs(self, samples: Sequence[Sample]) -> LogProbs:
        adapters = self.passes.policy.adapters
        assert adapters is not None
        with adapters.as_at_the_start():
            return self.passes.logprobs(samples)
