"""What an export is made from, whether that is a run folder, a Trainer's checkpoint or a module in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from omni.modules.families.family import Family
from omni.modules.methods.checkpoints import POLICY_PREFIX, check_checkpoint_format, warn_of_failure
from omni.modules.methods.history import History
from omni.modules.settings.lora import LoRASettings
from omni.modules.sharding.store import StoredCheckpoint


@dataclass(frozen=True)
class StepWeights:
    """The trained weights or adapters of one step, by their names within the model. They are read one at a time."""

    step: int
    names: Sequence[str]
    read: Callable[[str], Tensor]

    @classmethod
    def of_checkpoint(cls, checkpoint: StoredCheckpoint) -> "StepWeights":
        check_checkpoint_format(checkpoint.outline)
        warn_of_failure(checkpoint.outline)
        names = [name.removeprefix(POLICY_PREFIX) for name in checkpoint.outline["state_dict"]]
        step = History.of_checkpoint(checkpoint.outline).steps
        return cls(step, names, lambda name: checkpoint.weight(POLICY_PREFIX + name))


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """Trained weights, with all else that their export states."""

    family: Family  # of the base model
    source: str  # the model from which the run began, as the user named it. It may be an adapter.
    protected: Sequence[str]  # further models that the run needs as they are
    weights: Sequence[StepWeights]  # several are averaged
    lora: LoRASettings
    fingerprint: str | None  # of the base model's weights, where it is known
    history: History
    held_out: Mapping[str, Any]  # hashes of the held-out rows, for `omni eval`

    @property
    def steps(self) -> list[int]:
        return [weights.step for weights in self.weights]
