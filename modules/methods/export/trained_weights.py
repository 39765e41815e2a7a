"""What a run's checkpoints make of the source model's tensors, under the names on disk, one layer at a time."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.loading import empty_model, model_folder, weight_files
from omni.modules.families.transformers_compat import (
    checkpoint_tensors,
    layer_of,
    recall_stored_prefixes,
    stored_shapes,
    tensors_as_stored,
)
from omni.modules.methods.export.result import StepWeights
from omni.modules.policy.adapters import base_name, is_adapter
from omni.modules.policy.policy import Policy
from omni.modules.settings.lora import LoRASettings


class TrainedWeights:
    """The mean of the checkpoints' weights, for an export to put in the place of the source model's tensors."""

    def __init__(self, family: Family, checkpoints: Sequence[StepWeights], model: Any = None) -> None:
        """`model` is an empty model of that family, if the caller has built one."""
        self._model = model or Policy(family, empty_model(family)).model
        self._checkpoints = checkpoints
        self._shapes = stored_shapes(weight_files(model_folder(family.path)))
        recall_stored_prefixes(self._model, self._shapes)
        weights = {base_name(name): weight for name, weight in self._model.named_parameters()}
        # A source may store a tied weight under both names. Left stale, the second would come untied on loading.
        tied = self._model.all_tied_weights_keys
        self._aliases = {self._stored_name(alias): self._stored_name(name) for alias, name in tied.items()}
        # A layer is converted whole, since one tensor on disk may be fused from several.
        layers: dict[str, dict[str, Tensor]] = {}
        for name in self._changed():
            require(name in weights, f"{family.path} has no weight {name}. Has it changed since the run began?")
            layers.setdefault(layer_of(name) or name, {})[name] = weights[name]
        self._members = {stored: tuple(layer) for layer in layers.values() for stored in self._as_stored(layer)}
        self._current: dict[str, Tensor] = {}

    def names(self) -> set[str]:
        """The names on disk of all tensors that were trained."""
        return set(self._members)

    def replace(self, stored: str, original: Tensor) -> Tensor | None:
        """What stands in the place of that tensor of the source, or None if it was not trained."""
        stored = self._aliases.get(stored, stored)
        if stored in self._members and stored not in self._current:
            self._current.clear()
            self._current = self._as_stored({name: self._mean(name) for name in self._members[stored]})
        return self._current.get(stored)

    def _changed(self) -> list[str]:
        return list(self._checkpoints[0].names)

    def _read(self, checkpoint: StepWeights, name: str) -> Tensor:
        return checkpoint.read(name)

    def _mean(self, name: str) -> Tensor:
        first, *others = (self._read(checkpoint, name) for checkpoint in self._checkpoints)
        return sum(others, first) / len(self._checkpoints) if others else first

    def _as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors_as_stored(self._model, tensors, self._shapes)

    def _stored_name(self, name: str) -> str:
        return next(iter(checkpoint_tensors(self._model, {name: self._model.get_parameter(name)})))


class MergedAdapters(TrainedWeights):
    """The source's weights plus the mean of the adapters' products, which is not the product of their means."""

    def __init__(self, family: Family, checkpoints: Sequence[StepWeights], settings: LoRASettings) -> None:
        policy = Policy(family, empty_model(family))
        self._adapters = policy.add_adapters(settings)
        for checkpoint in checkpoints:
            check_same_adapters(policy.model, checkpoint)
        super().__init__(family, checkpoints, policy.model)

    def replace(self, stored: str, original: Tensor) -> Tensor | None:
        delta = super().replace(stored, original)
        return None if delta is None else original.float() + delta

    def _changed(self) -> list[str]:
        return list(self._adapters.layers)

    def _read(self, checkpoint: StepWeights, name: str) -> Tensor:
        factors = set(self._adapters.factors(name))
        for path, parameter in self._model.named_parameters():
            if parameter in factors:
                parameter.data = checkpoint.read(path)
        return self._adapters.delta(name)


def check_same_adapters(model: Any, weights: StepWeights) -> None:
    """Refuse settings that give `model` other adapters than those that were trained."""
    shapes = {name: weight.shape for name, weight in model.named_parameters() if is_adapter(name)}
    require(
        shapes.keys() == set(weights.names) and all(weights.read(name).shape == shapes[name] for name in shapes),
        "The checkpoint has other adapters than model.lora describes. Give the rank and targets of its run.",
    )


def check_finite(name: str, tensor: Tensor) -> None:
    require(
        tensor.isfinite().all(),
        f"{name} is not finite in {tensor.dtype}: the run has diverged, or its checkpoint is damaged. Nothing was "
        "exported. Choose an earlier step.",
    )
