"""transformers' three classes of gated delta net, each made into a `DeltaNet`.

Import this file only for such a model. transformers then imports fla-core, which takes seconds and starts CUDA.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeGatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from omni.modules.families.qwen.qwen3_5.delta_net import DeltaNet, Projected


class DenseDeltaNet(DeltaNet, Qwen3_5GatedDeltaNet):
    """That of the dense models."""


class MoeDeltaNet(DeltaNet, Qwen3_5MoeGatedDeltaNet):
    """That of the models with experts, which computes the same."""


class NextDeltaNet(DeltaNet, Qwen3NextGatedDeltaNet):
    """That of Qwen3-Next, which has two input projections in place of four, with their outputs ordered by key head."""

    def project(self: Any, hidden: Tensor) -> Projected:
        parts = self.fix_query_key_value_ordering(self.in_proj_qkvz(hidden), self.in_proj_ba(hidden))
        query, key, value, gate, strength, time_step = (part.flatten(2) for part in parts)
        return Projected(torch.cat([query, key, value], dim=-1), gate, torch.cat([strength, time_step], dim=-1))


REPLACEMENTS: dict[type[nn.Module], type[DeltaNet]] = {
    Qwen3_5GatedDeltaNet: DenseDeltaNet,
    Qwen3_5MoeGatedDeltaNet: MoeDeltaNet,
    Qwen3NextGatedDeltaNet: NextDeltaNet,
}


@torch.no_grad()
def random_mixer(config: Any, device: torch.device) -> DeltaNet:
    """A new layer of the widths in `config`. Its state fades slowly, so that a fault in passing it on shows."""
    with torch.device(device):
        mixer = DenseDeltaNet(config, config.layer_types.index("linear_attention"))
    mixer.A_log.uniform_(-3, 0)
    mixer.dt_bias.uniform_(-3, -1)
    return mixer
