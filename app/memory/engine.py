"""The bytes of the engine: its weights, its cache, its share of a GPU, and the features of episodes."""

import math

from omni.app.memory.passes import MOST_PATCHES, tower_bytes_per_patch
from omni.app.memory.plan import GB
from omni.app.memory.setup import Setup
from omni.app.memory.sizes import ModelSizes

_ENGINE_WORKSPACE = 2 * GB  # vLLM's own activations and logits
_UNTOUCHED_SHARE = 0.1  # of the GPU: vLLM sets part of its share aside for peaks, and may never use it
_LARGEST_SHARE = 0.9
_SHARE_BESIDE_REWARD_MODEL = 0.5  # which takes GPU memory that the plan does not count
_TORCH_BATCH = 8  # the torch engine decodes the tokens of this many micro-batches together


def engine_weights(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes of vLLM's weights on each GPU. 0 if `engine_kwargs` may quantise or offload them."""
    if setup.vllm.engine_kwargs.keys() & {"quantization", "cpu_offload_gb", "dtype"}:
        return 0.0
    return setup.width * sizes.engine_parameters / setup.vllm.tensor_parallel_size


def engine_minimum(sizes: ModelSizes, setup: Setup) -> float:
    """The least with which vLLM starts on a GPU: its weights, its workspace, and the cache for one context."""
    keys = _keys_of_a_context(sizes, setup)
    # An engine with a tower sets aside what the processor's largest image takes, however short the context is.
    tower = tower_bytes_per_patch(sizes, setup) * min(sizes.engine_patches, MOST_PATCHES)
    workspace = _ENGINE_WORKSPACE + tower if setup.gpu_memory else 0.0
    state = 4 * sizes.recurrent_state / setup.vllm.tensor_parallel_size
    return engine_weights(sizes, setup) + keys + state + workspace


def engine_share(setup: Setup, taken: float) -> float | None:
    """vLLM's share of a GPU's total: the user's, or else what is left once the trainer has `taken` its bytes."""
    if not setup.gpu_memory:
        return None
    if setup.given_share is not None:
        return setup.given_share
    left = math.floor(100 * (1 - taken / setup.gpu_memory)) / 100
    return min(max(left, 0.01), _SHARE_BESIDE_REWARD_MODEL if setup.has_reward_model else _LARGEST_SHARE)


def engine_counted(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes that vLLM is certain to hold while it is awake."""
    weights = engine_weights(sizes, setup)
    if setup.given_share is None or setup.vllm.engine_kwargs:  # which can size the cache in other ways
        return weights
    return max(weights, (setup.given_share - _UNTOUCHED_SHARE) * setup.gpu_memory)


def torch_cache(sizes: ModelSizes, setup: Setup) -> float:
    tokens = max(_TORCH_BATCH * setup.policy.micro_batch_tokens, setup.policy.context_length)
    return setup.width * tokens * sizes.cache_per_token


def episodes_in_engine(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes that vLLM holds on each GPU beside its share: embeddings for the whole context of each running turn."""
    if not (setup.runs_vllm and setup.gpu_memory and sizes.engine_takes_embeddings):
        return 0.0
    asked = setup.episodes * setup.vllm.tensor_parallel_size
    running = min(asked, setup.vllm.engine_kwargs.get("max_num_seqs") or asked)
    cached = setup.gpu_memory / max(_keys_of_a_context(sizes, setup), 1)  # it runs no more than it has keys for
    return min(running, cached) * _episode_features(sizes, setup)


def episodes_on_host(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes on the fullest node. Rollouts share their prompt's features, but each has its own results.

    A rank also holds the features of the other ranks whose requests it hands to vLLM, and any embeddings that it makes.
    """
    own = setup.episodes * _episode_features(sizes, setup)
    if setup.engine == "server":  # the first rank sends them all
        return own * (setup.devices - 1 + 2 * setup.ranks)
    if setup.runs_vllm:
        return own * setup.devices * setup.vllm.tensor_parallel_size * (2 if sizes.engine_takes_embeddings else 1)
    return own * setup.devices


def _episode_features(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes for a context full of media. Results can fill it, however low `max_new_tokens` is."""
    return setup.width * setup.policy.context_length * sizes.feature_size


def _keys_of_a_context(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes of vLLM's keys and values on each GPU."""
    split = min(setup.vllm.tensor_parallel_size, sizes.key_value_heads)
    return setup.width * setup.policy.context_length * sizes.cache_per_token / split
