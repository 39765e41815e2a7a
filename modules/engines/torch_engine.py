"""Sampling from the policy itself: no second copy of the weights, and nothing to install."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.engines.engine import Engine, Request, with_seeds
from omni.modules.engines.filtering import filtered
from omni.modules.engines.stopping import StopFinder
from omni.modules.errors import require
from omni.modules.policy.batching import sharing_prompt
from omni.modules.policy.cpu_linear import weights_packed
from omni.modules.policy.policy import Policy
from omni.modules.policy.routing import routers_of, with_routes
from omni.modules.policy.shared_keys import SharedKeys
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Encoded, Rollout, Routes
from omni.modules.types.samples import Tokens

# A cached token costs far less memory than one kept for a backward pass, so a decoding batch holds this many
# times the tokens of a micro-batch.
_CACHE_FACTOR = 8
_MAX_ROLLOUTS = 256  # in a batch: each has a row of logits, and a state in every recurrent layer
_WORTH_PACKING = 48  # tokens, from which decoding on a CPU repays a copy of the weights in a faster layout


class TorchEngine(Engine):
    """Decodes with the trainer's own weights, so it has nothing to refit, put to sleep or release."""

    applies_filters = True

    def __init__(self, policy: Policy, on_tokens: Callable[[list[int]], None] | None = None) -> None:
        """`on_tokens` gets the next token of each running rollout as soon as it is chosen, to stream a reply."""
        require(
            "past_key_values" in inspect.signature(policy.decoder.forward).parameters,
            f"The torch engine cannot sample from models of type {policy.family.config.model_type}: they take no "
            "`past_key_values`, so each token would forget those before it. Choose another model, or --method sft.",
        )
        require(
            not _has_own_cache(policy),
            f"The torch engine cannot sample from models of type {policy.family.config.model_type}: they keep their "
            "state in a cache of their own. Choose another model or engine, or --method sft.",
        )
        self.policy = policy
        self._on_tokens = on_tokens

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        results = _Results(with_seeds(requests, seed))
        was_training = self.policy.training
        self.policy.eval()  # in training mode, activation checkpointing would drop the cache
        try:
            with outer_weights_gathered(self.policy), self._fast_weights(requests):
                for owners in _batches(requests, self.policy.settings.micro_batch_tokens, self.policy.shares_prompts):
                    self._decode(results, owners, temperature)
                for _ in self.policy.lockstep.idle_passes():
                    self.policy.hidden_states(self.policy.filler().tokens, use_cache=False)
        finally:
            self.policy.train(was_training)
        return list(map(_with_one_prompt_route, results.rollouts))

    def _fast_weights(self, requests: Sequence[Request]) -> AbstractContextManager[None]:
        policy = self.policy
        is_long = any(request.max_new_tokens >= _WORTH_PACKING for request in requests)
        if not is_long or policy.lockstep.is_sharded or policy.compute_dtype != torch.float32:
            return nullcontext()
        return weights_packed(nn.ModuleList([policy.decoder, policy.head]))

    def _decode(self, results: "_Results", owners: list[int], temperature: float) -> None:
        """Add one rollout to `results` for each entry of `owners`, an index into its requests."""
        device = self.policy.device
        requests = [results.requests[owner] for owner in owners]
        filters = requests[0].filters  # a whole batch has the same
        limits = torch.tensor([request.max_new_tokens for request in requests], device=device)
        endings = _Endings(self.policy, requests)
        ids = torch.zeros(len(owners), int(limits.max()), dtype=torch.long, device=device)
        logprobs = torch.zeros(ids.shape, device=device)
        places = [results.reserve(owner) for owner in owners]
        uniforms = _uniforms(requests, places, ids.shape[1]).to(device)

        def end(rows: Tensor, length: int) -> None:
            for row in rows.tolist():
                own, values = (table[row, :length].to("cpu", copy=True) for table in (ids, logprobs))
                results.add(owners[row], places[row], Rollout(own, values, not endings.has_stopped(row, int(own[-1]))))

        batch = _RunningBatch(self.policy, results.requests, owners)
        for index in range(ids.shape[1]):
            distribution = self.policy.next_token_logits(batch.hidden, temperature or 1.0).log_softmax(-1)
            if temperature and filters.in_use:
                distribution = filtered(distribution, filters)
            chosen = _choose(distribution, uniforms[batch.rows, index]) if temperature else distribution.argmax(-1)
            ids[batch.rows, index] = chosen
            logprobs[batch.rows, index] = distribution.gather(1, chosen[:, None])[:, 0]
            if self._on_tokens:
                self._on_tokens(chosen.tolist())
            unfinished = ~endings.stops(batch.rows, chosen) & (index + 1 < limits[batch.rows])
            end(batch.rows[~unfinished], index + 1)
            if results.is_enough or not unfinished.any():
                end(batch.rows[unfinished], index + 1)
                break
            batch.advance(chosen, unfinished)

        for owner, place, routes in zip(owners, places, batch.routes(), strict=True):
            results.add_routes(owner, place, routes)


