"""The two ways in which weights reach the servers. Both run on the first rank, while the servers are paused."""

import json
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from omni.modules.engines.manifest import Weights
from omni.modules.engines.server.calls import call_workers
from omni.modules.engines.server.client import Client, ServerLost
from omni.modules.errors import OmniError, first_line

_FILE_BYTES = 2 << 30
_SMALL = 1 << 20  # values; such tensors, the routers among them, travel in float32


def travel_dtype(shape: torch.Size, compute_dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a weight is sent to the servers."""
    return torch.float32 if shape.numel() < _SMALL else compute_dtype


class FolderTransfer:
    """Sends weights through files that the servers see under the same path."""

    def __init__(self, client: Client, urls: list[str], folder: Path) -> None:
        self.client = client
        self.urls = urls
        self.folder = folder.absolute()

    def send(self, weights: Weights) -> None:
        self.close()
        try:
            self.folder.mkdir(parents=True)
            files = [self._write(number, bucket) for number, bucket in enumerate(_buckets(weights))]
        except (OSError, SafetensorError) as error:
            raise OmniError(f"Cannot write the servers' weights to {self.folder} ({error}). Free space.") from error
        call_workers(self.client, "omni_reload", dict.fromkeys(self.urls, files))

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self, number: int, bucket: dict[str, Tensor]) -> str:
        path = self.folder / f"{number:05d}.safetensors"
        save_file(bucket, path)
        bucket.clear()
        return str(path)


class NCCLTransfer:
    """Sends weights by vLLM's own broadcast, in one group of this rank and all servers' workers."""

    def __init__(
        self, client: Client, workers: Mapping[str, int], shapes: Mapping[str, torch.Size], dtype: torch.dtype
    ) -> None:
        from vllm.distributed.weight_transfer.base import ParamMeta
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

        self._metadata = [ParamMeta(name, travel_dtype(shape, dtype), tuple(shape)) for name, shape in shapes.items()]
        servers = AllServers(client, workers)
        servers.shutdown_weight_transfer_engine()  # that of an earlier run, or of before another server's restart
        address, port = _own_endpoint(next(iter(workers)))
        # Packing pulls tensors on streams of its own, which would not wait for their gathering.
        group = NCCLTrainerInitInfo(address, port, world_size=1 + sum(workers.values()), packed=False, rank=0)
        with _broken_group_as_lost_server():
            self._engine = NCCLTrainerWeightTransferEngine.trainer_init(group, client=servers, source=self)

    def send(self, weights: Weights) -> None:
        self._weights = weights
        with _broken_group_as_lost_server():
            self._engine.send_weights()

    def close(self) -> None:
        self._engine.shutdown()

    def metadata(self) -> list[Any]:
        """With `__iter__`, what vLLM asks of a source of weights."""
        return self._metadata

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._weights)


class AllServers:
    """vLLM's weight-update client, for several servers at once, and through worker methods that never raise."""

    def __init__(self, client: Client, workers: Mapping[str, int]) -> None:
        self.client = client
        self.workers = workers

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        arguments = {}
        offset = init_info["rank_offset"]
        for url, count in self.workers.items():
            arguments[url] = [json.dumps(init_info | {"rank_offset": offset})]
            offset += count
        call_workers(self.client, "omni_join_group", arguments)

    def shutdown_weight_transfer_engine(self) -> None:
        self._call("omni_leave_group")

    def start_weight_update(self) -> None:
        self._call("omni_start_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._call("omni_receive", json.dumps(update_info))

    def finish_weight_update(self) -> None:
        """The workers have done so, as the last tensor arrived."""

    def _call(self, method: str, *arguments: str) -> None:
        call_workers(self.client, method, dict.fromkeys(self.workers, arguments))


@contextmanager
def _broken_group_as_lost_server() -> Iterator[None]:
    """A server that dies within the group's meeting or its broadcast is recovered like any other."""
    try:
        yield
    except RuntimeError as error:
        missed_meeting = isinstance(error, torch.distributed.DistStoreError | torch.distributed.DistNetworkError)
        # vLLM's communicator has no error class. Errors of the trainer's own process group start otherwise.
        if missed_meeting or str(error).startswith("NCCL error:"):
            raise ServerLost(f"The NCCL group with the servers broke ({first_line(error)})") from error
        raise


def _buckets(weights: Weights) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        bucket[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= _FILE_BYTES:
            yield bucket
            bucket = {}
            size = 0
    if bucket:
        yield bucket


def _own_endpoint(url: str) -> tuple[str, int]:
    """This machine's address as that server sees it, and a free port."""
    server = urlsplit(url)
    try:
        with socket.create_connection((server.hostname, server.port or 80)) as connection:
            address = connection.getsockname()[0]
    except OSError as error:
        raise ServerLost(f"{url} cannot be reached ({error})") from error
    with socket.create_server((address, 0), family=connection.family) as probe:
        return address, probe.getsockname()[1]
