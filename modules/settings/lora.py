"""The options of LoRA."""

from dataclasses import dataclass

from omni.modules.errors import require
from omni.modules.settings.bounds import at_least


@dataclass(frozen=True, kw_only=True)
class LoRASettings:
    """Low-rank adapters on the language model, trained in place of its weights."""

    rank: int = 0
    """The adapters' rank. At 0 there are none, and all weights are trained."""
    alpha: float = 32.0
    """An adapter's product is scaled by alpha / rank."""
    targets: list[str] | None = None
    """Last parts of module names, such as `q_proj` or `experts`. Unset, every projection that can take an adapter."""

    def __post_init__(self) -> None:
        at_least(0, "lora", rank=self.rank)
        require(self.alpha > 0, "model.lora.alpha must be above 0.")
        require(self.targets != [], "model.lora.targets is empty. Name some modules, or set it to null.")
