"""What the trainer asks of a generation engine. This is the whole contract: no caller knows which engine it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from omni.modules.distributed.seeds import request_seed
from omni.modules.errors import require
from omni.modules.settings.sampling import NO_FILTERS, Filters
from omni.modules.types.rollouts import Encoded, Rollout

Collect = Callable[[], list[list[Rollout]]]  # waits for submitted requests, and returns the rollouts of each


@dataclass(frozen=True)
class Request:
    """Asks for several rollouts of one prompt."""

    prompt: Encoded
    count: int
    max_new_tokens: int
    routes: bool = False  # return each rollout's routes too
    # An engine may call this as soon as all these rollouts are finished, so that they are graded while it goes on.
    # If it returns True, the caller has enough: other rollouts may end with their next token, as `truncated`.
    on_done: Callable[[Sequence[Rollout]], bool] | None = None
    # Rollout i takes its random numbers from `seed + i` alone, as in vLLM. Without one, see `with_seeds`.
    seed: int | None = None
    filters: Filters = NO_FILTERS  # only for an engine that `applies_filters`, and never in training
    # A rollout should end with the token that completes one of these texts, as `stopping.py` finds it, and is then not
    # `truncated`. An engine may run past that token, which only costs time: the collector cuts off the rest.
    stop: tuple[str, ...] = ()
    begun: int = 0  # this many of the prompt's last tokens are the start of a response that is now continued
    affinity: int | None = None  # requests with the same number continue one prompt, and should meet the same cache

    @property
    def begun_ids(self) -> list[int]:
        """The response so far, in which a stop string may have started."""
        return self.prompt.ids[len(self.prompt) - self.begun :].tolist()


class Engine(ABC):
    """Samples rollouts from the policy that it was made for. Only `generate` must be written.

    Every rank calls every method, in the same order, so they may hold collectives. A step goes:

        engine.refit()                                       # only if the weights are stale or gone
        collect = engine.submit(requests, temperature, seed)
        rollouts = collect()
        engine.sleep()
    """

    parallel_size = 1  # this many neighbouring ranks form one engine, and are given the same requests
    runs_the_policy = True  # False if it has weights of its own, so that the policy's may leave the GPU meanwhile
    is_remote = False  # True if it needs none of the trainer's GPUs. Only the first rank then gives it requests.
    applies_filters = False  # True if it follows `Request.filters`. Else a run that sets any is refused.

    @abstractmethod
    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        """`count` rollouts for each request, of which there may be none. Temperature 0 is greedy.

        Log-probs are those of the distribution that was sampled: without `Policy.banned_ids`, at the temperature,
        and after the request's filters.

        Seed each rollout from its request's own seed, so that it does not depend on what is sampled beside it. In a
        run every request has one. `seed` is for those that have none, and for an engine with a single generator.
        """

    def submit(self, requests: Sequence[Request], temperature: float, seed: int) -> Collect:
        """`generate` in two halves. An engine with devices of its own begins at once; others wait to be collected."""
        return partial(self.generate, requests, temperature, seed)

    def refit(self) -> None:
        """Wake up if asleep, and take the policy's current weights from `Policy.engine_weights()`."""

    def sleep(self) -> bool:
        """Leave the device to the trainer. True if the weights are gone, so that a refit must come next."""
        return False

    def can_fall_back(self) -> bool:
        """Whether it uses a fast path that `fall_back` can leave, such as CUDA graphs."""
        return False

    def fall_back(self) -> None:
        """Leave that fast path for good, because its rollouts disagree with the trainer. A refit comes next."""

    def expect_load(self, prompts_at_once: int) -> None:
        """Called before the first training step, so that an engine can warn of hardware that would stand idle."""

    def take_idle_seconds(self) -> float | None:
        """How long it had nothing to do since the last call. None if it only works while the trainer waits."""
        return None

    def close(self) -> None:
        """Release all that it holds. This is also called after an error, and must not wait for other ranks."""


def with_seeds(requests: Sequence[Request], seed: int) -> list[Request]:
    """The requests, each with a seed. One that has none gets it from `seed` and its place among them."""
    return [
        replace(request, seed=request_seed(seed, index)) if request.seed is None else request
        for index, request in enumerate(requests)
    ]


def check_filters(engine: Engine, filters: Filters) -> None:
    """Refuse an engine that would sample as if these filters were not set."""
    require(
        engine.applies_filters or not filters.in_use,
        f"{type(engine).__name__} does not say that it applies {' and '.join(filters.in_use)}. Make it follow "
        "`Request.filters`, or pass its requests on to an engine that does, and set `applies_filters = True` on it. "
        "Or validate without filters.",
    )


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
