"""A Mamba layer apart from the model, on which its GPU kernels are tuned and checked."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, softplus

from omni.modules.families.transformers_compat import match_engine_numerics
from omni.modules.policy.shared_prompt import BranchingMamba
from omni.modules.types.samples import Branches


@torch.no_grad()
def random_mamba(config: Any, device: torch.device) -> BranchingMamba:
    """A layer of a Nemotron's widths. Its state fades slowly, so that a fault in passing it on shows."""
    with torch.device(device):
        mixer = BranchingMamba(config, config.layer_types.index("linear_attention"))
    match_engine_numerics(mixer)
    mixer.A_log.uniform_(-3, 0)
    mixer.dt_bias.uniform_(-3, -1)
    mixer.D.uniform_(0, 0.1)
    return mixer


def tune_mamba_kernels(config: Any, device: torch.device, dtype: torch.dtype, tokens: int) -> None:
    """Run both of Mamba's paths, forward and backward, on a whole micro-batch.

    Triton times its candidates at a kernel's first call, and keeps the winner for every length. The model's own first
    pass has two tokens, where it would measure nothing but the launches.
    """
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([device]):
        mixer = random_mamba(config, device)
        quarter = max(tokens // 4, 2)
        hidden = torch.randn(1, 4 * quarter, mixer.hidden_size, device=device, requires_grad=True)
        for branches in (None, [Branches(2 * quarter, (quarter, quarter))]):
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                output = mixer(hidden, branches=branches)
            with torch.autocast(device.type, enabled=False):
                output.sum().backward()


def plain_mamba(mixer: Any, hidden: Tensor) -> Tensor:
    """What the layer computes for `hidden` [B, L, width], without its kernels: every token looks at each before it."""
    length = hidden.shape[1]
    gate, mixed, steps = mixer.in_proj(hidden).split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)
    padding = mixer.conv_kernel_size - 1
    mixed = conv1d(mixed.mT, mixer.conv1d.weight, mixer.conv1d.bias, padding=padding, groups=mixer.conv_dim)
    mixed = mixer.act(mixed[..., :length]).mT
    state_width = mixer.n_groups * mixer.ssm_state_size
    values, keys, queries = mixed.split([mixer.intermediate_size, state_width, state_width], -1)
    values = _by_head(values, mixer.num_heads)
    scores = _by_head(queries, mixer.n_groups) @ _by_head(keys, mixer.n_groups).mT
    scores = scores.repeat_interleave(mixer.num_heads // mixer.n_groups, dim=1)

    steps = softplus(steps + mixer.dt_bias).mT  # [B, heads, L]
    faded = (-mixer.A_log.exp()[:, None] * steps).cumsum(-1)
    is_later = torch.ones(length, length, dtype=torch.bool, device=hidden.device).triu(1)
    decay = (faded[..., :, None] - faded[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    output = (scores * decay) @ (values * steps[..., None]) + mixer.D[:, None, None] * values
    return mixer.out_proj(mixer.norm(output.transpose(1, 2).flatten(2), gate))


def _by_head(states: Tensor, heads: int) -> Tensor:
    """[B, L, heads * width] to [B, heads, L, width]."""
    return states.unflatten(-1, (heads, -1)).transpose(1, 2)
