"""A request as one of vLLM's routes takes it, and its reply as rollouts. Text is never tokenised again."""

import base64
import io
import math
from dataclasses import asdict
from typing import Any

import torch

from omni.modules.engines import placed_media
from omni.modules.engines.engine import Request, check_rollouts
from omni.modules.engines.server.client import ServerLost
from omni.modules.errors import require
from omni.modules.policy.policy import Policy
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Encoded, Rollout

_BAN = -100  # the lowest logit bias that the completions route takes
_TOKEN_ROUTE = "inference/v1/generate"  # the only one that takes positions beside features


def completion_body(policy: Policy, request: Request, temperature: float) -> Arguments:
    """The JSON that asks a server for the rollouts of one request."""
    prompt = request.prompt
    sampling = {
        "n": request.count,
        "max_tokens": request.max_new_tokens,
        "temperature": temperature,
        **asdict(request.filters),
        "stop": list(request.stop),
        "skip_special_tokens": False,  # a stop string may hold some
        "spaces_between_special_tokens": False,
        "seed": request.seed,
        "logit_bias": dict.fromkeys(map(str, policy.banned_ids), _BAN) or None,
        "stop_token_ids": policy.stop_ids,
        "ignore_eos": True,  # `stop_ids` is the whole list, as for the torch engine
        "logprobs": 0,
    }
    if prompt.media and policy.family.engine_takes_positions:
        placed = {"token_ids": prompt.ids.tolist(), "features": placed_media.route_features(policy.family, prompt)}
        return placed | {"sampling_params": sampling, "return_token_ids": True}
    # The completions route takes no ids together with features, so a prompt with media is embedded whole.
    given = {"prompt_embeds": _embedded(policy, prompt)} if prompt.media else {"prompt": prompt.ids.tolist()}
    return given | sampling | {"return_token_ids": True, "return_tokens_as_token_ids": True}


def route_of(body: Arguments) -> str:
    """Where a server takes that JSON."""
    return _TOKEN_ROUTE if "token_ids" in body else "v1/completions"


def read_rollouts(request: Request, reply: Any, url: str) -> list[Rollout]:
    """The rollouts in a server's reply, which must be for the prompt that was sent."""
    by_token_route = "prompt_token_ids" in reply
    is_embedded = request.prompt.media and not by_token_route
    rollouts = []
    for choice in reply["choices"]:
        if choice["finish_reason"] not in ("stop", "length"):
            raise ServerLost(f"{url} ended a rollout with `{choice['finish_reason']}`")
        seen = (reply if by_token_route else choice)["prompt_token_ids"]  # zeros, for embeddings
        require(
            len(seen) == len(request.prompt) and (is_embedded or seen == request.prompt.ids.tolist()),
            f"{url} built another prompt ({len(seen)} tokens) than the trainer ({len(request.prompt)} tokens). "
            "Start it with `omni serve` and the run's own configuration.",
        )
        ids = torch.tensor(choice["token_ids"])
        logprobs = torch.tensor(_logprobs(choice["logprobs"]))
        rollouts.append(Rollout(ids, logprobs, truncated=choice["finish_reason"] == "length"))
    check_rollouts(request, rollouts)
    return rollouts


def _logprobs(given: Arguments) -> list[float]:
    if "token_logprobs" in given:
        return given["token_logprobs"]
    # The token route writes a finite number without a rank in place of NaN.
    return [token["logprob"] if token["rank"] else math.nan for token in given["content"]]


def _embedded(policy: Policy, prompt: Encoded) -> str:
    embeddings = policy.decoder.get_input_embeddings()(prompt.ids.to(policy.device)).to("cpu", policy.compute_dtype)
    features = [media.features for media in prompt.media if media.features is not None]
    embeddings[prompt.is_media] = torch.cat(features).to(embeddings.dtype)
    stored = io.BytesIO()
    torch.save(embeddings.detach(), stored)
    return base64.b64encode(stored.getbuffer()).decode()
