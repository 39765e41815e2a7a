"""The arithmetic of a gated delta net: on fused kernels where a GPU has them, and else in torch.

Each head has a matrix as its state. At every token the state fades, is corrected so that the token's key retrieves more
nearly its value, and is then read with its query.

Shapes: B rows of L tokens, N sequences, H value heads, keys of width K and values of width V.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu
from torch.nn.utils.rnn import pad_sequence

from omni.modules.families.layers.recurrent import can_import

CHUNK = 64  # tokens, as in the fused kernels
KERNELS = {"fla-core": "fla.ops.gated_delta_rule", "causal-conv1d": "causal_conv1d"}


class Steps(NamedTuple):
    """What the tokens do to the state. A token of zeros leaves it as it is."""

    query: Tensor  # [B, L, key heads, K], not yet of unit length. Neighbouring value heads share a key head.
    key: Tensor  # likewise
    value: Tensor  # [B, L, H, V]
    log_decay: Tensor  # [B, L, H], float32
    strength: Tensor  # [B, L, H]: of the correction, from 0 to 1


def fused(module: str, tensor: Tensor) -> Any:
    """That module of kernels, if it can be imported and `tensor` is on a GPU. Else None."""
    return importlib.import_module(module) if tensor.is_cuda and can_import(module) else None


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """The causal convolution of `inputs` [B, L, channels] with `weight` [channels, 1, taps], and its activation."""
    if kernels := fused(KERNELS["causal-conv1d"], inputs):
        return kernels.causal_conv1d_fn(inputs.contiguous().mT, weight[:, 0], activation="silu").mT
    # As shifted products. torch's own convolution would transpose the channels, and is slow with one group for each.
    taps = weight[:, 0].T.float().contiguous()
    padded = pad(inputs, (0, 0, len(taps) - 1, 0))
    length = inputs.shape[1]
    first, *others = (padded[:, shift : shift + length] * tap for shift, tap in enumerate(taps))
    return silu(sum(others, first)).to(inputs.dtype)


def gated_norm(norm: Any, values: Tensor, gate: Tensor) -> Tensor:
    """What transformers' `norm` computes. The fused kernel keeps no float32 copies for the backward pass."""
    if kernels := fused("fla.modules.norm.fused_norm_gate", values):
        return kernels.rms_norm_gated(values, gate, norm.weight, None, eps=norm.variance_epsilon)
    return norm(values, gate)


