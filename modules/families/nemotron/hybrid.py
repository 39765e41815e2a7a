"""Nemotron-H: the language model of Mamba, attention and expert layers, alone or inside Omni."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.activations import ReLUSquaredActivation
from transformers.models.nemotron_h.modeling_nemotron_h import (
    NemotronHExperts,
    NemotronHMamba2Mixer,
    NemotronHRMSNorm,
    NemotronHTopkRouter,
)

from omni.modules.families.family import Family
from omni.modules.families.layers import Experts, Layers, Mamba, Router, layers_of
from omni.modules.families.nemotron.mamba import BranchingMamba


class Float32Router(Router, NemotronHTopkRouter):
    """Weighs each chosen expert by the sigmoid of its logit."""

    routed_scaling_factor: float

    def weights_of(self, logits: Tensor, chosen: Tensor) -> Tensor:
        weights = logits.sigmoid().gather(1, chosen)
        if self.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.routed_scaling_factor


class AdaptableExperts(Experts, NemotronHExperts):
    """Experts without a gate: `up_proj`, a squared ReLU, and `down_proj`."""


class FusedRMSNorm(NemotronHRMSNorm):
    """The same arithmetic, in float32, within one kernel. transformers stores every step of it."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        with torch.autocast(hidden_states.device.type, enabled=False):
            states = hidden_states.to(torch.promote_types(hidden_states.dtype, self.weight.dtype))
            normed = nn.functional.rms_norm(states, self.weight.shape, self.weight.to(states), self.variance_epsilon)
        return normed.to(hidden_states.dtype)


class SquaredReLUActivation(ReLUSquaredActivation):
    """Squares in the dtype of its input. CUDA's autocast would take float32, which the next product rounds again."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return input.relu().square()


class HybridLayers(Layers):
    """Each layer is one of four kinds: Mamba, attention, experts, or a dense MLP."""

    replacements: ClassVar = {
        NemotronHTopkRouter: Float32Router,
        NemotronHExperts: AdaptableExperts,
        NemotronHMamba2Mixer: BranchingMamba,
        NemotronHRMSNorm: FusedRMSNorm,
        ReLUSquaredActivation: SquaredReLUActivation,
    }
    engine_stacks = ("up_proj", "down_proj")
    recurrent_class = BranchingMamba

    @property
    def moe_layers(self) -> list[int]:
        return [index for index, kind in enumerate(self.config.layer_types) if kind == "moe"]

    @property
    def has_recurrent(self) -> bool:
        return "linear_attention" in self.config.layer_types

    @torch.no_grad()
    def random_recurrent(self, device: torch.device) -> Mamba:
        with torch.device(device):
            mixer: Any = BranchingMamba(self.config, self.config.layer_types.index("linear_attention"))
        self.patch(mixer)
        # Its state fades slowly, so that a fault in passing it on shows.
        mixer.A_log.uniform_(-3, 0)
        mixer.dt_bias.uniform_(-3, -1)
        mixer.D.uniform_(0, 0.1)
        return mixer

    def patch(self, decoder: nn.Module) -> None:
        super().patch(decoder)
        for mixer in layers_of(decoder, BranchingMamba):
            # transformers 5.19 clamps the time step at its initialisation bound in prefill only; vLLM never does.
            mixer.time_step_limit = (0.0, float("inf"))

    def can_branch(self, decoder: Any) -> bool:
        return True

    def attention_layers(self, decoder: nn.Module) -> int:
        return self.config.layer_types.count("full_attention")


class NemotronH(Family):
    """The text-only models, such as Nemotron 3 Nano."""

    layers_class = HybridLayers

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") == "nemotron_h"
