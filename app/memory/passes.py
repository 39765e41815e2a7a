"""The bytes that a pass or a refit holds for a while: gathered and rounded weights, and activations."""

from omni.app.memory.setup import Setup
from omni.app.memory.sizes import ModelSizes
from omni.app.memory.splitting import exchange_buffers, heads_of_the_team, repeated_heads
from omni.modules.policy.policy import attention_table_bytes

MOST_PATCHES = 65536  # of one image
_PATCHES_PER_FRAME = 2048  # of a video, at most
_PATCHES_PER_TOKEN = 4


def gathered_in_update(sizes: ModelSizes, setup: Setup, activations: float) -> float:
    """The bytes that a sharded update holds whole for a while.

    They are the root (embedding and head), the running block with its gradient and that gradient's float32 copy, and
    the prefetched block. The root's own gradient is reduced last, so it counts only as far as it exceeds the
    activations freed by then.
    """
    if not (width := setup.gathered_width):
        return 0.0
    elsewhere = 1 - 1 / setup.sharding.expert_parallel_size
    block = max(block.parameters - elsewhere * block.expert_parameters for block in sizes.blocks)
    root = sizes.head + sizes.embedding
    within_pass = width * (root + 2 * block) + (width + 4) * block
    return max(within_pass, (2 * width + 4) * root - activations)


def gathered_in_refit(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes that a sharded refit holds whole: the root, a buffer of its size, and a block with all experts."""
    largest_block = max(block.parameters for block in sizes.blocks)
    return setup.gathered_width * (2 * (sizes.head + sizes.embedding) + largest_block)


def autocast_copies(sizes: ModelSizes, setup: Setup) -> float:
    """The bf16 copies that autocast makes of float32 weights in every pass, and keeps until the backward pass."""
    is_held_in_bf16 = setup.strategy == "fsdp" or (setup.lora.rank and setup.strategy != "deepspeed_stage_3")
    if not setup.is_bf16:
        return 0.0
    if is_held_in_bf16:
        # FSDP leaves out experts that no other rank has. With checkpointing, `gathered` covers one block's.
        are_own = 1 < setup.ranks == setup.sharding.expert_parallel_size and not setup.offloads
        are_kept = are_own and not (setup.policy.activation_checkpointing or setup.lora.rank)
        return 2.0 * are_kept * sum(block.expert_parameters for block in sizes.blocks) / setup.ranks
    blocks = [block.parameters for block in sizes.blocks]
    kept = max(blocks) if setup.policy.activation_checkpointing else sum(blocks)
    return 2.0 * (kept + sizes.head + sizes.trained_towers)


def activations(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes of the longest training pass that grow with its tokens."""
    scores = _attention_scores(sizes, setup)
    per_block = [setup.width * block.activations + scores for block in sizes.blocks]
    per_token = sum(per_block) + sizes.attention_layers * repeated_heads(sizes, setup)
    if setup.policy.activation_checkpointing:
        per_token = setup.width * len(per_block) * sizes.hidden_size + 2 * max(per_block)
    per_token += exchange_buffers(sizes, setup)
    return setup.longest_pass * per_token + _trained_towers(sizes, setup)


def output_head(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes of one chunk's logits and of the head's float32 gradient, which do not grow with a pass's tokens."""
    return 2 * 4 * setup.policy.head_chunk_tokens * sizes.vocabulary + 4 * sizes.head


def tower_pass(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes for encoding prompts' and results' media while the engine is awake, one layer at a time."""
    return tower_bytes_per_patch(sizes, setup) * _patches(setup, _frames_at_once(sizes, setup))


def adapter_merge(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes for merging an adapter in a refit: a weight's change, their sum and its rounded copy.

    One weight is at most half of a block. The torch engine samples from the policy itself, and merges nothing.
    """
    if not setup.lora.rank or setup.engine == "torch":
        return 0.0
    return (4 + 4 + setup.width) * max(block.parameters for block in sizes.blocks) / 2


def tower_bytes_per_patch(sizes: ModelSizes, setup: Setup) -> float:
    return 3.0 * setup.width * sizes.widest_tower_projection


def _attention_scores(sizes: ModelSizes, setup: Setup) -> int:
    """One token's share of what plain attention keeps in a layer: each head's scores before and after the softmax."""
    # CUDA's only fused kernel for float32 cannot share keys between heads.
    has_kernel = setup.is_bf16 or not setup.gpu_memory or sizes.key_value_heads == sizes.attention_heads
    if setup.policy.fused_attention and sizes.can_fuse_attention and has_kernel:
        return 0
    return 2 * attention_table_bytes(heads_of_the_team(sizes, setup), 1, setup.policy.context_length)


def _trained_towers(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes that they keep for the backward pass. A team does not divide them, since one medium may be all."""
    policy = setup.policy
    frames = _frames_at_once(sizes, setup) if policy.activation_checkpointing else policy.video_frames
    # They keep their values for all results of an episode, and not just for the largest.
    patches = _PATCHES_PER_TOKEN * policy.context_length if setup.episodes else _patches(setup, frames)
    return setup.width * patches * sizes.trained_tower_activations


def _frames_at_once(sizes: ModelSizes, setup: Setup) -> int:
    """How many frames of a video the tower takes in one call."""
    return min(setup.policy.video_frames, sizes.frames_per_run or setup.policy.video_frames)


def _patches(setup: Setup, frames: int) -> int:
    """The number of patches in the largest image or in so many frames, as far as the context has room for them."""
    return min(_PATCHES_PER_TOKEN * setup.policy.context_length, max(MOST_PATCHES, _PATCHES_PER_FRAME * frames))
