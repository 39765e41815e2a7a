"""The sizes of a model that decide its memory, read from a copy on the meta device, which holds no weights."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from omni.modules.families.family import Family
from omni.modules.families.layers import Experts, Layers, Recurrent, expert_count, layers_of
from omni.modules.families.loading import empty_model
from omni.modules.families.transformers_compat import decoder_blocks
from omni.modules.policy.policy import Policy
from omni.modules.settings.lora import LoRASettings


@dataclass(frozen=True)
class Block:
    """One layer of the language model."""

    parameters: int
    expert_parameters: int
    activations: int  # the values that a pass keeps for each token


@dataclass(frozen=True)
class ModelSizes:
    """Counts of parameters or values, never bytes."""

    trained: int  # with LoRA, the adapters
    frozen: int  # all else but the frozen towers
    frozen_towers: int
    trained_towers: int
    trained_projections: int  # of the language model: the trained weights that a pass rounds to the compute dtype
    blocks: tuple[Block, ...]
    embedding: int
    head: int
    vocabulary: int
    hidden_size: int
    can_fuse_attention: bool  # false for model code that has only the plain product
    can_split: bool  # whether a sequence can be split over ranks
    attention_layers: int
    attention_heads: int
    key_value_heads: int
    head_size: int
    recurrent_state: int  # of one sequence, over all layers
    widest_recurrent_exchange: int  # the values of a token that such a layer trades with other ranks, if it is split
    widest_tower_projection: int  # inputs plus outputs
    frames_per_run: int | None  # of a long video, in one call of the tower; None if it takes any video whole
    trained_tower_activations: int  # the values that a pass keeps for each patch
    feature_size: int  # the values of one media token; 0 for a model without towers
    engine_takes_embeddings: bool  # of a whole prompt, which it copies for each rollout
    engine_parameters: int
    engine_patches: int  # of the largest image, if the engine has a tower of its own
    experts: int  # of each layer, if they can be spread over ranks

    @property
    def cache_per_token(self) -> int:
        """Keys and values, over all layers."""
        return 2 * self.attention_layers * self.key_value_heads * self.head_size


def measure(family: Family, lora: LoRASettings) -> ModelSizes:
    """Build the model without weights, as a run with these adapters would, and count its parts."""
    with isolate_rng(include_cuda=False):  # adapters are drawn at random, and the run must not notice the plan
        policy = Policy(family, empty_model(family))
        config = policy.decoder.config
        blocks = tuple(_block(block, family.layers) for block in decoder_blocks(policy.decoder))
        language = {*policy.decoder.parameters(), *policy.head.parameters()}
        towers = [weight for weight in policy.parameters() if weight not in language]
        tower_layers = _tower_layers(policy, language)
        projections = policy.projection_weights()
        if lora.rank:
            policy.freeze(torch.float32)
            policy.add_adapters(lora)

    trained = _count(weight for weight in policy.parameters() if weight.requires_grad)
    trained_towers = _count(weight for weight in towers if weight.requires_grad)
    frozen_towers = _count(towers) - trained_towers
    heads = getattr(config, "num_attention_heads", None) or 1
    mixers = layers_of(policy.decoder, Recurrent)
    return ModelSizes(
        trained=trained,
        frozen=_count(policy.parameters()) - trained - frozen_towers,
        frozen_towers=frozen_towers,
        trained_towers=trained_towers,
        trained_projections=_count(weight for weight in projections if weight.requires_grad),
        blocks=blocks,
        embedding=_count(policy.decoder.get_input_embeddings().parameters()),
        head=_count(policy.head.parameters()),
        vocabulary=policy.head.out_features,
        hidden_size=config.hidden_size,
        can_fuse_attention=policy.can_fuse_attention,
        can_split=policy.splitting_obstacle is None,
        attention_layers=family.layers.attention_layers(policy.decoder),
        attention_heads=heads,
        key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        recurrent_state=sum(mixer.state_size for mixer in mixers),
        widest_recurrent_exchange=max(map(_between_projections, mixers), default=0),
        widest_tower_projection=max(map(_inputs_and_outputs, tower_layers), default=0),
        frames_per_run=family.frames_per_run,
        trained_tower_activations=2 * sum(_inputs_and_outputs(x) for x in tower_layers if x.weight.requires_grad),
        feature_size=config.hidden_size * family.feature_levels() if towers else 0,
        engine_takes_embeddings=family.engine_takes_features and not family.engine_takes_positions,
        engine_parameters=_count(language) + (0 if family.engine_takes_features else _count(towers)),
        engine_patches=family.engine_patches(),
        experts=expert_count(policy.decoder),
    )


def _block(block: nn.Module, layers: Layers) -> Block:
    """Each projection's input and output is kept about twice. Recurrent layers are assumed to have their kernels."""
    stacks = [weight for experts in layers_of(block, Experts) for weight in experts.parameters()]
    values = sum(map(_inputs_and_outputs, layers_of(block, nn.Linear)))
    values += sum(layers.experts_per_token * sum(stack.shape[1:]) for stack in stacks if stack.ndim == 3)
    return Block(
        parameters=_count(block.parameters()),
        expert_parameters=_count(stacks),
        activations=2 * values + sum(mixer.inner_activations for mixer in layers_of(block, Recurrent)),
    )


def _between_projections(mixer: Recurrent) -> int:
    """The values of a token that leave a layer's input projections, and that enter its output projection."""
    return sum(_inputs_and_outputs(layer) - mixer.hidden_size for layer in layers_of(mixer, nn.Linear))


def _tower_layers(policy: Policy, language: set[nn.Parameter]) -> list[nn.Linear]:
    """The projections that see every patch: those of the towers' stacked layers, and not the projector's."""
    layers = {layer for stack in layers_of(policy.model, nn.ModuleList) for layer in layers_of(stack, nn.Linear)}
    return [layer for layer in layers if layer.weight not in language]


def _inputs_and_outputs(layer: nn.Linear) -> int:
    return layer.in_features + layer.out_features


def _count(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
