"""Which weights of a model take an adapter."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from omni.modules.distributed.gathering import full_shape
from omni.modules.errors import OmniError, require
from omni.modules.families.layers import Layers
from omni.modules.families.transformers_compat import checkpoint_name, decoder_blocks


@dataclass(frozen=True)
class Target:
    """A linear layer of the language model, or a weight that stacks all experts of a layer."""

    name: str  # within the model
    stored_name: str  # in the model's files, and so in adapters that were trained under an older transformers
    is_stack: bool

    @property
    def kind(self) -> str:
        return "experts" if self.is_stack else self.name.rpartition(".")[2]

    def is_named_by(self, wanted: str) -> bool:
        """Whether an entry of `model.lora.targets` means this one. A bare `up_proj` never means the experts'."""
        if "." not in wanted:
            return wanted == self.kind
        paths = (self.name, self.stored_name, *([self.name.rpartition(".")[0]] if self.is_stack else []))
        return any(f".{path}".endswith(f".{wanted}") for path in paths)


def possible_targets(model: Any, decoder: nn.Module, layers: Layers) -> list[Target]:
    """All that can take an adapter. `decoder` is the language model within `model`."""
    in_blocks = {module for block in decoder_blocks(decoder) for module in block.modules()}
    found = []
    for name, module in model.named_modules():
        if module not in in_blocks or _is_bypassed(model, name, layers):
            continue
        if isinstance(module, nn.Linear):
            found.append(Target(name, checkpoint_name(model, f"{name}.weight").removesuffix(".weight"), is_stack=False))
        elif name.endswith(".experts"):
            stacks = (path for path, weight in module.named_parameters(name, False) if len(full_shape(weight)) == 3)
            found += [Target(path, checkpoint_name(model, path), is_stack=True) for path in stacks]
    return found


def chosen_targets(model: Any, decoder: nn.Module, layers: Layers, wanted: list[str] | None) -> list[Target]:
    """Those that `model.lora.targets` names, or the default ones. An entry that names none is refused."""
    possible = possible_targets(model, decoder, layers)
    if wanted is None:
        return [target for target in possible if target.kind not in layers.optional_adapters]
    bypassed = {name.rpartition(".")[2] for name, _ in decoder.named_modules() if _is_bypassed(decoder, name, layers)}
    kinds = ", ".join(sorted({target.kind for target in possible}))
    for entry in wanted:
        if not any(target.is_named_by(entry) for target in possible):
            require(
                entry.rpartition(".")[2] not in bypassed,
                f"model.lora.targets has `{entry}`, but a fused kernel reads that weight directly and would skip the "
                f"adapter. Remove it. These can be adapted: {kinds}.",
            )
            raise OmniError(f"model.lora.targets has `{entry}`, but this model has: {kinds}.")
    return [target for target in possible if any(map(target.is_named_by, wanted))]


def _is_bypassed(root: nn.Module, name: str, layers: Layers) -> bool:
    parent, _, kind = name.rpartition(".")
    return layers.bypasses_adapter(root.get_submodule(parent), kind)
