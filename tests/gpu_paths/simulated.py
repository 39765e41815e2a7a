"""A GPU server without GPUs.

Real are vLLM's HTTP routes, its executor with a reply queue for each worker, its GPU worker, its NCCL receiver and
sender, and a model for each worker. Simulated are the NCCL communicator, and the processes: the workers take turns on
one thread, and each holds the whole model instead of a slice.
"""

import asyncio
import copy
import queue
import socket
import threading
from collections import deque
from functools import partial
from types import SimpleNamespace

import torch
import uvicorn
from fastapi import FastAPI
from vllm.config import set_current_vllm_config
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.entrypoints.rl.online import api_router as rl_routes
from vllm.entrypoints.serve.dev.rpc import api_router as rpc_routes
from vllm.entrypoints.serve.instrumentator import health as health_routes
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor.multiproc_executor import MultiprocExecutor, WorkerProc
from vllm.v1.worker.gpu_worker import Worker

from omni.modules.engines.server.worker import Extension

_ONE_WORKER_AT_A_TIME = threading.Lock()  # vLLM keeps the current configuration in a global
_BROKEN = "NCCL error: remote process exited or there was a network error"


class Network:
    """In NCCL's place. Each group is a queue for each of its receiving ranks."""

    def __init__(self):
        self.groups = {}  # by port
        self.joined = []  # the ranks, of all groups
        self.breaks_after = None  # the number of broadcasts after which the next group fails
        self._lock = threading.Lock()

    def join(self, address, port, rank, world_size, device):
        with self._lock:
            queues = self.groups.setdefault(port, {peer: queue.Queue() for peer in range(1, world_size)})
            self.joined.append(rank)
        broadcast = partial(self._receive, queues[rank]) if rank else partial(self._send, queues)
        return SimpleNamespace(broadcast=broadcast, destroy=lambda: None)

    def unreceived(self):
        """Tensors for whose receiver a real sender would still be waiting."""
        return sum(waiting.qsize() for queues in self.groups.values() for waiting in queues.values())

    def _send(self, queues, tensor, src, stream):
        breaks = self.breaks_after == 0
        self.breaks_after = self.breaks_after - 1 if self.breaks_after else None
        for waiting in queues.values():
            waiting.put(None if breaks else tensor.clone())
        if breaks:
            raise RuntimeError(_BROKEN)

    def _receive(self, waiting, tensor, src, stream):
        sent = waiting.get(timeout=60)
        if sent is None:
            raise RuntimeError(_BROKEN)
        assert (sent.shape, sent.dtype) == (tensor.shape, tensor.dtype)  # NCCL would reinterpret the bytes
        tensor.copy_(sent)


class Server:
    """If a worker exits, all start again without weights, as in a job of `omni slurm`."""

    def __init__(self, core, size):
        """`core` is a running CPU engine. It lends its configuration, and its scheduler is the one that is paused."""
        self.core = core
        self.size = size
        self.restarts = 0
        self._start_workers()
        app = FastAPI()
        for routes in (rl_routes, rpc_routes, health_routes):
            app.include_router(routes.router)
        app.state.engine_client = _FrontEnd(self)
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._http = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio"))
        self._thread = threading.Thread(target=self._http.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self):
        self._http.should_exit = True
        self._thread.join()

    def unread_replies(self):
        return sum(map(len, self._executor.response_mqs))

    def call(self, method, args=(), kwargs=None):
        with _ONE_WORKER_AT_A_TIME:
            try:
                return self._executor.collective_rpc(method, args=args, kwargs=kwargs)
            finally:
                if any(worker.has_exited for worker in self.workers):
                    self.restarts += 1
                    self._start_workers()
                    raise RuntimeError("Executor failed.")

    def _start_workers(self):
        self.workers = [_Worker(self.core.vllm_config, rank, self.size) for rank in range(self.size)]
        processes = [_Process(worker) for worker in self.workers]
        self._executor = _Executor(processes)


class _Worker(Worker, Extension):
    def __init__(self, config, rank, size):
        config = copy.copy(config)
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.static_forward_context = {}  # where a model registers its layers by name
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        config.weight_transfer_config = WeightTransferConfig(backend="nccl")
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        config.parallel_config.world_size = size
        self.vllm_config = config
        self.rank = rank
        self.has_exited = False
        self.model_runner = SimpleNamespace(
            get_model=lambda: model,
            reset_lora_state=lambda: None,
            reload_weights=partial(reload_weights, config, model, weights_path=None, is_checkpoint_format=True),
        )
        self.weight_transfer_engine = NCCLWeightTransferEngine(config.weight_transfer_config, config, "cpu", model)
        self._weight_update_active = False
        self._weight_update_is_draft = False

    def omni_exit(self):
        self.has_exited = True


class _Replies(deque):
    enqueue = deque.append

    def dequeue(self, timeout):
        return self.popleft()


class _Process(WorkerProc):
    def __init__(self, worker):
        self.worker = worker
        self.rank = worker.rank
        self.use_async_scheduling = False
        self.worker_response_mq = _Replies()


class _Executor(MultiprocExecutor):
    def __init__(self, processes):
        self.is_failed = False
        self.futures_queue = deque()
        self.response_mqs = [process.worker_response_mq for process in processes]
        self.rpc_broadcast_mq = SimpleNamespace(
            enqueue=lambda call: [process._execute_worker_rpc(call) for process in processes]
        )


class _FrontEnd(AsyncLLM):
    """The server's HTTP process, which here calls its engine directly."""

    errored = False

    def __init__(self, server):
        def awaited(function):
            return partial(asyncio.to_thread, function)

        self.renderer = SimpleNamespace(clear_mm_cache_async=awaited(lambda: None))
        self.engine_core = SimpleNamespace(
            collective_rpc_async=awaited(lambda method, timeout, args, kwargs: server.call(method, args, kwargs)),
            pause_scheduler_async=awaited(server.core.pause_scheduler),
            resume_scheduler_async=awaited(server.core.resume_scheduler),
            set_weight_version_async=awaited(lambda version: None),
        )

    def __del__(self):
        """It has started nothing."""
