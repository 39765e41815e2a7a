"""Makes this process believe in eight H100s. It is never undone, so each simulated rank is a process of its own."""

import contextlib
import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._library import simple_registry
from torch._subclasses import fake_tensor
from torch.distributed.tensor import _sharding_prop
from torch.distributed.tensor.placement_types import _StridedShard

from tests.full_size.simulation.operators import Operators
from tests.full_size.simulation.tensors import HELD

GPUS = 8
MEMORY = 80e9  # as the recipes state it; an H100 has 85


def build_driver(folder):
    """The library that a simulating process must have in LD_PRELOAD."""
    library = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    return library


class Stream(torch.cpu.Stream):
    def __init__(self, *args, **kwargs):
        """All work is in order here, so streams have nothing to do."""

    def record_event(self):
        return torch.cpu.Event()

    def is_capturing(self):
        return False

    def synchronize(self):
        pass


def install(index):
    """From now on `cuda:index` works. Returns the operators, to which stand-ins can be added."""
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "simulated_gpus").value = GPUS
    torch.autograd.set_multithreading_enabled(False)
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` would go past the operators
    fake_tensor.FakeTensorMode.avoid_device_init = True  # DTensor infers shapes with fake tensors
    fake_tensor.init_gpu_context = lambda device: None
    properties = SimpleNamespace(name="simulated H100", total_memory=int(MEMORY), major=9, minor=0)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": GPUS,
        "current_device": index,
        "current_stream": Stream(),
        "get_device_capability": (9, 0),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_rng_state": torch.zeros(1),
        "get_rng_state_all": [],
        "stream": contextlib.nullcontext(),
    }
    silent = ["_lazy_init", "set_device", "synchronize", "empty_cache"]
    silent += ["manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"]
    for name, answer in (answers | dict.fromkeys(silent)).items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.mem_get_info = lambda *args: (int(MEMORY) - HELD["cuda"], int(MEMORY))
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.cuda.Stream = Stream
    torch.cuda.Event = torch.cpu.Event
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    _skip_idle_work()
    operators = Operators(torch.device("cuda", index))
    operators.__enter__()
    return operators


def _skip_idle_work():
    """Two searches of torch 2.13's are slow at these sizes. These shortcuts give the same results."""
    simple_registry.find_torch_dispatch_rule = lambda operator, mode: None  # asked at every operator; there are none
    propagate = _sharding_prop._propagate_use_strided_shard_flag
    latest = SimpleNamespace(schema=None, args_spec=[])

    def among_strided_shards(strategy, schema):
        """For each of Adam's tensors, it would look for strided shards among all of them."""
        if schema is not latest.schema:
            latest.schema = schema
            latest.args_spec = [spec for spec in schema.args_spec if _StridedShard in map(type, spec.placements)]
        propagate(strategy, latest)

    _sharding_prop._propagate_use_strided_shard_flag = among_strided_shards