class _Endings:
    """Tells which rollouts of a batch have come to their end, by a stop token or a stop string."""

    def __init__(self, policy: Policy, requests: Sequence[Request]) -> None:
        """`requests` has that of each rollout."""
        self._stop_ids = policy.stop_ids
        self._on_device = torch.tensor(policy.stop_ids, device=policy.device)
        self._finders = {row: StopFinder(each, policy.family) for row, each in enumerate(requests) if each.stop}
        self._found: set[int] = set()

    def stops(self, rows: Tensor, chosen: Tensor) -> Tensor:
        """Take the next token of each of these rollouts, and say for which it is the last."""
        stops = torch.isin(chosen, self._on_device)
        if not self._finders:
            return stops
        running = rows.tolist()
        for row, token in zip(running, chosen.tolist(), strict=True):
            if row in self._finders and self._finders[row].ends_with(token):
                self._found.add(row)
        return stops | torch.tensor([row in self._found for row in running], device=stops.device)

    def has_stopped(self, row: int, last_token: int) -> bool:
        return row in self._found or last_token in self._stop_ids


class _Results:
    """The rollouts of one call, each in the place that it got as it began. It reports each request that is done."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.is_enough = False
        self._places = [0] * len(requests)
        self._ended: list[dict[int, Rollout]] = [{} for _ in requests]

    @property
    def rollouts(self) -> list[list[Rollout]]:
        return list(map(self._in_order, range(len(self.requests))))

    def reserve(self, owner: int) -> int:
        self._places[owner] += 1
        return self._places[owner] - 1

    def add(self, owner: int, place: int, rollout: Rollout) -> None:
        request = self.requests[owner]
        self._ended[owner][place] = rollout
        # Routes are put together only when the whole batch has ended.
        if len(self._ended[owner]) == request.count and request.on_done and not request.routes:
            self.is_enough |= request.on_done(self._in_order(owner))

    def add_routes(self, owner: int, place: int, routes: Routes | None) -> None:
        if routes is not None:
            self._ended[owner][place] = replace(self._ended[owner][place], routes=routes)

    def _in_order(self, owner: int) -> list[Rollout]:
        return [rollout for _, rollout in sorted(self._ended[owner].items())]


class _RunningBatch:
    """Rollouts being decoded. Each prompt is run once, and finished rollouts leave."""

    def __init__(self, policy: Policy, requests: Sequence[Request], owners: list[int]) -> None:
        self.policy = policy
        own = [requests[owner] for owner in owners]  # the request of each rollout
        prompts = list(dict.fromkeys(request.prompt for request in own))
        width = max(map(len, prompts))

        def left_padded(rows: Iterable[Tensor], dim: int = 0) -> Tensor:
            return torch.stack([pad(row, (width - row.shape[-1], 0)) for row in rows], dim=dim)

        tokens = Tokens(
            ids=left_padded(prompt.ids for prompt in prompts),
            positions=left_padded((prompt.positions for prompt in prompts), dim=1),
            is_media=left_padded(prompt.is_media for prompt in prompts),
            media=tuple(media for prompt in prompts for media in prompt.media),
        )
        mask = left_padded(torch.ones_like(prompt.ids) for prompt in prompts).to(policy.device)
        next_positions = torch.tensor([[prompt.next_position] for prompt in prompts], device=policy.device)
        self.positions = next_positions.expand(len(tokens.positions), -1, -1)  # [A, B, 1]
        config = policy.decoder.config
        room = max(request.max_new_tokens for request in own)
        self.cache = SharedKeys(config, mask, room) if policy.shares_prompts else DynamicCache(config=config)
        self.mask = None if policy.shares_prompts else mask  # shared keys know their padding
        self._routers = routers_of(policy.decoder) if any(request.routes for request in own) else []
        self._passes: list[tuple[Tensor, Tensor]] = []  # of each pass: the rollouts in it, and its routes [B, L, ...]
        self._prompt_rows = [(prompts.index(request.prompt), len(request.prompt)) for request in own]
        fan_out = torch.tensor([row for row, _ in self._prompt_rows], device=policy.device)
        self.rows = torch.arange(len(owners), device=policy.device)
        self.hidden = self._run(tokens, mask)[fan_out]
        self._select(fan_out)

    def advance(self, chosen: Tensor, keep: Tensor) -> None:
        """Feed each rollout its chosen token. Those that are not to be kept leave the batch."""
        if not keep.all():
            self._select(keep.nonzero()[:, 0])
            self.rows = self.rows[keep]
            chosen = chosen[keep]
        self.mask = None if self.mask is None else pad(self.mask, (0, 1), value=1)
        ids = chosen[:, None]
        self.hidden = self._run(Tokens(ids, self.positions, torch.zeros_like(ids, dtype=torch.bool), ()), self.mask)
        self.positions = self.positions + 1

    def routes(self) -> Sequence[Routes | None]:
        """The routes of every rollout, finished or not, if they were asked for."""
        if not self._passes:
            return [None] * len(self._prompt_rows)
        (rows, prefill), *steps = self._passes
        owners = torch.cat([rows[:0], *(running for running, _ in steps)]).cpu()
        decoded = torch.cat([prefill[:0, 0], *(routes[:, 0] for _, routes in steps)]).cpu()
        prompts = {row: prefill[row, -length:].to("cpu", copy=True) for row, length in set(self._prompt_rows)}
        return [Routes(prompts[row], decoded[owners == index]) for index, (row, _) in enumerate(self._prompt_rows)]

    def _select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask = None if self.mask is None else self.mask[rows]
        self.positions = self.positions[:, rows]

    def _run(self, tokens: Tokens, mask: Tensor | None) -> Tensor:
        self.policy.lockstep.begin_pass()
        arguments: Arguments = {"attention_mask": mask, "past_key_values": self.cache, "use_cache": True}
        if isinstance(self.cache, SharedKeys):
            arguments["shared_keys"] = self.cache
        run = partial(self.policy.hidden_states, tokens, reuse_features=True, **arguments)
        if not self._routers:
            return run()[:, -1]
        hidden, routes = with_routes(self._routers, run)
        self._passes.append((self.rows, routes.unflatten(0, tokens.ids.shape)))
        return hidden[:, -1]


def _has_own_cache(policy: Policy) -> bool:
    """MiniMax has a class of cache, and RecurrentGemma keeps its state inside its layers."""
    takes_default = getattr(policy.model, "_supports_default_dynamic_cache", lambda: True)
    return not takes_default() or hasattr(policy.decoder, "_setup_cache")


def _with_one_prompt_route(rollouts: list[Rollout]) -> list[Rollout]:
    """A group may have been decoded in several batches, each of which ran its prompt."""
    routes = sharing_prompt([rollout.routes for rollout in rollouts if rollout.routes])
    return [replace(rollout, routes=own) for rollout, own in zip(rollouts, routes, strict=True)] if routes else rollouts


def _uniforms(requests: Sequence[Request], places: Sequence[int], length: int) -> Tensor:
    """[B, length]: the random number for each token of each rollout, which is named by its request and place there.

    They are drawn ahead and on the host, so they are the same on every device and cost the decoding loop one look-up.
    """
    seeds = [(request.seed or 0) + place for request, place in zip(requests, places, strict=True)]
    return torch.from_numpy(numpy.stack([numpy.random.default_rng(seed).random(length) for seed in seeds]))


def _choose(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse-transform sampling: one random number per row, where `multinomial` draws one per token."""
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    # With right=True a token of probability 0 is never hit. The clamp only matters for NaN, which is reported later.
    chosen = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp(max=logprobs.shape[1] - 1)


