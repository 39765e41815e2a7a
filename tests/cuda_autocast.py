"""Makes the CPU's autocast follow CUDA's rules, which differ: CUDA runs `sum`, `pow` and `exp` in float32, for one."""

import re
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_HEADER = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
_LIBRARY = torch.library.Library("aten", "IMPL")
_PRODUCTS = {"linear", "conv1d", "conv2d", "einsum", "matmul", "mm", "bmm"}


def follow_cuda_rules():
    """For the rest of this process. The lists are read from torch's own header."""
    rules = {
        **dict.fromkeys(_listed("LOWER_PRECISION_FP"), _in_bf16),
        **dict.fromkeys(_listed("FP32"), _in_float32),
        **dict.fromkeys(_listed("FP32_SET_OPT_DTYPE"), _in_float32),
        **dict.fromkeys(_listed("PROMOTE"), _in_widest),
    }
    cpu_rules = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    for name in {name.removeprefix("aten::") for name in cpu_rules if name.startswith("aten::")} - set(rules):
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "AutocastCPU", allow_override=True)
    for name, rule in rules.items():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        _LIBRARY.impl(name, partial(_run, operator, rule), "AutocastCPU", allow_override=True)


def _listed(macro):
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)((?:.*\\\n)*.*)", _HEADER.read_text())[1]
    return [name.replace(", ", ".") for name in re.findall(r"_\(([\w, ]+)\)", body)]


def _run(operator, rule, *args, **kwargs):
    dtype = rule([leaf.dtype for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)])

    def cast(tensor):
        return tensor.to(dtype) if tensor.dtype in (torch.bfloat16, torch.float32) else tensor

    with torch.autocast("cpu", enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        if operator.overloadpacket.__name__ not in _PRODUCTS:
            return operator(*args, **kwargs)
        # A GPU too sums the products of bf16 values in float32. Most CPUs are many times faster if told so.
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        return cast(operator(*args, **kwargs))


def _widened(tensor):
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _in_bf16(dtypes):
    return torch.bfloat16


def _in_float32(dtypes):
    return torch.float32


def _in_widest(dtypes):
    return torch.float32 if torch.float32 in dtypes else torch.bfloat16
