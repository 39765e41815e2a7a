"""The account of a refit: every tensor that an engine holds is sent, once and in its shape."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from omni.modules.errors import require

Weights = Iterable[tuple[str, Tensor]]


class Manifest:
    """Ticks off the tensors of one refit. vLLM would take part of a fused layer, such as `q_proj` alone, in silence."""

    def __init__(self, shapes: Mapping[str, torch.Size]) -> None:
        self._shapes = shapes
        self._missing = set(shapes)
        self._unknown: list[str] = []

    def ticked_off(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Those of `weights` that are expected. It never raises, since other ranks may be gathering the next."""
        for name, tensor in weights:
            if name in self._missing and tensor.shape == self._shapes[name]:
                self._missing.remove(name)
                yield name, tensor
            else:
                self._unknown.append(name)

    def check(self, unloaded: Collection[str] = ()) -> None:
        """After the refit. `unloaded` are the engine's own parameters that nothing has reached."""
        for problem, names in (
            ("are unknown to the engine, repeated or of another shape", self._unknown),
            ("were not sent", self._missing),
            ("of the engine received nothing", unloaded),
        ):
            require(
                not names,
                f"Refit failed: {len(names)} tensors {problem}, such as {sorted(names)[:3]}. Check that vLLM and "
                "transformers have the versions of constraints.txt, or use --model.engine torch.",
            )
