"""The two ways in which weights reach the servers. Both run on the first rank, while the servers are paused."""

import shutil
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from omni.modules.errors import OmniError, require
from omni.modules.rollout.server.client import Client, ServerLost

Weights = Iterable[tuple[str, Tensor]]

_FILE_BYTES = 2 << 30
_SMALL = 1 << 20  # values; such tensors, the routers among them, travel in float32


def travel_dtype(shape: torch.Size, compute_dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if shape.numel() < _SMALL else compute_dtype


class FolderTransfer:
    """Through files that the servers see under the same path."""

    def __init__(self, client: Client, urls: list[str], folder: Path) -> None:
        self.client, self.urls, self.folder = client, urls, folder.absolute()

    def send(self, weights: Weights) -> None:
        self.close()
        try:
            self.folder.mkdir(parents=True)
            files = [self._write(number, bucket) for number, bucket in enumerate(_buckets(weights))]
        except (OSError, SafetensorError) as error:
            raise OmniError(f"Cannot write the servers' weights to {self.folder} ({error}). Free space.") from error
        replies = self.client.on_all(self.urls, "collective_rpc", {"method": "omni_reload", "args": files})
        for url, reply in zip(self.urls, replies, strict=True):
            faults = [result["fault"] for result in reply["results"] if result["fault"]]
            require(not faults, f"Refit of {url} failed: {''.join(faults[:1])}")

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self, number: int, bucket: dict[str, Tensor]) -> str:
        path = self.folder / f"{number:05d}.safetensors"
        save_file(bucket, path)
        bucket.clear()
        return str(path)


class NCCLTransfer:
    """vLLM's own broadcast, in one group of this rank and all servers' workers."""

    def __init__(
        self, client: Client, workers: Mapping[str, int], shapes: Mapping[str, torch.Size], dtype: torch.dtype
    ) -> None:
        from vllm.distributed.weight_transfer.base import ParamMeta
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

        self._metadata = [ParamMeta(name, travel_dtype(shape, dtype), tuple(shape)) for name, shape in shapes.items()]
        servers = AllServers(client, workers)
        for url in workers:  # one that was left in mid-update would refuse everything else
            with suppress(ServerLost):
                client.on_all([url], "finish_weight_update", {})
        servers.shutdown_weight_transfer_engine()  # that of an earlier run, or of before another server's restart
        address, port = _own_endpoint(next(iter(workers)))
        # Packing pulls tensors on streams of its own, which would not wait for their gathering.
        group = NCCLTrainerInitInfo(address, port, world_size=1 + sum(workers.values()), packed=False, rank=0)
        self._engine = NCCLTrainerWeightTransferEngine.trainer_init(group, client=servers, source=self)

    def send(self, weights: Weights) -> None:
        self._weights = weights
        self._engine.send_weights()

    def close(self) -> None:
        self._engine.shutdown()

    def metadata(self) -> list[Any]:
        """With `__iter__`, what vLLM asks of a source of weights."""
        return self._metadata

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._weights)


class AllServers:
    """vLLM's weight-update client, for several servers at once and with the token."""

    def __init__(self, client: Client, workers: Mapping[str, int]) -> None:
        self.client, self.workers, self.urls = client, workers, list(workers)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        calls, offset = [], init_info["rank_offset"]
        for url, count in self.workers.items():
            body = {"init_info": init_info | {"rank_offset": offset}}
            calls.append(self.client.start(self.client.call(url, "init_weight_transfer_engine", body)))
            offset += count
        for call in calls:
            call.result()

    def shutdown_weight_transfer_engine(self) -> None:
        self.client.on_all(self.urls, "shutdown_weight_transfer_engine", {})

    def start_weight_update(self) -> None:
        self.client.on_all(self.urls, "start_weight_update", {})

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.client.on_all(self.urls, "update_weights", {"update_info": update_info})

    def finish_weight_update(self) -> None:
        self.client.on_all(self.urls, "finish_weight_update", {})


def _buckets(weights: Weights) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        bucket[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= _FILE_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket


def _own_endpoint(url: str) -> tuple[str, int]:
    """This machine's address as that server sees it, and a free port."""
    server = urlsplit(url)
    with socket.create_connection((server.hostname, server.port or 80)) as connection:
        address = connection.getsockname()[0]
    with socket.create_server((address, 0), family=connection.family) as probe:
        return address, probe.getsockname()[1]
