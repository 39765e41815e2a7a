"""Runs torch's operators on simulated tensors. Autocast and autograd lie above this, and are the real ones for CUDA."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.full_size.simulation import work
from tests.full_size.simulation.tensors import Memory, Simulated, form_of, layout_of, map_tensors, tensors_in, values_of

aten = torch.ops.aten

CPU = torch.device("cpu")
_MOST_KNOWN = 1 << 18  # values of a tensor that is also computed for real
_MOST_KNOWN_INTEGERS = 1 << 19  # enough for the six experts of 65,536 tokens
_MOST_READ = 1 << 24  # values that come back to the host as a real tensor
_SEQUENCES = (list, tuple)
_TO_COPY = aten._to_copy.default
_CROSS_DEVICES = {aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default}
_TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_WITHOUT_VALUES = {"empty", "empty_strided", "new_empty", "new_empty_strided", "randn", "rand", "randn_like"}
_WITHOUT_VALUES |= {"sort"}  # an order decides no shape, and takes long to compute
_SHAPED_BY_VALUES = {aten.nonzero.default, aten.bincount.default, aten.unique_consecutive.default}
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default, aten._grouped_mm.default}


class Operators(TorchDispatchMode):
    """Operators on real host tensors run as ever. `overrides` maps others to functions that stand in for them."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        self.overrides = {
            aten._local_scalar_dense.default: lambda tensor: values_of(tensor).item(),
            aten.equal.default: lambda first, second: torch.equal(values_of(first), values_of(second)),
            aten.record_stream.default: lambda tensor, stream: None,
            aten.masked_select.default: self._masked_select,
            aten.repeat_interleave.Tensor: self._repeat_interleave,
        }
        self._calls = {}  # by operator and the forms of its inputs

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper would take a third of the time

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if Simulated not in types:
            to_gpu = kwargs.get("device") is not None and kwargs["device"].type == "cuda"
            is_dtensors_own = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
            if is_dtensors_own or not (to_gpu or kwargs.get("pin_memory") or operator.namespace == "c10d"):
                return operator(*args, **kwargs)
        if override := self.overrides.get(operator):
            return override(*args, **kwargs)
        return self.simulate(operator, args, kwargs)

    def simulate(self, operator, args, kwargs):
        if operator in _TAKE_HOST_INDICES:
            args = (args[0], self._without_masks(args[1]), *args[2:])
        tensors = []
        key = (id(operator), _key(args, tensors), _key(kwargs.items(), tensors))
        if (call := self._calls.get(key)) is not None:
            result = _result(call, operator, args, kwargs, tensors)
        elif operator in _SHAPED_BY_VALUES:
            result = map_tensors(self.upload, operator(*map_tensors(values_of, args), **kwargs))
        else:
            call = self._calls[key] = self._infer(operator, args, kwargs, tensors)
            result = _result(call, operator, args, kwargs, tensors)
        if kwargs.get("pin_memory"):
            result.memory.is_pinned_slab = True
        if call is None or call.is_work:
            work.count(operator, args, tensors, result)
        return result

    def upload(self, values):
        values = values.contiguous()
        return Simulated(form_of(layout_of(values), self.gpu), Memory("cuda", values.nbytes), values)

    def _infer(self, operator, args, kwargs, tensors):
        """The device and layouts of the outputs, from the operator's meta kernel."""
        device = self._device(operator, kwargs, tensors)
        if operator in _PRODUCTS and len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) > 1:
            raise RuntimeError(f"{operator} got several dtypes: {tensors}")
        metas = {id(tensor): _meta(tensor) for tensor in tensors}
        meta_args, meta_kwargs = map_tensors(lambda tensor: metas[id(tensor)], (args, kwargs))
        if "device" in kwargs or "pin_memory" in kwargs:
            meta_kwargs |= {"device": torch.device("meta")} | ({"pin_memory": None} if "pin_memory" in kwargs else {})
        result = operator(*meta_args, **meta_kwargs)
        inputs = [metas[id(tensor)] for tensor in tensors]
        has_values = operator.overloadpacket.__name__ not in _WITHOUT_VALUES
        is_small = has_values and all(map(_is_small, (*tensors_in(result), *inputs)))
        # The first place of each, since a foreach operator has thousands.
        places = {meta.untyped_storage()._cdata: index for index, meta in reversed(list(enumerate(inputs)))}
        outputs = map_tensors(lambda output: _Output(output, device, inputs, places, tensors), result)
        return _Call(device, device.type == "meta", outputs, is_small, work.is_work(operator))

    def _device(self, operator, kwargs, tensors):
        if operator in _TAKE_HOST_INDICES and tensors[0].is_cuda:
            tensors = [tensor for tensor in tensors if tensor.is_cuda or tensor.is_floating_point()]
        devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}  # host scalars may join
        if len(devices) > 1 and operator not in _CROSS_DEVICES:
            raise RuntimeError(f"{operator} got tensors on several devices: {sorted(map(str, devices))}")
        device = kwargs.get("device") or (devices.pop() if len(devices) == 1 else tensors[0].device)
        if device.type == "cuda" and device.index not in (None, self.gpu.index):
            raise RuntimeError(f"{operator} uses {device}, but this rank has {self.gpu}")
        return self.gpu if device.type == "cuda" else device

    def _without_masks(self, indices):
        """How many values a mask selects is not in its shape."""
        plain = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                places = values_of(index).nonzero(as_tuple=True)
                plain += map(self.upload, places) if index.is_cuda else places
            else:
                plain.append(index)
        return plain

    def _repeat_interleave(self, counts, output_size=None):
        if output_size is None:
            return self.upload(torch.repeat_interleave(values_of(counts)))
        return self.simulate(aten.new_empty.default, (counts, [output_size]), {})

    def _masked_select(self, tensor, mask):
        count = int(values_of(mask).sum()) * (tensor.numel() // mask.numel())
        return self.simulate(aten.new_empty.default, (tensor, [count]), {})


class _Call(NamedTuple):
    """What an operator does with inputs of given forms."""

    device: torch.device
    is_meta: bool
    outputs: object  # its result, with an `_Output` for each tensor
    is_small: bool  # whether it is computed for real if its inputs have values
    is_work: bool


class _Output:
    """One result of an operator: an input itself, a view of one, or new memory."""

    def __init__(self, meta, device, inputs, places, tensors):
        """`inputs` are the meta copies of `tensors`, and `places` has the index of each one's storage."""
        storage = meta.untyped_storage()
        self.size = storage.nbytes()
        self.base = places.get(storage._cdata)
        self.is_input = self.base is not None and inputs[self.base] is meta
        self.form = form_of(layout_of(meta), device if self.base is None else tensors[self.base].device)
        self.device_type = device.type


def _result(call, operator, args, kwargs, tensors):
    if call.is_meta:
        return operator(*map_tensors(_meta, args), **kwargs)
    if operator is _TO_COPY and _comes_home(args[0], call.device):
        return values_of(args[0]).to(kwargs.get("dtype"), copy=True)
    is_known = call.is_small and all(getattr(tensor, "known", tensor) is not None for tensor in tensors)
    return _build(call.outputs, _compute(operator, args, kwargs) if is_known else None, tensors)


def _build(output, known, tensors):
    if type(output) is not _Output:
        if not isinstance(output, list | tuple):
            return output
        knowns = [None] * len(output) if known is None else known
        return type(output)([_build(one, values, tensors) for one, values in zip(output, knowns, strict=True)])
    if output.base is None:
        return Simulated(output.form, Memory(output.device_type, output.size), known)
    base = tensors[output.base]
    if not output.is_input:
        return Simulated(output.form, base.memory, known)
    if isinstance(base, Simulated):
        base.overwrite(output.form.layout, known)
    return base


def _is_small(tensor):
    return tensor.numel() <= (_MOST_KNOWN_INTEGERS if tensor.dtype == torch.long else _MOST_KNOWN)


def _compute(operator, args, kwargs):
    args, kwargs = map_tensors(values_of, (args, kwargs))
    if operator is aten.histc.default:  # CUDA counts integers, and the CPU only floats
        return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if not _runs_on_a_cpu(operator):
        return None
    return operator(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))


@cache
def _runs_on_a_cpu(operator):
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU")


def _comes_home(tensor, device):
    """Log-probs and features become real, for the host's code. Offloaded weights and gradients stay simulated."""
    is_backward = torch._C._current_graph_task_id() != -1
    is_result = tensor.is_cuda and not tensor.memory.is_weight and not is_backward
    return is_result and device == CPU and tensor.numel() <= _MOST_READ


def _meta(tensor):
    shape, strides, offset, dtype = layout_of(tensor)
    extent = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.empty(extent if math.prod(shape) else offset, dtype=dtype, device="meta")
    return storage.as_strided(shape, strides, offset).detach()


def _key(values, tensors):
    """What decides the layout of an operator's outputs. It also collects the tensors, in order."""
    parts = []
    for value in values:
        kind = type(value)
        if kind is Simulated:
            tensors.append(value)
            parts.append(value.form)
        elif kind is int:
            parts.append(value)
        elif issubclass(kind, _SEQUENCES):
            parts.append(_key(value, tensors))
        elif issubclass(kind, torch.Tensor):
            tensors.append(value)
            parts.append(form_of(layout_of(value), value.device))
        else:
            parts.append((kind, value))
    return tuple(parts)
