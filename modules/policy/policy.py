"""The model being trained: tokens and media in, log-probs of the responses out."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from omni.modules.distributed.gathering import full_shape, is_partitioned, partitions_gathered
from omni.modules.distributed.ranks import Lockstep
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.layers import Experts, layers_of
from omni.modules.families.transformers_compat import checkpoint_tensors, match_engine_numerics
from omni.modules.policy.adapters import Adapters, base_name, is_adapter
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.cpu_linear import speed_up_linear_layers
from omni.modules.policy.head import sampling_logits, token_logprobs
from omni.modules.policy.routing import accept_routes
from omni.modules.policy.shared_prompt import enable_shared_prompts
from omni.modules.settings.training import LoRASettings
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Encoded, Media
from omni.modules.types.samples import MicroBatch, Sample, Tokens

# Not cuDNN's, which builds a plan for every new length.
_FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Kernels:
    """Named as their settings."""

    fused_attention: bool
    grouped_experts: bool


class Policy(nn.Module):
    _banned: Tensor

    def __init__(self, family: Family, model: Any, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.family, self.model, self.compute_dtype = family, model, compute_dtype
        self.settings = family.settings
        self.banned_ids = family.media_token_ids()
        self.register_buffer("_banned", torch.tensor(self.banned_ids, dtype=torch.long), persistent=False)
        self.lockstep = Lockstep()
        self.stop_ids = _stop_ids(model, family)
        match_engine_numerics(model)
        family.layers.patch(self.decoder)
        speed_up_linear_layers(model)
        accept_routes(self.decoder)
        self.can_share_prompts = enable_shared_prompts(self.decoder, family.layers)
        self.can_fuse_attention = family.layers.can_fuse_attention(self.decoder)
        can_group = self.decoder.config._experts_implementation == "grouped_mm"
        self.kernels = Kernels(fused_attention=True, grouped_experts=can_group)
        self.use_kernels(Kernels(self.settings.fused_attention, can_group and self.settings.grouped_experts))

        language = {
            id(tensor) for part in (self.decoder, self.head) for tensor in part.state_dict(keep_vars=True).values()
        }
        self._tower_names = {name for name, t in model.state_dict(keep_vars=True).items() if id(t) not in language}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in self._tower_names or family.trains_tower_weight(name))
        if self.settings.freeze_router:
            _freeze_routers(family.layers.routers(self.decoder))
        towers = [(name, weight) for name, weight in model.named_parameters() if name in self._tower_names]
        self._trained_tower_names = [name for name, weight in towers if weight.requires_grad]
        self.frozen_tower_names = [name for name, weight in towers if not weight.requires_grad]
        self.adapters: Adapters | None = None
        self.trains_towers = bool(self._trained_tower_names)
        if self.settings.activation_checkpointing:
            self.decoder.gradient_checkpointing_enable({"use_reentrant": False})
            self.decoder.disable_input_require_grads()  # only reentrant checkpointing needs that hook
        self.train()

    @property
    def decoder(self) -> Any:
        return self.family.decoder(self.model)

    @property
    def head(self) -> nn.Linear:
        return self.family.head(self.model)

    @property
    def device(self) -> torch.device:
        return self._banned.device  # weights may be offloaded; buffers never are

    @property
    def shares_prompts(self) -> bool:
        return self.can_share_prompts and self.settings.share_prompts != "never"

    @property
    def fuses_attention(self) -> bool:
        return self.can_fuse_attention and self.kernels.fused_attention

    def attention_table_bytes(self, length: int) -> int:
        """What one layer's backward pass holds if attention is not fused: three float32 tables for every head."""
        heads = getattr(self.decoder.config, "num_attention_heads", 0)
        return 0 if self.fuses_attention else 3 * 4 * heads * length**2

    def train(self, mode: bool = True) -> Self:
        """Towers always run as they do when served: no batch statistics and no random depth."""
        self.training = mode
        self.model.eval()
        self.decoder.train(mode)
        return self

    def forward(self, batch: MicroBatch, temperature: float = 1.0) -> Tensor:
        """The log-probs of all response tokens of `batch`, one sample after another."""
        # A mask of ones keeps transformers from building a length x length mask out of the positions.
        arguments: Arguments = {"attention_mask": torch.ones_like(batch.tokens.ids, device=self.device)}
        if batch.branches is not None:
            arguments["branches"] = batch.branches
        hidden = self.hidden_states(batch.tokens, use_cache=False, **arguments)
        hidden = hidden.flatten(0, 1)[batch.predictors.to(self.device)].to(self.compute_dtype)
        targets = batch.targets.to(self.device)
        chunk = self.settings.head_chunk_tokens
        logprobs = token_logprobs(hidden, self.head, targets, self._banned, temperature, chunk)
        # Ranks must reduce the same gradients, whether or not their batch had media for a trained tower.
        unused = [self.model.get_parameter(name).flatten()[:0].sum() for name in self._trained_tower_names]
        return logprobs + torch.stack(unused).sum() if unused else logprobs

    def filler(self) -> MicroBatch:
        """The smallest batch, for a pass that only keeps step with other ranks."""
        ids = torch.tensor(self.stop_ids[:1] * 2)
        prompt = Encoded(ids, self.family.positions(self.model, ids, ()), torch.zeros(2, dtype=torch.bool))
        return plain_batch([replace(Sample.of_response(prompt, ids[:1]), masked=True)])

    def hidden_states(self, tokens: Tokens, reuse_features: bool = False, **arguments: Any) -> Tensor:
        """[B, L, width]. Features go where the prompt put them, whatever ids a response holds."""
        with self.autocast(), self.attention_kernels():
            embeddings = self.decoder.get_input_embeddings()(tokens.ids.to(self.device))
            if self.adapters and torch.is_grad_enabled():
                embeddings.requires_grad_()  # a sharded block's backward pass ends with the gradient of its input
            inputs: Arguments = {"inputs_embeds": embeddings}
            if tokens.media:
                features = {media: self._features(media, reuse_features) for media in dict.fromkeys(tokens.media)}
                joined = torch.cat([features[media] for media in tokens.media]).to(embeddings.dtype)
                inputs = self.family.insert_features(embeddings, tokens.is_media.to(self.device), joined)
            if tokens.routes is not None:
                inputs["routes"] = tokens.routes.to(self.device)
            positions = tokens.positions.to(self.device).squeeze(0)
            return self.decoder(**inputs, position_ids=positions, **arguments).last_hidden_state

    def next_token_logits(self, hidden: Tensor, temperature: float) -> Tensor:
        with self.autocast():
            return sampling_logits(self.head(hidden), self._banned, temperature)

    def run_tower(self, media: Media) -> Tensor:
        inputs = {name: value.to(self.device) for name, value in media.inputs.items()}
        with self.autocast(), self.attention_kernels():
            return self.family.features(self.model, replace(media, inputs=inputs)).to(self.compute_dtype)

    def autocast(self) -> torch.autocast:
        # Cached casts would outlive optimizer updates, and those made without gradients would be reused with them.
        return torch.autocast(
            self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16, cache_enabled=False
        )

    def use_kernels(self, kernels: Kernels) -> None:
        if kernels.grouped_experts != self.kernels.grouped_experts:
            self.decoder.set_experts_implementation("grouped_mm" if kernels.grouped_experts else "eager")
        self.kernels = kernels

    def attention_kernels(self) -> AbstractContextManager[None]:
        """Around every pass, a recomputing backward one too."""
        return sdpa_kernel(_FUSED_ATTENTION if self.kernels.fused_attention else SDPBackend.MATH)

    def engine_weights(self) -> Iterator[tuple[str, Tensor]]:
        """All that an engine holds, under the checkpoint's names."""
        for name, tensor in self._engine_state():
            yield from checkpoint_tensors(self.model, {name: self._merged(name, tensor)}).items()

    def engine_shapes(self) -> dict[str, torch.Size]:
        """Those of `engine_weights`, in their order, without gathering any."""
        empty = ({name: torch.empty(full_shape(tensor), device="meta")} for name, tensor in self._engine_state())
        return {name: tensor.shape for one in empty for name, tensor in checkpoint_tensors(self.model, one).items()}

    def freeze(self, dtype: torch.dtype) -> None:
        """Weights that are not trained need no more precision than they are computed in."""
        frozen_towers = {self.model.get_parameter(name) for name in self.frozen_tower_names}
        for module in self.modules():
            for parameter in module.parameters(recurse=False):
                if parameter not in frozen_towers and not self.family.layers.keeps_float32(module):
                    parameter.data = parameter.data.to(dtype)
        self.requires_grad_(False)

    def add_adapters(self, settings: LoRASettings) -> Adapters:
        self.adapters = Adapters(self.model, self.decoder, self.family.layers, settings, self.device)
        self.train()
        return self.adapters

    def projection_weights(self) -> set[nn.Parameter]:
        """The language weights that every pass rounds to the compute dtype. Embeddings and norms are used unrounded."""
        modules = (*layers_of(self.decoder, nn.Linear), *layers_of(self.decoder, Experts), self.head)
        weights = {weight for module in modules for weight in module.parameters()}
        return weights - {self.decoder.get_input_embeddings().weight}

    def frozen_copy(self) -> Policy:
        """The reference policy. It shares whatever is not trained, and gives the very same log-probs."""
        given: dict[int, Any] = {id(self.family): self.family}
        for weight in self.projection_weights():
            if weight.requires_grad:
                given[id(weight)] = nn.Parameter(weight.detach().to(self.compute_dtype, copy=True))
        given |= {id(weight): weight for weight in self.parameters() if not weight.requires_grad}
        return copy.deepcopy(self, memo=given).requires_grad_(False)

    def _features(self, media: Media, reuse: bool) -> Tensor:
        # A trained tower's features hold only until the next update, and carry no gradient.
        if reuse or not self.trains_towers:
            assert media.features is not None
            return media.features.to(self.device)
        if self.settings.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(self.run_tower, media, use_reentrant=False)
        return self.run_tower(media)

    def _engine_state(self) -> list[tuple[str, Tensor]]:
        """Towers reach an engine as features where it takes them."""
        left_out = self._tower_names if self.family.engine_takes_features else ()
        state = self.model.state_dict(keep_vars=True).items()
        return [(base_name(name), tensor) for name, tensor in state if name not in left_out and not is_adapter(name)]

    def _merged(self, name: str, tensor: Tensor) -> Tensor:
        """A weight, whole and with its adapter. Shards travel in the dtype in which the trainer computes."""
        if isinstance(tensor, DTensor):
            owner = self.model.get_submodule(name.rpartition(".")[0])
            dtype = torch.float32 if self.family.layers.keeps_float32(owner) else self.compute_dtype
            tensor = tensor.detach().to(self.device, dtype).full_tensor()  # type: ignore[attr-defined]
        with partitions_gathered([tensor]):
            whole = tensor.detach().clone() if is_partitioned(tensor) else tensor.detach()
        if self.adapters and name in self.adapters.layers:
            return (whole + self.adapters.delta(name)).to(whole.dtype)
        return whole


class WithoutAdapters(nn.Module):
    """The reference of a policy with adapters: that policy, with them switched off."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        assert policy.adapters is not None
        self.settings, self.lockstep, self.filler = policy.settings, policy.lockstep, policy.filler
        self._switched_off, self._run = policy.adapters.switched_off, policy.__call__

    def forward(self, batch: MicroBatch, temperature: float = 1.0) -> Tensor:
        with self._switched_off():
            return self._run(batch, temperature)


def _freeze_routers(routers: list[nn.Module]) -> None:
    require(routers, "model.policy.freeze_router is set, but this model has no MoE router. Remove the setting.")
    for router in routers:
        router.requires_grad_(False)


def _stop_ids(model: Any, family: Family) -> list[int]:
    stops: set[int] = set()
    for declared in (family.tokenizer.eos_token_id, model.generation_config.eos_token_id):
        stops.update([declared] if isinstance(declared, int) else declared or [])
    require(stops, f"{family.path} names no end-of-sequence token. Set eos_token_id in its generation_config.json.")
    return sorted(stops)
