"""vLLM, colocated with the trainer in its process."""

import logging
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from omni.modules.distributed.ranks import Ranks
from omni.modules.distributed.threads import torch_threads
from omni.modules.engines import placed_media, vllm_compat
from omni.modules.engines.engine import Engine, Request, with_seeds
from omni.modules.engines.manifest import Manifest, Weights
from omni.modules.engines.stopping import StopFinder
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.layers import Experts, layers_of
from omni.modules.families.transformers_compat import decoder_blocks
from omni.modules.policy.policy import Policy
from omni.modules.policy.routing import routes_dtype
from omni.modules.settings.rollout import VLLMSettings
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Encoded, Rollout, Routes

log = logging.getLogger(__name__)

_LARGEST_GRAPH = 512  # rollouts. vLLM captures no larger batch, and would decode one eagerly.
_CPU_CACHE_BYTES = (128 << 20, 1 << 30)  # the least and the most


class VLLMEngine(Engine):
    """A vLLM that shares the trainer's process and devices, and takes its weights as tensors.

    It starts without weights, so that whatever a refit left out could not pass for the initial model.
    """

    runs_the_policy = False
    applies_filters = True

    def __init__(
        self, policy: Policy, settings: VLLMSettings, context_length: int, ranks: Ranks, routes: bool = False
    ) -> None:
        """Start vLLM. Requests can ask for routes only if `routes` is set here."""
        self.policy = policy
        self.parallel_size = settings.tensor_parallel_size
        self._on_gpu = policy.device.type == "cuda"
        self._shapes = policy.engine_shapes()
        self._asleep: set[str] = set()  # the parts whose memory it has given up
        self._has_weights = False
        self._scratch = tempfile.TemporaryDirectory(prefix="omni-vllm-")

        vllm_compat.prepare_environment(on_cpu=not self._on_gpu, one_machine=ranks.nodes == 1)
        placed_media.patch_models()
        path, arguments = policy.family.engine_model(Path(self._scratch.name))
        arguments |= engine_arguments(policy, settings, context_length, self._on_gpu)
        if routes:  # vLLM files them under the prefix cache's block hashes
            arguments |= {"enable_return_routed_experts": True, "enable_prefix_caching": True}
        if ranks.count > 1:
            arguments["distributed_executor_backend"] = "external_launcher"
            os.environ |= {"RANK": str(ranks.index), "WORLD_SIZE": str(ranks.count)}
            os.environ.setdefault("LOCAL_RANK", str(ranks.index_on_node))
        arguments |= settings.engine_kwargs
        self._has_graphs = self._on_gpu and not arguments["enforce_eager"]
        self.llm = self._start(path, arguments)

    def refit(self) -> None:
        self.load_weights(self.policy.engine_weights())

    def load_weights(self, weights: Weights) -> None:
        """Take these weights, which must be all that the engine holds. Its cache sleeps on until it generates."""
        self._has_weights = False
        self._wake("weights")
        manifest = Manifest(self._shapes)
        (model,) = self.llm.apply_model(lambda model: model)
        addresses = vllm_compat.addresses(model)
        with vllm_compat.unloaded_parameters(model, type(self.policy.family)) as unloaded:
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": manifest.ticked_off(weights)})
        self.llm.apply_model(vllm_compat.refresh_mamba_convolutions)
        placed_media.clear_deepstack(model)
        manifest.check(unloaded)
        if self._has_graphs and (moved := addresses.items() - vllm_compat.addresses(model).items()):
            log.warning("A refit has moved %s, which CUDA graphs read by its address. They are now off.", min(moved)[0])
            self.fall_back()
        # Both caches are keyed by the input alone, and would serve results of the old weights.
        self.llm.llm_engine.reset_encoder_cache()
        require(self.llm.reset_prefix_cache(), "vLLM kept its prefix cache. Set model.vllm.prefix_caching to false.")
        self._has_weights = True

    def can_fall_back(self) -> bool:
        return self._has_graphs

    def fall_back(self) -> None:
        self.llm.collective_rpc(vllm_compat.stop_replaying_graphs)
        self._has_graphs = False

    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        from vllm import SamplingParams

        require(self._has_weights, "The vLLM engine holds no weights. Refit it before it generates.")
        self._wake("kv_cache")
        parameters = [
            SamplingParams(
                n=request.count,
                max_tokens=request.max_new_tokens,
                temperature=temperature,
                top_p=request.filters.top_p,
                top_k=request.filters.top_k,
                min_p=request.filters.min_p,
                seed=request.seed,  # to which vLLM adds each rollout's index
                logit_bias=dict.fromkeys(self.policy.banned_ids, -math.inf) or None,
                stop_token_ids=self.policy.stop_ids,
                ignore_eos=True,  # `stop_ids` is the whole list, as for the torch engine
                logprobs=0,
                detokenize=False,
            )
            for request in with_seeds(requests, seed)
        ]
        inputs = [self._input(request.prompt) for request in requests]
        with isolate_rng(), self._own_threads():  # it draws from the global generators too, and discards that
            placed_media.enqueue(self.llm, inputs, parameters)
            return self._run(requests)

    def sleep(self) -> bool:
        if self._on_gpu and "weights" not in self._asleep:
            self._wake("kv_cache")  # or vLLM would release it a second time
            # Level 2 drops the weights instead of parking them in host memory: the next refit brings them all.
            self.llm.sleep(level=2)
            self._asleep = {"weights", "kv_cache"}
            self._has_weights = False
        return bool(self._asleep)

    def close(self) -> None:
        if self._asleep and sys.exception() is not None:
            # Shutting down means waking, for which a failed run may have left neither memory nor a working GPU.
            vllm_compat.leave_asleep(self.llm)
        else:
            vllm_compat.shut_down(self.llm)
        self._scratch.cleanup()

    def _start(self, path: str, arguments: Arguments) -> Any:
        torch.cuda.empty_cache()
        try:
            with isolate_rng(), self._own_threads():
                return vllm_compat.start_llm(path, **arguments)
        except Exception as error:
            if self._has_graphs:  # no second try: vLLM's memory pool cannot start twice in a process
                error.add_note("vLLM was starting with CUDA graphs. To start without: --model.vllm.enforce_eager true")
            raise

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            torch.cuda.empty_cache()
            self._asleep.remove(part)
            self.llm.wake_up([part] if self._asleep else None)

    def _run(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        """Step the engine until it has answered the requests that were just enqueued."""
        first_id = self.llm.request_counter.counter - len(requests)
        stopping = {first_id + index: request for index, request in enumerate(requests) if request.stop}

        def watch(request_id: int) -> Callable[[int], bool] | None:
            return StopFinder(stopping[request_id], self.policy.family).ends_with if request_id in stopping else None

        if stopping:
            vllm_compat.end_rollouts_when(self.llm, watch)
        results: list[list[Rollout]] = [[] for _ in requests]
        while self.llm.llm_engine.has_unfinished_requests():
            for output in self.llm.llm_engine.step():
                index = int(output.request_id) - first_id
                if index < 0:  # left over from a call that was interrupted
                    continue
                request = requests[index]
                _check_prompt_ids(request.prompt, list(output.prompt_token_ids or ()))
                results[index] = to_rollouts(request, output.outputs, self.policy.family)
                if request.on_done and request.on_done(results[index]):
                    vllm_compat.end_with_the_next_token(self.llm)
        return results

    def _own_threads(self) -> AbstractContextManager[None]:
        """Give vLLM one thread on a GPU, since idle ones spin and slow its loop. The trainer gets its own back."""
        return torch_threads(1 if self._on_gpu else torch.get_num_threads())

    def _input(self, prompt: Encoded) -> Arguments:
        family = self.policy.family
        if not prompt.media:
            return {"prompt_token_ids": prompt.ids.tolist()}
        family.check_engine_prompt(prompt, self._on_gpu)
        if family.engine_takes_positions:
            return placed_media.engine_input(family, prompt)
        return family.engine_input(prompt)


def engine_arguments(policy: Policy, settings: VLLMSettings, context_length: int, on_gpu: bool) -> Arguments:
    """How vLLM must be set up to sample what the trainer scores, in its process or as a server."""
    family = policy.family
    arguments: Arguments = {
        "load_format": "dummy",
        "dtype": str(policy.compute_dtype).removeprefix("torch."),
        "max_model_len": context_length,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "enforce_eager": settings.enforce_eager or not on_gpu,
        "logprobs_mode": "processed_logprobs",  # after the ban and the temperature, like the trainer's
        "generation_config": "vllm",  # never the checkpoint's own top-p or penalties
        "enable_prefix_caching": settings.prefix_caching,
    }
    if family.layers.has_recurrent:
        arguments |= family.layers.recurrent_class.engine_arguments(family.layers.config, policy.compute_dtype, on_gpu)
    if on_gpu:
        arguments |= {"enable_sleep_mode": True, "gpu_memory_utilization": settings.gpu_share}
        if layers_of(policy.decoder, Experts):
            # Back ends that pad the experts never see a layer as complete, and would hold a whole refit in memory.
            arguments["moe_backend"] = "triton"
        # FlashInfer's tuning and its fused all-reduce compile kernels, and the tuning makes all ranks wait.
        arguments["enable_flashinfer_autotune"] = False
        if not settings.enforce_eager:
            # Graphs for decoding alone, which is what kernel launches hold back. They need no compiler.
            graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
            arguments["compilation_config"] = graphs | {"pass_config": {"fuse_allreduce_rms": False}}
            arguments["max_num_seqs"] = _LARGEST_GRAPH
        if family.layers.has_recurrent and settings.prefix_caching:
            # Else only whole blocks are shared, and a block is as large as a Mamba state: 528 tokens or more for Omni.
            arguments["prefix_match_unit"] = 16
    else:
        arguments["kv_cache_memory_bytes"] = _cpu_cache_bytes(policy, context_length)
        if not family.layers.has_recurrent:
            arguments["block_size"] = 32  # rollouts share whole blocks of their prompt, and the default is 128
    if family.image_placeholder:
        arguments["mm_processor_cache_gb"] = 0  # vLLM's own media cache goes out of step when it sleeps
        arguments |= placed_media.ENGINE_ARGUMENTS if family.engine_takes_positions else family.engine_media_arguments()
    return arguments


def _cpu_cache_bytes(policy: Policy, context_length: int) -> int:
    """About the keys and values of 16 whole contexts. vLLM zeroes its cache, and makes an object for each block."""
    per_token = 2 * len(decoder_blocks(policy.decoder)) * policy.head.in_features * policy.compute_dtype.itemsize
    least, most = _CPU_CACHE_BYTES
    return min(max(least, 16 * context_length * per_token), most)


def _check_prompt_ids(prompt: Encoded, engine_ids: list[int]) -> None:
    require(
        engine_ids == prompt.ids.tolist(),
        f"vLLM built another prompt ({len(engine_ids)} tokens) than the trainer ({len(prompt)} tokens), so the two "
        "would see different images. Check model.policy.processor_kwargs, or use --model.engine torch.",
    )


def to_rollouts(request: Request, completions: Sequence[Any], family: Family) -> list[Rollout]:
    """Convert vLLM's completions of one request, with their routes if it asked for them."""
    rollouts = list(map(_rollout, completions))
    if not request.routes:
        return rollouts
    # Each completion repeats the prompt's rows, and a layer without experts has a column of zeros.
    layers = family.layers
    length = len(request.prompt)
    for completion in completions:
        shape = getattr(completion.routed_experts, "shape", None)
        expected = (length + len(completion.token_ids) - 1, layers.config.num_hidden_layers, layers.experts_per_token)
        require(
            shape == expected,
            f"vLLM returned routes of shape {shape} instead of {expected}. Check that it has the version of "
            "constraints.txt, or set model.rollout.routing_replay to `old_policy`.",
        )

    def converted(rows: numpy.ndarray) -> Tensor:
        chosen = rows[:, layers.moe_layers].astype(numpy.int16)
        return torch.from_numpy(chosen).to(routes_dtype(layers.num_experts))

    prompt = converted(completions[0].routed_experts[:length])
    return [
        replace(rollout, routes=Routes(prompt, converted(completion.routed_experts[length:])))
        for rollout, completion in zip(rollouts, completions, strict=True)
    ]


def _rollout(completion: Any) -> Rollout:
    require(
        completion.finish_reason in ("stop", "length"),
        f"vLLM ended a rollout with `{completion.finish_reason}`. Set VLLM_LOGGING_LEVEL=INFO to see why.",
    )
    ids = completion.token_ids
    entries = completion.logprobs or ()
    require(len(ids) == len(entries), f"vLLM returned {len(ids)} tokens but {len(entries)} log-probs.")
    logprobs = [entry[token].logprob for token, entry in zip(ids, entries, strict=True)]
    return Rollout(torch.tensor(ids, dtype=torch.long), torch.tensor(logprobs), completion.finish_reason == "length")
