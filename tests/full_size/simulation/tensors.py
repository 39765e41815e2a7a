"""Tensors that occupy a device's memory on paper only.

torch's `FakeTensor` is too slow for a whole step of every recipe, and it has no values at all. Here small tensors that
follow from ids and lengths keep theirs, so masks, split sizes and indices run through the real code.
"""

from collections import Counter
from functools import cache

import torch

HELD = Counter()  # bytes, by device type
PEAK = Counter()


class Memory:
    """A storage. Views share one, and FSDP resizes it to free gathered weights."""

    def __init__(self, device_type, size, is_weight=False):
        self.device_type = device_type
        self.is_weight = is_weight
        self._size = 0
        self.resize_(size)

    def size(self):
        return self._size

    nbytes = size

    def data_ptr(self):
        return id(self)

    def resize_(self, size):
        HELD[self.device_type] += size - self._size
        PEAK[self.device_type] = max(PEAK[self.device_type], HELD[self.device_type])
        self._size = size

    def __del__(self, held=HELD):  # a global may be gone when the process ends
        held[self.device_type] -= self._size


class Form:
    """All of a tensor but its values. Equal ones are one object, so that an operator's inputs are quick to look up."""

    def __init__(self, layout, device):
        self.layout = layout
        self.device = device
        shape, strides, offset, dtype = layout
        self.shape = shape
        self.options = {"strides": strides, "storage_offset": offset, "dtype": dtype, "device": device}


form_of = cache(Form)


class Simulated(torch.Tensor):
    """`known` is a real tensor with its values, or None. Unknown values read as 0."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, form, memory, known=None):
        tensor = torch.Tensor._make_wrapper_subclass(cls, form.shape, **form.options)
        tensor.form = form
        tensor.memory = memory
        tensor.known = known
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError(f"{operator} met a simulated tensor outside the simulation")

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.form = other.form
        self.memory = other.memory
        self.known = other.known

    def overwrite(self, layout, known):
        """After an operator in place, which may also have reshaped it."""
        self.known = known
        if layout != self.form.layout:
            with torch._C._DisableTorchDispatch():
                self.as_strided_(*layout[:3])
            self.form = form_of(layout, self.device)

    def untyped_storage(self):
        return self.memory

    def data_ptr(self):
        return id(self.memory) + self.storage_offset()

    def tolist(self):
        return values_of(self).tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self):
        return f"Simulated({tuple(self.shape)}, {self.dtype}, {self.device})"


def layout_of(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype


def map_tensors(function, value):
    """Apply a function to the tensors in an operator's arguments or results. torch's `tree_map` is far slower."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def tensors_in(result):
    """The tensors among an operator's results."""
    if isinstance(result, (list, tuple)):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def allocate_weight(like, device):
    """A weight of unknown values with the shape and dtype of `like`."""
    meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return Simulated(form_of(layout_of(meta), device), Memory(device.type, meta.nbytes, is_weight=True))


def values_of(tensor):
    if not isinstance(tensor, Simulated):
        return tensor
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.known is None else tensor.known
