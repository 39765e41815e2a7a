"""Plain replies from a policy, outside any step: for `module.generate` and `omni chat`."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import torch

from omni.modules.distributed.seeds import request_seed
from omni.modules.engines.engine import Request, check_rollouts
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.errors import require
from omni.modules.policy.policy import Policy
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.settings.sampling import NO_FILTERS, Filters, stop_strings
from omni.modules.types.rollouts import Encoded, Rollout


@dataclass(frozen=True)
class ReplySettings:
    """How a reply is sampled."""

    max_new_tokens: int
    temperature: float
    filters: Filters
    stop: tuple[str, ...]
    seed: int
    max_turns: int = RolloutSettings.max_turns  # of a reply that may call tools

    @classmethod
    def choose(
        cls,
        run: RolloutSettings,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        max_turns: int | None = None,
    ) -> "ReplySettings":
        """What the user asks for, and for the rest what the run's validation uses. Without a seed, a new one."""
        given = {"top_p": top_p, "top_k": top_k, "min_p": min_p}
        for name, value in (
            given | {"temperature": temperature, "max_new_tokens": max_new_tokens, "seed": seed}
        ).items():
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            require(value is None or is_number, f"{name} is {value!r}, a {type(value).__name__}. Give a number.")
        asked = replace(NO_FILTERS, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
        asked.check()
        if temperature is None:
            # Whoever asks for a filter wants to sample, even if validation is greedy.
            is_unset = run.val_temperature is None or (run.val_temperature == 0 and asked.in_use)
            temperature = run.temperature if is_unset else run.val_temperature or 0.0
        require(
            temperature == 0 or 0.01 <= temperature < math.inf,
            f"temperature is {temperature}; it must be at least 0.01, or 0 for the likeliest tokens.",
        )
        require(
            temperature or not asked.in_use,
            f"temperature is 0, which always takes the likeliest token, so {' and '.join(asked.in_use)} would have no "
            "effect. Set it above 0, or leave that out.",
        )
        inherited = {name: value for name, value in run.val_filters.in_use.items() if given[name] is None}
        limit = run.max_new_tokens if max_new_tokens is None else max_new_tokens
        require(isinstance(limit, int) and limit >= 1, f"max_new_tokens is {limit}; it must be a whole number from 1.")
        turns = run.max_turns if max_turns is None else max_turns
        require(type(turns) is int and turns >= 1, f"max_turns is {turns!r}; it must be a whole number from 1.")
        require(seed is None or (isinstance(seed, int) and seed >= 0), f"seed is {seed}; give a whole number from 0.")
        return cls(
            limit,
            temperature,
            replace(asked, **inherited) if temperature else NO_FILTERS,  # type: ignore[arg-type]
            run.stop_strings if stop is None else stop_strings(stop, "stop"),
            secrets.randbits(62) if seed is None else seed,  # not from a generator that training uses
            turns,
        )


@torch.no_grad()
def sample_replies(
    policy: Policy,
    prompts: Sequence[Encoded],
    settings: ReplySettings,
    on_tokens: Callable[[list[int]], None] | None = None,
) -> list[Rollout]:
    """One rollout for each prompt, with its text as a reward would read it. See `TorchEngine` for `on_tokens`."""
    requests = [
        Request(
            prompt,
            count=1,
            max_new_tokens=min(settings.max_new_tokens, policy.settings.context_length - len(prompt)),
            seed=request_seed(settings.seed, index),
            filters=settings.filters,
            stop=settings.stop,
        )
        for index, prompt in enumerate(prompts)
    ]
    results = TorchEngine(policy, on_tokens).generate(requests, settings.temperature, settings.seed)
    replies = []
    for request, rollouts in zip(requests, results, strict=True):
        check_rollouts(request, rollouts)
        replies.append(replace(rollouts[0], text=reply_text(policy, request.prompt, rollouts[0].ids.tolist())))
    return replies


def reply_text(policy: Policy, prompt: Encoded, ids: Sequence[int]) -> str:
    """A reply, or its start, without the token that ends the turn."""
    return policy.family.response_text([token for token in ids if token not in policy.stop_ids], prompt.text)