def run_rows(steps: Steps, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The outputs [B, L, H, V] and the last `state` [B, H, K, V] of rows that are one sequence each."""
    kernels = fused(KERNELS["fla-core"], steps.value)
    if not kernels:
        return _in_chunks(steps, state)
    is_decoding = steps.value.shape[1] == 1 and not torch.is_grad_enabled()  # that kernel has no backward pass
    kernel = kernels.fused_recurrent_gated_delta_rule if is_decoding else kernels.chunk_gated_delta_rule
    return _call(kernel, steps, state)


def run_packed(steps: Steps, lengths: tuple[int, ...], states: Tensor | None) -> tuple[Tensor, Tensor]:
    """The outputs [1, L, H, V] and the last `states` [N, H, K, V] of sequences that lie end to end in one row."""
    if kernels := fused(KERNELS["fla-core"], steps.value):
        on_host, on_device = _borders(lengths, steps.value.device)
        return _call(kernels.chunk_gated_delta_rule, steps, states, cu_seqlens=on_device, cu_seqlens_cpu=on_host)
    pieces = [part[0].split(lengths) for part in steps]
    outputs: dict[int, Tensor] = {}
    last_states: dict[int, Tensor] = {}
    for batch in _of_like_length(lengths):
        rows = Steps(*(pad_sequence([part[index] for index in batch], batch_first=True) for part in pieces))
        output, state = _in_chunks(rows, None if states is None else states[batch])
        outputs |= {index: row[: lengths[index]] for index, row in zip(batch, output, strict=True)}
        last_states |= zip(batch, state, strict=True)
    order = range(len(lengths))
    return torch.cat([outputs[index] for index in order])[None], torch.stack([last_states[index] for index in order])


def plain_convolution(inputs: Tensor, weight: Tensor) -> Tensor:
    """`convolve` by torch's own convolution, for the start-up comparison."""
    padded = pad(inputs.mT, (weight.shape[-1] - 1, 0))
    return silu(conv1d(padded, weight, groups=len(weight))).mT


def quadratic_form(steps: Steps) -> Tensor:
    """The outputs of `run_rows` with no state: every token looks at each before it. For the start-up comparison."""
    query, key, value, log_decay, strength = _by_head(steps)
    decay = _decay_between(log_decay.cumsum(-2))
    corrections = _corrections(key, strength, decay, value)
    return ((query @ key.mT * decay) @ corrections).transpose(1, 2)


def _call(kernel: Any, steps: Steps, state: Tensor | None, **borders: Tensor) -> tuple[Tensor, Tensor]:
    return kernel(
        steps.query,
        steps.key,
        steps.value,
        g=steps.log_decay,
        beta=steps.strength,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **borders,
    )


def _in_chunks(steps: Steps, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """`run_rows` in float32: the quadratic form within a chunk, and a state from one chunk to the next.

    transformers' fallback would not do. It gives way to the CUDA kernels even on a CPU, autocast rounds its state, and
    its backward pass takes time in the square of the length.
    """
    with torch.autocast(steps.value.device.type, enabled=False):
        if state is None:
            rows, _, heads, width = steps.value.shape
            state = steps.value.new_zeros(rows, heads, steps.key.shape[-1], width, dtype=torch.float32)
        outputs = []
        chunks = (part.split(CHUNK, dim=2) for part in _by_head(steps))
        for query, key, value, log_decay, strength in zip(*chunks, strict=True):
            faded = log_decay.cumsum(-2)
            decay = _decay_between(faded)
            left = faded.exp()  # of the state with which the chunk began
            corrections = _corrections(key, strength, decay, value - left * (key @ state))
            outputs.append(left * (query @ state) + (query @ key.mT * decay) @ corrections)
            state = left[..., -1:, :] * state + (key * decay[..., -1, :, None]).mT @ corrections
    return torch.cat(outputs, dim=2).transpose(1, 2).to(steps.value.dtype), state


def _by_head(steps: Steps) -> list[Tensor]:
    """The parts as [B, H, L, width] in float32, with keys of unit length and queries scaled as in attention."""
    query, key, value, log_decay, strength = (part.float().transpose(1, 2) for part in steps)
    query = _unit(query) * query.shape[-1] ** -0.5
    query, key = (part.repeat_interleave(value.shape[1] // part.shape[1], dim=1) for part in (query, _unit(key)))
    return [query, key, value, log_decay[..., None], strength[..., None]]


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _decay_between(faded: Tensor) -> Tensor:
    """From summed log decays [..., L, 1]: how much each token still finds of what each token up to it wrote."""
    length = faded.shape[-2]
    is_later = torch.ones(length, length, dtype=torch.bool, device=faded.device).triu(1)
    return (faded - faded.mT).masked_fill(is_later, -torch.inf).exp()


def _corrections(key: Tensor, strength: Tensor, decay: Tensor, wanted: Tensor) -> Tensor:
    """What each token writes: a share of what is `wanted`, less what its key retrieves of the earlier corrections."""
    retrieved = strength * (key @ key.mT) * decay
    return torch.linalg.solve_triangular(retrieved, strength * wanted, upper=False, unitriangular=True)


def _of_like_length(lengths: Sequence[int]) -> list[list[int]]:
    """The indices of the sequences, in batches that fill the same number of chunks."""
    batches: dict[int, list[int]] = {}
    for index, length in enumerate(lengths):
        batches.setdefault((length - 1) // CHUNK, []).append(index)
    return list(batches.values())


@lru_cache(maxsize=256)  # every layer of a pass asks, and a copy to the GPU makes the host wait
def _borders(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Where the sequences begin and the last ends, on the host and on the device."""
    with torch.inference_mode(False):  # a later pass may keep them for its backward pass
        borders = torch.tensor([0, *accumulate(lengths)])
        return borders, borders.to(device)
