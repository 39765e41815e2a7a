"""Counts what the simulated GPU is asked to do: bytes that it copies, bytes that it reads and writes, and FLOPs."""

from collections import Counter

import torch

from tests.full_size.simulation.tensors import tensors_in

aten = torch.ops.aten

# "to GPU" and "to host" are bytes of copies, and "unpinned to GPU" and so on those of them that cannot run at full
# speed. "element-wise" are the bytes that all operators but products, attention and collectives read and write.
WORK = Counter()

_COPIES = {aten.copy_.default, aten._to_copy.default}
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.addmm_.default, aten.baddbmm.default}
_FLASH = {
    aten._scaled_dot_product_flash_attention.default: 2,
    aten._scaled_dot_product_flash_attention_backward.default: 5,
}


def is_work(operator):
    """Whether it is to be counted. Views and allocations touch no values."""
    return not (operator.is_view or operator is aten._unsafe_view.default or "empty" in operator.__name__)


def count(operator, args, tensors, result):
    """For an operator that `is_work`. `tensors` are all its inputs, and `result` is what it has returned."""
    outputs = tensors_in(result)
    if operator in _COPIES and tensors[-1].is_cuda != result.is_cuda:
        _count_copy(tensors[-1], result)
    elif not any(tensor.is_cuda for tensor in (*tensors, *outputs)):
        return
    elif operator in _FLASH:
        query, key = args[1:3] if "backward" in operator.__name__ else args[:2]
        WORK["FLOPs"] += _FLASH[operator] * query.numel() * key.shape[2]
    elif operator is aten._grouped_mm.default:
        WORK["FLOPs"] += 2 * args[0].numel() * args[1].shape[-1]
    elif operator in _PRODUCTS and min(*tensors[-2].shape[-2:], tensors[-1].shape[-1]) > 1:  # else memory limits it
        WORK["FLOPs"] += 2 * tensors[-2].numel() * tensors[-1].shape[-1]
    else:
        WORK["element-wise"] += sum(_bytes(tensor) for tensor in (*tensors, *outputs) if tensor.is_cuda)


def _count_copy(source, target):
    direction = "to GPU" if target.is_cuda else "to host"
    host = source if target.is_cuda else target
    WORK[direction] += target.nbytes
    if not getattr(host.untyped_storage(), "is_pinned_slab", False):
        WORK[f"unpinned {direction}"] += target.nbytes


def _bytes(tensor):
    """An expanded tensor is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