def _batches(requests: Sequence[Request], budget: int, shares_keys: bool) -> Iterator[list[int]]:
    """Rollouts, named by their request, in batches whose prefill and cache both fit, each with one set of filters."""
    batch: list[int] = []
    prompts: set[Encoded] = set()  # of the batch
    askers: dict[Encoded, list[int]] = {}  # requests may have the same prompt, and its rollouts must be neighbours
    for owner, request in enumerate(requests):
        askers.setdefault(request.prompt, []).append(owner)
    for owner in chain.from_iterable(askers[prompt] for prompt in sorted(askers, key=len)):
        request = requests[owner]
        for _ in range(request.count):
            is_new = request.prompt not in prompts
            prefill = (len(prompts) + is_new) * len(request.prompt)
            rollouts = len(batch) + 1
            cached = (prefill if shares_keys else rollouts * len(request.prompt)) + rollouts * request.max_new_tokens
            is_full = cached > _CACHE_FACTOR * budget or rollouts > _MAX_ROLLOUTS
            differs = bool(batch) and requests[batch[-1]].filters != request.filters
            if batch and (is_full or differs or (is_new and prefill > budget)):
                yield batch
                batch = []
                prompts = set()
            batch.append(owner)
            prompts.add(request.prompt)
    if batch:
        yield batch
