"""Stand-ins for the kernels that only a GPU has. They check what the real ones demand, and keep what those keep."""

from types import SimpleNamespace

import torch
from torch.nn.attention import bias
from torch.nn.functional import linear
from torch.utils._python_dispatch import _disable_current_modes
from transformers.models.nemotron_h import modeling_nemotron_h

from omni.modules.families.layers import recurrent
from omni.modules.families.qwen.qwen3_5 import delta_rule
from omni.modules.policy import attention

aten = torch.ops.aten

MAMBA_LENGTHS = []  # of every call, in order
_LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    modeling_nemotron_h.causal_conv1d_fn = _convolution
    modeling_nemotron_h.mamba2_chunk_scan = _scan
    modeling_nemotron_h.mamba2_split_conv1d_scan_combined = _fused_mamba
    recurrent.can_import = lambda module: True
    delta_rule.fused = lambda module, tensor: _DELTA_NET if tensor.is_cuda else None
    # torch asks the device which attention kernel it has. Autocast comes before this key, so its casts are real.
    _LIBRARY.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    bias.can_use_flash_attention = lambda given: _takes_flash(given.query, given.attn_mask)
    bias.can_use_efficient_attention = lambda given: False
    bias._raise_kernel_warnings = lambda given: None
    attention.causal_lower_right = _causal_lower_right


class _Kernel(torch.autograd.Function):
    """Gives outputs of the stated shapes and dtypes, and holds its inputs for the backward pass."""

    @staticmethod
    def forward(ctx, outputs, *inputs):
        assert all(tensor.is_cuda for tensor in inputs), f"a CUDA kernel got {inputs}"
        ctx.save_for_backward(*inputs)
        return tuple(inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in outputs)

    @staticmethod
    def backward(ctx, *gradients):
        return None, *(torch.empty_like(tensor) for tensor in ctx.saved_tensors)


def _convolution(inputs, weight, bias=None, **_):
    assert inputs.stride(1) == 1, "causal-conv1d is given its less used layout, with time adjacent in memory"
    assert inputs.stride(0) % 8 == inputs.stride(2) % 8 == 0, "causal-conv1d needs strides that are multiples of 8"
    assert bias is None or bias.dtype == weight.dtype
    (output,) = _Kernel.apply([(inputs.mT.shape, inputs.dtype)], inputs, weight, *([] if bias is None else [bias]))
    return output.mT


def _scan(values, steps, decay, keys, queries, *, D, dt_bias, initial_states, return_final_states, **_):
    assert values.dtype == keys.dtype == queries.dtype
    MAMBA_LENGTHS.append(values.shape[1])
    state = (len(values), *values.shape[2:], keys.shape[-1])
    assert initial_states is None or initial_states.shape == state
    inputs = [values, steps, decay, keys, queries, D, dt_bias, *([] if initial_states is None else [initial_states])]
    outputs = _Kernel.apply([(values.shape, values.dtype), (state, torch.float32)], *inputs)
    return outputs if return_final_states else outputs[0]


def _fused_mamba(projected, weight, bias, dt_bias, decay, *, D, rmsnorm_weight, outproj_weight, seq_idx=None, **_):
    assert seq_idx is None or (seq_idx.shape, seq_idx.dtype, seq_idx.is_cuda) == (
        projected.shape[:2],
        torch.int32,
        True,
    )
    assert projected.stride(1) % 8 == 0, "causal-conv1d needs strides that are multiples of 8"
    assert D.dtype == dt_bias.dtype == torch.float32, "Mamba's skip and time step have been rounded"
    MAMBA_LENGTHS.append(projected.shape[1])
    shape = (*projected.shape[:2], outproj_weight.shape[1])
    (output,) = _Kernel.apply([(shape, projected.dtype)], projected, weight, bias, dt_bias, decay, D, rmsnorm_weight)
    return linear(output, outproj_weight)


def _gated_norm(values, gate, weight, bias, eps):
    return _Kernel.apply([(values.shape, values.dtype)], values, gate, weight)[0]


def _delta_rule(query, key, value, *, g, beta, initial_state, cu_seqlens=None, cu_seqlens_cpu=None, **_):
    """It also keeps each token's row of its chunk's inverse, and its queries and keys at unit length."""
    assert query.dtype == key.dtype == value.dtype and g.dtype == torch.float32
    assert cu_seqlens is None or (cu_seqlens.is_cuda and len(value) == 1 and cu_seqlens_cpu[-1] == value.shape[1])
    sequences = len(value) if cu_seqlens is None else len(cu_seqlens) - 1
    state = (sequences, value.shape[2], key.shape[3], value.shape[3])
    assert initial_state is None or (initial_state.shape, initial_state.dtype) == (state, torch.float32)
    inverse = value.new_empty(*value.shape[:3], delta_rule.CHUNK)
    kept = [query.clone(), key.clone(), value.contiguous(), g, beta, inverse]
    kept += [] if initial_state is None else [initial_state]
    return _Kernel.apply([(value.shape, value.dtype), (state, torch.float32)], *kept)


_DELTA_NET = SimpleNamespace(
    causal_conv1d_fn=_convolution, rms_norm_gated=_gated_norm, chunk_gated_delta_rule=_delta_rule
)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """torch's choice on an H100: flash, else the memory-efficient kernel, else the plain product."""
    assert query.dtype == key.dtype == value.dtype
    assert not torch.backends.cuda.cudnn_sdp_enabled(), "cuDNN would build a plan for every length"
    if _takes_flash(query, attn_mask):
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    if torch.backends.cuda.mem_efficient_sdp_enabled() and query.shape[1] == key.shape[1]:
        return aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, True, 0.0, is_causal)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, 0.0, is_causal, **options)[0]


def _takes_flash(query, mask):
    return torch.backends.cuda.flash_sdp_enabled() and query.dtype == torch.bfloat16 and mask is None


def _causal_lower_right(queries, keys):
    with _disable_current_modes():  # its class cannot be built under one
        return bias.causal_lower_right(queries, keys)
