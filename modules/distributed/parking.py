"""Moves tensors between a device and host memory, while every object that refers to them stays valid."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

# torch rounds pinned memory up to a power of two. Buffers are cut from slabs of such sizes, so little is wasted.
_LARGEST_SLAB = 2 << 30
_ALIGNMENT = 512


class Parking:
    """A place in host memory for each tensor that is parked there. It is allocated once, and pinned for a GPU.

    A parked tensor keeps its values, so it can still be read and saved. A frozen weight is copied out only once.

    Args:
        device: Where the tensors are used.
        models: Those whose weights may be parked. FSDP has its own views of their shards, which must follow.
    """

    def __init__(self, device: torch.device, models: Sequence[nn.Module]) -> None:
        self._device = device
        self._models = models
        self._buffers: dict[Tensor, Tensor] = {}
        self._parked: set[Tensor] = set()

    def is_parked(self, tensor: Tensor) -> bool:
        return tensor in self._parked

    @torch.inference_mode(False)
    @torch.no_grad()
    def park(self, tensors: Iterable[Tensor]) -> None:
        """Move these to the host, unless they are there already."""
        leaving = [tensor for tensor in dict.fromkeys(tensors) if tensor not in self._parked]
        new = _host_buffers([tensor for tensor in leaving if tensor not in self._buffers], self._device.type == "cuda")
        self._buffers |= new
        for tensor in leaving:
            is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            if tensor in new or not is_frozen:
                self._buffers[tensor].copy_(_values(tensor), non_blocking=True)
        self._wait()
        for tensor in leaving:
            _set_values(tensor, self._buffers[tensor])
        self._parked.update(leaving)
        self._tell_fsdp(leaving)

    @torch.inference_mode(False)
    @torch.no_grad()
    def bring(self, tensors: Iterable[Tensor]) -> None:
        """Move those of them that are parked back to the device."""
        coming = [tensor for tensor in dict.fromkeys(tensors) if tensor in self._parked]
        for tensor in coming:
            _set_values(tensor, _values(tensor).to(self._device, non_blocking=True, copy=True))
            self._parked.remove(tensor)
        self._tell_fsdp(coming)
        self._wait()  # FSDP reads shards on streams of its own

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _tell_fsdp(self, moved: Sequence[Tensor]) -> None:
        """As FSDP itself does after `Module.to`, which would allocate anew each time."""
        shards = set(moved)
        units = (module for model in self._models for module in model.modules() if isinstance(module, FSDPModule))
        for unit in units if shards else ():
            for group in unit._get_fsdp_state()._fsdp_param_groups:
                for weight in group.fsdp_params:
                    if weight.sharded_param in shards:
                        weight.reset_sharded_param()


def _values(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor.data


def _set_values(tensor: Tensor, values: Tensor) -> None:
    if isinstance(tensor, DTensor):
        tensor._local_tensor = values
    else:
        tensor.data = values


def _host_buffers(tensors: Sequence[Tensor], pinned: bool) -> dict[Tensor, Tensor]:
    """An empty tensor in host memory for each. The largest come first, and each takes the first slab with room."""
    sizes = {tensor: -(-_values(tensor).nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors}
    remaining = sum(sizes.values())
    free: list[Tensor] = []  # the unused end of each slab
    buffers = {}
    for tensor, size in sorted(sizes.items(), key=lambda item: -item[1]):
        slab = next((index for index, end in enumerate(free) if len(end) >= size), len(free))
        if slab == len(free):
            wanted = max(size, min(remaining // 2, _LARGEST_SLAB), _ALIGNMENT)
            free.append(torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8, pin_memory=pinned))
        values = _values(tensor)
        buffers[tensor] = free[slab][: values.nbytes].view(values.dtype).view(values.shape)
        free[slab] = free[slab][size:]
        remaining -= size
    return buffers
