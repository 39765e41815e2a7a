"""Runs torch's operators on simulated tensors. Autocast and autograd lie above this, and are the real ones for CUDA."""

import math
from functools import cache

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.full_size.simulation import work
from tests.full_size.simulation.tensors import Memory, Simulated, layout_of, map_tensors, tensors_in, values_of

aten = torch.ops.aten

CPU = torch.device("cpu")
_MOST_KNOWN = 1 << 18  # values of a tensor that is also computed for real
_MOST_READ = 1 << 24  # values that come back to the host as a real tensor
_CROSS_DEVICES = {aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default}
_TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_WITHOUT_VALUES = {"empty", "empty_strided", "new_empty", "new_empty_strided", "randn", "rand", "randn_like"}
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
        self._outputs = {}  # by operator and the layouts of its inputs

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
        if operator in self.overrides:
            return self.overrides[operator](*args, **kwargs)
        return self.simulate(operator, args, kwargs)

    def simulate(self, operator, args, kwargs):
        tensors = []
        result = self._run(operator, args, kwargs, tensors)
        if kwargs.get("pin_memory"):
            result.memory.is_pinned_slab = True
        work.count(operator, args, tensors, result)
        return result

    def _run(self, operator, args, kwargs, tensors):
        """Also adds the operator's inputs to `tensors`."""
        if operator in _TAKE_HOST_INDICES:
            args = (args[0], self._without_masks(args[1]), *args[2:])
        key = (operator, _key(args, tensors), _key(tuple(kwargs.items()), tensors))
        if operator in _SHAPED_BY_VALUES:
            return map_tensors(self.upload, operator(*map_tensors(values_of, args), **kwargs))
        inferred = self._outputs.get(key)
        if inferred is None:
            inferred = self._outputs[key] = self._infer(operator, args, kwargs, tensors)
        device, outputs, is_small = inferred
        if device.type == "meta":
            return operator(*map_tensors(_meta, args), **kwargs)
        if operator is aten._to_copy.default and _comes_home(args[0], device):
            return values_of(args[0]).to(kwargs.get("dtype"), copy=True)
        is_known = is_small and all(getattr(tensor, "known", tensor) is not None for tensor in tensors)
        known = _compute(operator, args, kwargs) if is_known else None
        return _build(outputs, known, device, tensors)

    def upload(self, values):
        values = values.contiguous()
        return Simulated(layout_of(values), self.gpu, Memory("cuda", values.nbytes), values)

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
        sizes = [tensor.numel() for tensor in (*tensors_in(result), *inputs)]
        is_small = max(sizes) <= _MOST_KNOWN and operator.overloadpacket.__name__ not in _WITHOUT_VALUES
        return device, map_tensors(lambda output: _Output(output, inputs), result), is_small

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


class _Output:
    """One result of an operator: an input itself, a view of one, or new memory."""

    def __init__(self, meta, inputs):
        self.layout = layout_of(meta)
        self.size = meta.untyped_storage().nbytes()
        storage = meta.untyped_storage()._cdata
        self.same = next((index for index, given in enumerate(inputs) if given is meta), None)
        self.base = next((i for i, given in enumerate(inputs) if given.untyped_storage()._cdata == storage), None)


def _build(output, known, device, tensors):
    if isinstance(output, list | tuple):
        knowns = [None] * len(output) if known is None else known
        return type(output)(_build(one, values, device, tensors) for one, values in zip(output, knowns, strict=True))
    if not isinstance(output, _Output):
        return output
    if output.same is not None:
        if isinstance(tensors[output.same], Simulated):
            tensors[output.same].overwrite(output.layout, known)
        return tensors[output.same]
    if output.base is not None:
        return Simulated(output.layout, tensors[output.base].device, tensors[output.base].memory, known)
    return Simulated(output.layout, device, Memory(device.type, output.size), known)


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
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            parts.append(value.key if isinstance(value, Simulated) else (layout_of(value), value.device))
        elif isinstance(value, list | tuple):
            parts.append(_key(value, tensors))
        else:
            parts.append((type(value), value))
    return tuple(parts)
