"""Runs inside each of a server's workers, as vLLM's worker extension.

No method here ever raises. vLLM stops reading its workers' replies at the first exception, and then takes the unread
ones for the answers to later calls. So the trainer refits through these methods, and not through vLLM's own routes.
"""

import json
import logging
import os
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from omni.modules.engines import placed_media, vllm_compat
from omni.modules.engines.server.calls import PROTOCOL
from omni.modules.errors import OmniError, first_line, require
from omni.modules.types import Arguments

log = logging.getLogger(__name__)

vllm_compat.patch_worker()  # vLLM imports this file before it builds the model
placed_media.patch_models()


def _reporting(method: Callable[..., Arguments | None]) -> Callable[..., Arguments]:
    """Turn what a method returns or raises into a reply.

    Its `fault` says what went wrong, and its `tag` is the call's. After any exception but an `OmniError`, the model or
    the communicator may be half changed, so this and every later reply has `needs_restart`.
    """

    @wraps(method)
    def reply(worker: Any, *arguments: str, tag: str | None = None) -> Arguments:
        try:
            outcome: Arguments = {"fault": None} | (method(worker, *arguments) or {})
        except OmniError as error:
            outcome = {"fault": str(error)}
        except Exception as error:
            log.exception("%s failed.", method.__name__)
            worker.omni_failure = worker.omni_failure or f"{type(error).__name__}: {first_line(error)}"
            outcome = {}
        if worker.omni_failure:
            outcome["fault"] = worker.omni_failure
        return outcome | {"tag": tag, "protocol": PROTOCOL, "needs_restart": bool(worker.omni_failure)}

    return reply


class Extension:
    """vLLM mixes this into its worker class, and `/collective_rpc` calls the methods, with texts as arguments."""

    omni_failure: str | None = None  # this worker's first unforeseen exception

    @_reporting
    def omni_describe(self: Any) -> Arguments:
        config = self.vllm_config.model_config
        return {
            "dtype": str(config.dtype),
            "context_length": config.max_model_len,
            "logprobs_mode": config.logprobs_mode,
            "shape": [config.get_vocab_size(), config.get_hidden_size()],
            "workers": self.vllm_config.parallel_config.world_size_across_dp,
            "on_gpu": self.vllm_config.device_config.device_type == "cuda",
            "takes_nccl": self.vllm_config.weight_transfer_config is not None,
        }

    @_reporting
    def omni_reload(self: Any, *files: str) -> None:
        """The folder route's whole refit."""
        tensors = _tensors(files)
        vllm_compat.close_open_update(self)
        with vllm_compat.unloaded_parameters(self.get_model()) as unloaded, placed_media.features_kept(self):
            self.reload_weights(weights_iterator=tensors)
        vllm_compat.refresh_mamba_convolutions(self.get_model())
        _check_all_loaded(unloaded)

    @_reporting
    def omni_join_group(self: Any, init_info: str) -> None:
        """Join the trainer's NCCL group."""
        self.init_weight_transfer_engine(json.loads(init_info))

    @_reporting
    def omni_leave_group(self: Any) -> None:
        """Leave the NCCL group, if there is one, in whatever state its trainer left the worker."""
        vllm_compat.close_open_update(self)
        self.shutdown_weight_transfer_engine()

    @_reporting
    def omni_start_update(self: Any) -> None:
        self.start_weight_update()

    @_reporting
    def omni_receive(self: Any, update_info: str) -> None:
        """Take all of the trainer's broadcast, and finish the update."""
        with vllm_compat.unloaded_parameters(self.get_model()) as unloaded, vllm_compat.receiving_to_the_end(self):
            self.update_weights(json.loads(update_info))
        self.finish_weight_update()
        vllm_compat.refresh_mamba_convolutions(self.get_model())
        _check_all_loaded(unloaded)

    @_reporting
    def omni_stop_graphs(self: Any) -> None:
        vllm_compat.stop_replaying_graphs(self)

    def omni_exit(self) -> None:
        """End this worker. vLLM notices, and ends the whole server."""
        os._exit(1)


def _tensors(files: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    try:
        opened = [safe_open(file, "pt") for file in files]  # all at once, before the model is touched
    except (OSError, SafetensorError) as error:
        raise OmniError(
            f"it cannot read the trainer's files ({error}). Put the run folder on a shared disk."
        ) from error
    return ((name, file.get_tensor(name)) for file in opened for name in file.keys())  # noqa: SIM118 (not a dict)


def _check_all_loaded(unloaded: set[str]) -> None:
    require(
        not unloaded,
        f"{len(unloaded)} of its tensors received nothing, such as {sorted(unloaded)[:3]}. Serve the run's model.",
    )
