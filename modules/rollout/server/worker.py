"""Runs inside each of a server's workers, as vLLM's worker extension."""

from collections.abc import Iterator
from typing import Any

from safetensors import safe_open
from torch import Tensor

from omni.modules.rollout import vllm_compat

vllm_compat.patch_worker()  # vLLM imports this file before it builds the model


class Extension:
    """vLLM mixes this into its worker class, and `/collective_rpc` calls the methods."""

    def omni_describe(self: Any) -> dict[str, Any]:
        config = self.vllm_config.model_config
        return {
            "dtype": str(config.dtype),
            "context_length": config.max_model_len,
            "logprobs_mode": config.logprobs_mode,
            "shape": [config.get_vocab_size(), config.get_hidden_size()],
            "workers": self.vllm_config.parallel_config.world_size_across_dp,
            "takes_nccl": self.vllm_config.weight_transfer_config is not None,
        }

    def omni_reload(self: Any, *files: str) -> dict[str, str | None]:
        """Reports a fault instead of raising it, which would end the server."""
        try:
            with vllm_compat.unloaded_parameters(self.get_model()) as unloaded:
                self.reload_weights(weights_iterator=_tensors(files))
        except FileNotFoundError as error:
            return {"fault": f"it does not see the trainer's files ({error}). Put the run folder on a shared disk."}
        vllm_compat.refresh_mamba_convolutions(self.get_model())
        fault = (
            f"{len(unloaded)} of its tensors received nothing, such as {sorted(unloaded)[:3]}. Serve the run's model."
        )
        return {"fault": fault if unloaded else None}


def _tensors(files: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    opened = [safe_open(file, "pt") for file in files]  # all at once, before the model is touched
    return ((name, file.get_tensor(name)) for file in opened for name in file.keys())  # noqa: SIM118 (not a dict)
