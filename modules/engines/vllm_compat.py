"""What works around vLLM 0.32 or leans on its internals. `vllm_cpu`, `vllm_reload` and `placed_media` do too."""

import logging
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from omni.modules.engines import vllm_cpu, vllm_reload
from omni.modules.families.family import Family
from omni.modules.families.loading import matching_family

# FlashInfer's all-reduce compiles itself with nvcc in the middle of the first generation. vLLM's own comes built.
GPU_ENVIRONMENT = {"VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
# Without this, a CPU server ignores the executor `uni`, and its engine and worker each spin while the other works.
CPU_SERVER_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

_left_asleep: list[Any] = []  # see `leave_asleep`


def prepare_environment(on_cpu: bool, one_machine: bool = True) -> None:
    """Set the variables that vLLM reads. Call this before it is imported."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if on_cpu else "WARNING")
    if one_machine:
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # else it finds its address by dialling a public one
    if on_cpu:
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
        return
    for name, value in GPU_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Whatever is still compiled at run time needs `ninja`, which is not on the path unless the environment is active.
    folders = os.get_exec_path()
    if (scripts := sysconfig.get_path("scripts")) not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])


def start_llm(model: str, **arguments: Any) -> Any:
    """Start an engine that lives in this process, beside the trainer."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights reach the engine as tensors of this process
    from vllm import LLM
    from vllm.model_executor.models import registry

    # vLLM imports a model in a new process first, lest that start CUDA in this one. The trainer has done so already.
    registry._run_in_subprocess = lambda function: function()
    _keep_process_groups()
    _hide_advice_on_threads()
    _send_cpu_collectives_through_gloo()
    patch_worker()
    while _left_asleep:  # a process has room for one engine that can sleep
        shut_down(_left_asleep.pop())
    _drop_groups_of_dense_models()
    set_num_threads = torch.set_num_threads  # which the CPU worker replaces by a function that does nothing
    # The CPU worker inspects every loaded module, and llvmlite (loaded by librosa) raises when inspected.
    hidden = {name: sys.modules.pop(name) for name in ["llvmlite.binding.ffi"] if name in sys.modules}
    try:
        return LLM(model, **arguments)
    finally:
        sys.modules.update(hidden)
        torch.set_num_threads = set_num_threads


def patch_worker() -> None:
    """Apply the patches of the process that holds the model. Call this before the model is built."""
    from vllm.platforms import current_platform

    _keep_buffers_of_empty_models()
    vllm_reload.reload_gpt_oss()
    if current_platform.is_cpu():
        vllm_reload.repack_cpu_experts()
        vllm_cpu.patch_cpu_worker()


def shut_down(llm: Any) -> None:
    """End an engine. A sleeping one is woken first: on CUDA, vLLM would release its memory a second time."""
    if llm.llm_engine.is_sleeping():
        torch.cuda.empty_cache()
        llm.wake_up()
    llm.llm_engine.engine_core.shutdown()


def end_with_the_next_token(llm: Any) -> None:
    """Lower the limit of every running rollout. It then comes back like any other, where aborting would lose it."""
    for request in llm.llm_engine.engine_core.engine_core.scheduler.requests.values():
        request.max_tokens = min(request.max_tokens, request.num_output_tokens + 1)


def end_rollouts_when(llm: Any, watch: Callable[[int], Callable[[int], bool] | None]) -> None:
    """End each enqueued rollout with the first token for which its own function is true.

    `watch` makes that function, or None, from the id of the rollout's request. It takes the place of vLLM's search for
    stop strings, which misses one that began before a rollout was continued, and reads the whole prompt as new text if
    that ends within a character.
    """
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    class Watching(IncrementalDetokenizer):
        def __init__(self, is_last: Callable[[int], bool]) -> None:
            super().__init__()
            self.is_last = is_last

        def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
            for token in new_token_ids:
                self.token_ids.append(token)
                if self.is_last(token):
                    return "stop string"  # vLLM takes any text for the one that was found
            return None

    for state in llm.llm_engine.output_processor.request_states.values():
        if is_last := watch(int(state.external_req_id)):
            state.detokenizer = Watching(is_last)


def addresses(model: nn.Module) -> dict[str, int]:
    """Where each weight and buffer lies. A CUDA graph goes on reading from there, whatever the model refers to."""
    return {name: tensor.data_ptr() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def stop_replaying_graphs(worker: Any) -> None:
    """Make a worker decode eagerly from now on, as it does anyway for a batch that no graph fits."""
    runner = worker.model_runner
    if manager := getattr(runner, "cudagraph_manager", None):  # runner V2
        manager._graphs_captured = False
    else:
        runner.cudagraph_dispatcher.keys_initialized = False


def leave_asleep(llm: Any) -> None:
    """Put `shut_down` off until this process starts another engine, if ever."""
    # vLLM itself shuts an engine down when it is collected, and when the process ends.
    _left_asleep.append(llm)
    llm.llm_engine.engine_core._finalizer.atexit = False


@contextmanager
def unloaded_parameters(model: Any, family: type[Family] | None = None) -> Iterator[set[str]]:
    """The engine's parameters that a reload inside this block has not touched. vLLM at most warns of them.

    A server's worker gives no `family`, and gets the one that matches its model's config.
    """
    family = family or matching_family(model.config.to_dict() if hasattr(model, "config") else {})
    target = model.get_submodule(family.engine_reporter)
    remaining = set(dict(target.named_parameters()))
    load_weights = target.load_weights

    def reporting(weights: Any) -> Any:
        # What vLLM derives from other weights, as for latent attention, is absent during a reload.
        remaining.intersection_update(dict(target.named_parameters()))
        loaded = load_weights(weights)
        if loaded is None:  # a model that keeps no account
            remaining.clear()
        remaining.difference_update(set(loaded or ()) - vllm_reload.lost_parameters(target, loaded or ()))
        return loaded

    # It warns of every layer of the absent towers, at every refit.
    layerwise = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
    level = layerwise.level
    layerwise.setLevel(logging.ERROR)
    target.load_weights = reporting
    try:
        yield remaining
    finally:
        del target.load_weights
        layerwise.setLevel(level)


@contextmanager
def receiving_to_the_end(worker: Any) -> Iterator[None]:
    """Put off an error in loading a broadcast tensor until all have arrived. Else the sender would wait for ever."""
    receiver = worker.weight_transfer_engine
    model = receiver.model
    errors: list[Exception] = []

    def load_weights(weights: Any) -> None:
        try:
            if not errors:
                model.load_weights(weights)
        except Exception as error:
            errors.append(error)

    receiver.set_weight_update_target(SimpleNamespace(load_weights=load_weights), receiver.model_config)
    try:
        yield
    finally:
        receiver.reset_weight_update_target()
    if errors:
        raise errors[0]


def close_open_update(worker: Any) -> None:
    """Finish a weight update that a trainer began and abandoned. vLLM raises if there is none."""
    if worker._weight_update_active:
        worker.finish_weight_update()


def refresh_mamba_convolutions(model: nn.Module) -> None:
    """Update the alias through which Mamba reads its convolution. It goes stale where a CPU repacks bf16 weights."""
    for module in model.modules():
        unpacked = getattr(getattr(module, "conv1d", None), "_cpu_unpacked_conv_weight", None)
        if unpacked is not None and hasattr(module, "conv_weights"):
            module.get_buffer("conv_weights").data.copy_(unpacked)


@cache
def _keep_process_groups() -> None:
    """Stop an engine that is closed or collected from destroying every process group, the trainer's too."""
    from vllm.v1.engine import core

    core.cleanup_dist_env_and_memory = torch.cuda.empty_cache


def _drop_groups_of_dense_models() -> None:
    """vLLM reuses the groups that an earlier engine left, even if they lack the one that a model with experts needs."""
    from vllm.distributed import parallel_state

    if parallel_state._EP is None:
        parallel_state.destroy_model_parallel()


@cache
def _hide_advice_on_threads() -> None:
    """Drop vLLM's warning about the trainer's OMP_NUM_THREADS. The engine has one thread whatever that says."""
    logger = logging.getLogger("vllm.utils.torch_utils")
    logger.addFilter(lambda record: "OMP_NUM_THREADS" not in str(record.msg))


@cache
def _send_cpu_collectives_through_gloo() -> None:
    """Keep tensor parallelism on CPUs out of /dev/shm, by taking vLLM's own fall-back.

    Under an external launcher, every run gives its shared memory the same name. A second run on the machine could
    not start, and after a killed run none could until its files were deleted.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


@cache
def _keep_buffers_of_empty_models() -> None:
    """Keep the dummy loader off constants that no checkpoint restores, such as Qwen-VL's pixel statistics."""
    from vllm.model_executor.model_loader import dummy_loader

    scramble = dummy_loader.initialize_single_dummy_weight

    def scramble_parameter(tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            scramble(tensor)

    dummy_loader.initialize_single_dummy_weight = scramble_parameter
