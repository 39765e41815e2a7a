"""The options of LoRA."""

from dataclasses import dataclass

from omni.modules.errors import require
from omni.modules.settings.bounds import at_least


@dataclass(frozen=True, kw_only=True)
class LoRASettings:
    """Low-rank adapters on the language model, trained in place of its weights."""

    rank: int = 0
    """The adapters' rank. At 0 there are none, and all weights are trained. A peft folder as the model has its own."""
    alpha: float = 32.0
    """An adapter's product is scaled by alpha / rank."""
    targets: list[str] | None = None
    """Last parts of module names, such as `q_proj` or `experts`. Unset, every projection that can take an adapter."""
    dropout: float = 0.0
    """The share of an adapter's inputs that is dropped, in the passes that have gradients."""

    def __post_init__(self) -> None:
        at_least(0, "lora", rank=self.rank)
        require(self.alpha > 0, "model.lora.alpha must be above 0.")
        require(self.targets != [], "model.lora.targets is empty. Name some modules, or set it to null.")
        require(
            not isinstance(self.targets, str), f"model.lora.targets is a list, such as [{self.targets!r}], or null."
        )
        require(0 <= self.dropout < 1, f"model.lora.dropout is {self.dropout}; it must be at least 0 and below 1.")
