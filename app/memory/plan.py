"""What a plan says: bytes, by the phase of a step and by what takes them."""

from dataclasses import dataclass

from omni.app.memory.setup import Setup

GB = 1e9

Parts = dict[str, float]  # bytes, by the row of `omni plan` in which they stand


@dataclass(frozen=True)
class Plan:
    """The bytes that a run needs. `phases` are per device, and `host` is per node."""

    setup: Setup
    trained: int  # parameters
    phases: dict[str, Parts]
    counted: float  # of the fuller phase: only the tensors that are certain to be there at once
    host: float  # what is offloaded there
    episodes_on_host: float  # the features of a step's episodes, if results with media fill all their contexts
    loading: float  # the host's copies of the model, on their way to the GPUs
    checkpoint: float
    engine_share: float | None  # of each GPU, given or derived; None without vLLM on a GPU of known size
    engine_weights: float
    engine_minimum: float  # vLLM's weights, its workspace, and a cache for one context

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    def on_host(self, per_device: float) -> float:
        """What a node's host memory holds if each device holds this much. Without GPUs, the devices are the host."""
        return self.host + (0.0 if self.setup.gpu_memory else self.setup.devices * per_device)
