"""What the trainer asks of a generation engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from omni.modules.errors import require
from omni.modules.types.rollouts import Encoded, Rollout


@dataclass(frozen=True)
class Request:
    prompt: Encoded
    count: int
    max_new_tokens: int
    routes: bool = False  # return each rollout's routes too


class Engine(Protocol):
    team_size: int  # neighbouring ranks that must submit the same requests

    def refit(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up, and take these weights: all of `Policy.engine_weights()`."""

    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        """`count` rollouts per request. Temperature 0 is greedy."""

    def sleep(self) -> bool:
        """Leave the device to the trainer. True if the weights are gone, so that a refit must come next."""

    def close(self) -> None: ...


def check_rollouts(request: Request, rollouts: Sequence[Rollout]) -> None:
    """An engine's fault must never be graded as a wrong answer."""
    advice = "This is a fault of the engine: try --model.engine torch, and report it."
    require(len(rollouts) == request.count, f"Asked for {request.count} rollouts but got {len(rollouts)}. {advice}")
    for rollout in rollouts:
        tokens = len(rollout.ids)
        require(
            tokens == len(rollout.logprobs),
            f"A rollout has {tokens} tokens but {len(rollout.logprobs)} log-probs. {advice}",
        )
        require(
            1 <= tokens <= request.max_new_tokens,
            f"A rollout has {tokens} tokens where 1 to {request.max_new_tokens} were allowed. {advice}",
        )
        require(
            rollout.logprobs.isfinite().all(),
            "The engine returned log-probs that are not finite, so the weights have probably diverged. "
            "Resume from an earlier checkpoint with a lower model.optimizer.learning_rate.",
        )
        if request.routes:
            lengths = rollout.routes and (len(rollout.routes.prompt), len(rollout.routes.response))
            require(
                lengths == (len(request.prompt), tokens - 1),
                f"model.rollout.routing_replay needs the routes of every input token, and some are missing. {advice}",
            )
