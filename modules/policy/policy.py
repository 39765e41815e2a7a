"""The model being trained: tokens and media in, log-probs of the responses out."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from omni.modules.distributed.context import Split, Team
from omni.modules.distributed.ranks import Lockstep
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.layers import Experts, layers_of
from omni.modules.families.loading import starting_adapter
from omni.modules.families.loading.peft_folder import lora_settings
from omni.modules.families.support import check_parts
from omni.modules.families.text.chat import as_ids
from omni.modules.families.transformers_compat import match_engine_numerics
from omni.modules.policy.adapters import Adapters
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.compilation import compile_parts
from omni.modules.policy.cpu_linear import speed_up_linear_layers
from omni.modules.policy.head import Comparison, sampling_logits, token_logprobs
from omni.modules.policy.logit_trial import head_transforms
from omni.modules.policy.refit_weights import RefitWeights
from omni.modules.policy.routing import accept_routes
from omni.modules.policy.shared_prompt import enable_shared_prompts
from omni.modules.policy.split_pass import DealtTargets, cut_features, cut_inputs, cut_tokens
from omni.modules.settings.lora import LoRASettings
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Encoded, Media
from omni.modules.types.samples import MicroBatch, Sample, Tokens

# Not cuDNN's, which builds a plan for every new length.
_FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Kernels:
    """Which of the optional fast kernels are in use. Each field has the name of its setting."""

    fused_attention: bool
    grouped_experts: bool
    compile: bool = False


class Policy(nn.Module):
    """A transformers model, prepared by its family, as a function from micro-batches to log-probs.

    `Parallel` loads it. The encoder runs its towers, engines sample from it or copy its weights, and `Passes` runs it
    for the loss. Its distribution never includes the tokens of `banned_ids`. The reference is a frozen `Policy` too.

    Args:
        family: That of the checkpoint.
        model: From `load_model` or `empty_model`. It is changed in place.
        compute_dtype: That of the matrix products.
        lockstep: How ranks keep their passes in step, if the weights are going to be sharded.
    """

    _banned: Tensor

    def __init__(
        self, family: Family, model: Any, compute_dtype: torch.dtype = torch.float32, lockstep: Lockstep | None = None
    ) -> None:
        super().__init__()
        check_parts(family, model)
        self.family = family
        self.model = model
        self.compute_dtype = compute_dtype
        self.lockstep = lockstep or Lockstep()
        self.settings = family.settings
        self.banned_ids = family.media_token_ids()
        self.register_buffer("_banned", torch.tensor(self.banned_ids, dtype=torch.long), persistent=False)
        self.stop_ids = _stop_ids(model, family)
        factor, transform = head_transforms(model, self.decoder, self.head)
        self.logit_transform = transform.after_scaling(factor)
        self.image_fault: str | None = None  # why a run has found that only text is computed as the model does it

        match_engine_numerics(model)
        family.layers.patch(self.decoder)
        speed_up_linear_layers(model)
        accept_routes(self.decoder)
        self.sharing_obstacle = enable_shared_prompts(self.decoder, family.layers)  # a clause, or None
        self.splitting_obstacle = family.layers.splitting_obstacle(self.decoder, self.sharing_obstacle)  # likewise
        self.team: Team | None = None  # under context parallelism, the ranks with which it runs a split batch
        self.can_fuse_attention = family.layers.can_fuse_attention(self.decoder)
        self.can_group_experts = self.decoder.config._experts_implementation == "grouped_mm"
        self.kernels = Kernels(fused_attention=True, grouped_experts=self.can_group_experts)
        groups_experts = self.can_group_experts and self.settings.grouped_experts
        self.use_kernels(Kernels(self.settings.fused_attention, groups_experts, self.settings.compile))

        language = {*self.decoder.state_dict(keep_vars=True).values(), *self.head.state_dict(keep_vars=True).values()}
        state = model.state_dict(keep_vars=True)
        self._tower_names = {name for name, tensor in state.items() if tensor not in language}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in self._tower_names or family.trains_tower_weight(name))
        if self.settings.freeze_router:
            _freeze_routers(family.layers.routers(self.decoder))
        towers = [(name, weight) for name, weight in model.named_parameters() if name in self._tower_names]
        self._trained_tower_names = [name for name, weight in towers if weight.requires_grad]
        self.frozen_tower_names = [name for name, weight in towers if not weight.requires_grad]
        self.adapters: Adapters | None = None
        self.is_restored = False  # whether it had a checkpoint's weights before any Trainer saw it
        self.trains_towers = bool(self._trained_tower_names)
        if self.settings.activation_checkpointing:
            _checkpoint_activations(self.decoder, family)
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
    def can_share_prompts(self) -> bool:
        return self.sharing_obstacle is None

    @property
    def shares_prompts(self) -> bool:
        return self.can_share_prompts and self.settings.share_prompts != "never"

    @property
    def pass_budget(self) -> int:
        """The tokens with which this rank's passes are filled. A team splits any sample that is longer."""
        return self.settings.pass_budget(self.team.size if self.team else 1)

    @property
    def fuses_attention(self) -> bool:
        return self.can_fuse_attention and self.kernels.fused_attention

    @property
    def caps_attention(self) -> bool:
        """Whether attention scores are capped. No fused kernel does that, so they are computed in blocks."""
        return bool(getattr(self.decoder.config, "attn_logit_softcapping", None))

    @property
    def has_dropout(self) -> bool:
        return self.adapters is not None and self.adapters.settings.dropout > 0

    def dropping_out(self, seed: int) -> AbstractContextManager[None]:
        """Turn on the adapters' dropout, if they have any. An update needs this for its backward passes too."""
        return self.adapters.dropping_out(seed) if self.adapters and self.has_dropout else nullcontext()

    def stop_sharing_prompts(self, obstacle: str = "a start-up comparison found a fault") -> None:
        """Give each sample a row with its own copy of the prompt. `obstacle` is a clause that says why."""
        self.sharing_obstacle = obstacle

    def compute_in(self, dtype: torch.dtype) -> None:
        """Change the precision of later passes, as a second `Trainer` may."""
        self.compute_dtype = dtype

    def train(self, mode: bool = True) -> Self:
        """Switch the language model alone. Towers always run as when served, without batch statistics or dropping."""
        self.training = mode
        self.model.eval()
        self.decoder.train(mode)
        return self

    def forward(
        self, batch: MicroBatch, temperature: float = 1.0, comparison: Comparison | None = None, headless: bool = False
    ) -> Tensor:
        """The log-probs of all targets of `batch`, one sample after another.

        A `comparison` adds columns to them. A `headless` pass gives the hidden states from which they follow instead.
        Of a split batch, the team's first rank gets all rows. The others get none, but must run their backward pass.
        """
        split = self.split_of(batch)
        rows, length = batch.tokens.ids.shape
        # A mask of ones keeps transformers from building a length x length mask out of the positions.
        mask = torch.ones(rows, split.part_length if split else length, dtype=torch.long, device=self.device)
        arguments: Arguments = {} if batch.branches is None else {"branches": batch.branches}
        hidden = self.hidden_states(batch.tokens, split=split, use_cache=False, attention_mask=mask, **arguments)
        if split is None:
            hidden = hidden.flatten(0, 1)[batch.predictors.to(self.device)].to(self.compute_dtype)
            return hidden if headless else self._logprobs(hidden, batch.targets, temperature, comparison)
        dealt = DealtTargets(batch.predictors, split)
        hidden = dealt.states(hidden.to(self.compute_dtype))
        if headless:
            return dealt.to_first(hidden)
        comparison = comparison and dealt.comparison(comparison)
        return dealt.to_first(self._logprobs(hidden, batch.targets[dealt.own], temperature, comparison))

    def split_of(self, batch: MicroBatch) -> Split | None:
        """How the rows of `batch` lie on the team. None if this rank runs them whole."""
        if not batch.is_split:
            return None
        assert self.team is not None, "only a policy with a team can run a split batch"
        return Split(self.team, batch.tokens.ids.shape[1])

    def filler(self) -> MicroBatch:
        """The smallest batch, for a pass that only keeps step with other ranks."""
        return plain_batch([replace(self.text_sample(self.stop_ids[:1] * 3), masked=True)])

    def text_sample(self, tokens: list[int]) -> Sample:
        """A sample whose prefix is the first two of `tokens`, and whose targets are the rest."""
        first, rest = torch.tensor(tokens).tensor_split([2])
        prefix = Encoded(first, self.family.positions(self.model, first, ()), torch.zeros(2, dtype=torch.bool))
        return Sample.of_response(prefix, rest)

    def hidden_states(
        self, tokens: Tokens, reuse_features: bool = False, split: Split | None = None, **arguments: Any
    ) -> Tensor:
        """Run the decoder, giving [B, L, width], or with a `split` this rank's part of that.

        Features go where `is_media` says, whatever ids a response holds.
        """
        own = cut_tokens(tokens, split) if split else tokens
        with self.autocast(), self.attention_kernels():
            embeddings = self.decoder.get_input_embeddings()(own.ids.to(self.device))
            if self.adapters and torch.is_grad_enabled():
                embeddings.requires_grad_()  # a sharded block's backward pass ends with the gradient of its input
            inputs: Arguments = {"inputs_embeds": embeddings}
            if features := self._placed_features(tokens, split, reuse_features):
                joined = torch.cat(features).to(embeddings.dtype)
                inputs = self.family.insert_features(embeddings, own.is_media.to(self.device), joined)
            of_family = self.family.decoder_inputs(self.decoder, tokens)
            inputs |= (cut_inputs(of_family, tokens, split) | {"split": split}) if split else of_family
            if own.routes is not None:
                inputs["routes"] = own.routes.to(self.device)
            positions = own.positions.to(self.device).squeeze(0)
            return self.decoder(**inputs, position_ids=positions, **arguments).last_hidden_state

    def next_token_logits(self, hidden: Tensor, temperature: float) -> Tensor:
        """What the torch engine samples from."""
        with self.autocast():
            return sampling_logits(self.head(hidden), self._banned, temperature, self.logit_transform)

    def run_tower(self, media: Media) -> Tensor:
        """The features of one image, video or sound, [media tokens, width]."""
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
        if kernels.compile != self.kernels.compile:
            compile_parts(self.decoder, kernels.compile)
        self.kernels = kernels

    def attention_kernels(self) -> AbstractContextManager[None]:
        """Limit torch to the chosen attention kernels. Every pass needs this, a recomputing backward pass too."""
        return sdpa_kernel(_FUSED_ATTENTION if self.kernels.fused_attention else SDPBackend.MATH)

    def engine_weights(self) -> Iterator[tuple[str, Tensor]]:
        """All that an engine holds, under the checkpoint's names. Experts stay stacked if it takes them so."""
        return iter(self._refit)

    def engine_shapes(self) -> dict[str, torch.Size]:
        """The shapes of `engine_weights`, in their order, without gathering any weight."""
        return self._refit.shapes()

    def freeze(self, dtype: torch.dtype) -> None:
        """Train nothing, and hold the weights in `dtype`: they need no more precision than they are computed in."""
        frozen_towers = {self.model.get_parameter(name) for name in self.frozen_tower_names}
        for module in self.modules():
            for parameter in module.parameters(recurse=False):
                if parameter not in frozen_towers and not self.family.layers.keeps_float32(module):
                    parameter.data = parameter.data.to(dtype)
        self.requires_grad_(False)

    def add_adapters(self, settings: LoRASettings) -> Adapters:
        """Give a frozen policy adapters, which are then all that it trains.

        If its family was loaded from a peft folder, they are that folder's, with its rank, scale and layers.
        """
        saved = starting_adapter(self.family)
        settings = lora_settings(saved, settings)
        self.adapters = Adapters(
            self.model, self.decoder, self.family.layers, settings, self.device, self.settings.freeze_router
        )
        if saved is not None:
            self.adapters.start_from(saved)
        self.train()
        return self.adapters

    def projection_weights(self) -> set[nn.Parameter]:
        """The language weights that every pass rounds to the compute dtype. Embeddings and norms are used unrounded."""
        modules = (*layers_of(self.decoder, nn.Linear), *layers_of(self.decoder, Experts), self.head)
        rounded = (module for module in modules if not self.family.layers.keeps_float32(module))
        weights = {weight for module in rounded for weight in module.parameters()}
        return weights - {self.decoder.get_input_embeddings().weight}

    def frozen_copy(self) -> Policy:
        """The reference policy. It shares whatever is not trained, and gives the very same log-probs."""
        given: dict[int, Any] = {id(self.family): self.family}
        for weight in self.projection_weights():
            if weight.requires_grad:
                given[id(weight)] = nn.Parameter(weight.detach().to(self.compute_dtype, copy=True))
        given |= {id(weight): weight for weight in self.parameters() if not weight.requires_grad}
        return copy.deepcopy(self, memo=given).requires_grad_(False)

    @property
    def _refit(self) -> RefitWeights:
        left_out = self._tower_names if self.family.engine_takes_features else set()
        return RefitWeights(self.family, self.model, self.adapters, left_out, self.device, self.compute_dtype)

    def _logprobs(self, hidden: Tensor, targets: Tensor, temperature: float, comparison: Comparison | None) -> Tensor:
        targets = targets.to(self.device)
        chunk = self.settings.head_chunk_tokens
        logprobs = token_logprobs(
            hidden, self.head, targets, self._banned, temperature, chunk, self.logit_transform, comparison
        )
        # Ranks must reduce the same gradients, whether or not their batch had media for a trained tower.
        unused = [self.model.get_parameter(name).flatten()[:0].sum() for name in self._trained_tower_names]
        return logprobs + torch.stack(unused).sum() if unused else logprobs

    def _placed_features(self, tokens: Tokens, split: Split | None, reuse: bool) -> list[Tensor]:
        """Those of this rank's media tokens, in their order and on the device. Equal media are computed once."""
        features_of = cache(partial(self._features, reuse=reuse))
        if split:
            return [piece.to(self.device) for piece in cut_features(tokens, split, features_of)]
        on_device = {media: features_of(media).to(self.device) for media in dict.fromkeys(tokens.media)}
        return [on_device[media] for media in tokens.media]

    def _features(self, media: Media, reuse: bool) -> Tensor:
        # A trained tower's features hold only until the next update, and carry no gradient.
        if reuse or not self.trains_towers:
            assert media.features is not None
            return media.features
        if self.settings.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(self.run_tower, media, use_reentrant=False)
        return self.run_tower(media)


def attention_table_bytes(heads: int, queries: int, keys: int) -> int:
    """The size of one layer's scores, which attention holds in float32 for every head unless it is fused."""
    return 4 * heads * queries * keys


def _checkpoint_activations(decoder: Any, family: Family) -> None:
    require(
        decoder.supports_gradient_checkpointing,
        f"transformers cannot recompute the activations of models of type {family.config.model_type}. Set "
        "model.policy.activation_checkpointing to false.",
    )
    decoder.gradient_checkpointing_enable({"use_reentrant": False})
    decoder.disable_input_require_grads()  # only reentrant checkpointing needs that hook


def _freeze_routers(routers: list[nn.Module]) -> None:
    require(routers, "model.policy.freeze_router is set, but this model has no MoE router. Remove the setting.")
    for router in routers:
        router.requires_grad_(False)


def _stop_ids(model: Any, family: Family) -> list[int]:
    stops = {*family.stop_ids, *as_ids(model.generation_config.eos_token_id)}
    require(stops, f"{family.path} names no end-of-sequence token. Set eos_token_id in its generation_config.json.")
    return sorted(stops)
