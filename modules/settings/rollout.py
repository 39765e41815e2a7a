"""How rollouts are made."""

from dataclasses import dataclass, field
from typing import Any, Literal

from omni.modules.errors import require
from omni.modules.settings.bounds import at_least

EngineName = Literal["auto", "vllm", "torch", "server"]
DynamicSampling = Literal["reward", "correctness"]
RouteSource = Literal["engine", "old_policy"]

HEALTHY_PROB_ERROR = 1.05  # a healthy run's `token_mult_prob_error` stays below this, in bf16 too


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """How responses are sampled."""

    group_size: int = 8
    """Rollouts per training prompt."""
    max_new_tokens: int = 1024
    """Limit on a response. A long prompt lowers it to the context that is left."""
    temperature: float = 1.0
    """Sampling temperature. The trainer's log-probs use it too."""
    top_p: float = 1.0
    """Must be 1: a cut distribution would skew every probability ratio."""
    val_temperature: float | None = None
    """Temperature for validation; 0 is greedy. Unset, it equals `temperature`."""
    dynamic_sampling: DynamicSampling | None = None
    """Train only on groups whose rollouts differ in this, and draw more prompts until the step is full."""
    max_draws: int = 10
    """Limit on a step's draws under dynamic sampling. If it is still short, it trains on the groups that it has."""
    routing_replay: RouteSource | None = None
    """With experts: updates use those that the engine chose, or that the trainer chose before the step's first."""
    max_age: int = 0
    """Above 0, servers generate while the trainer works, and rollouts may come from weights this many steps old."""
    carry_over: float = 0.0
    """Above 0, this many further prompts are sampled for each of a step's. A step ends once it has enough finished
    groups, and the unfinished rollouts go on in the next, under its weights."""
    max_carried_steps: int = 3
    """With `carry_over`, every group is trained on at most this many steps after it was begun."""

    def __post_init__(self) -> None:
        at_least(2, "rollout", group_size=self.group_size)
        at_least(1, "rollout", max_new_tokens=self.max_new_tokens, max_draws=self.max_draws)
        at_least(0.01, "rollout", temperature=self.temperature)
        at_least(0, "rollout", val_temperature=self.val_temperature, max_age=self.max_age)
        at_least(0, "rollout", carry_over=self.carry_over)
        at_least(1, "rollout", max_carried_steps=self.max_carried_steps)
        require(
            self.carry_over <= self.max_carried_steps,
            f"model.rollout.carry_over is {self.carry_over}, and so many groups cannot be trained on within the "
            f"{self.max_carried_steps} steps of max_carried_steps. Lower the first, or raise the second.",
        )
        require(
            self.top_p == 1,
            f"model.rollout.top_p is {self.top_p}, but the engine would then sample from another distribution than "
            "the trainer scores. Set it to 1 and lower model.rollout.temperature instead.",
        )

    def token_limit(self, prompt_length: int, context_length: int) -> int:
        return min(self.max_new_tokens, context_length - prompt_length)


@dataclass(frozen=True, kw_only=True)
class VLLMSettings:
    """vLLM, in the trainer's processes or as a server."""

    tensor_parallel_size: int = 1
    """GPUs that share one copy of the model."""
    gpu_memory_utilization: float | None = None
    """Share of each GPU that the engine holds while it is awake. Unset, the `omni` command gives it what the trainer
    leaves; a server, or an engine under your own `Trainer`, takes half."""
    enforce_eager: bool = True
    """Decode without CUDA graphs. If they are on and turn out wrong, the run goes on without them."""
    prefix_caching: bool = True
    """Run a prompt once for all its rollouts. `routing_replay: engine` turns it on."""
    engine_kwargs: dict[str, Any] = field(default_factory=dict)
    """Further arguments for `vllm.LLM`."""

    def __post_init__(self) -> None:
        at_least(1, "vllm", tensor_parallel_size=self.tensor_parallel_size)
        require(0 < self.gpu_share <= 1, "model.vllm.gpu_memory_utilization must lie between 0 and 1.")

    @property
    def gpu_share(self) -> float:
        """`gpu_memory_utilization`, as the number that vLLM is given."""
        return 0.5 if self.gpu_memory_utilization is None else self.gpu_memory_utilization


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The servers of `engine: server`, which `omni serve` starts."""

    urls: list[str] = field(default_factory=lambda: ["http://127.0.0.1:8000"])
    """Their addresses."""
    nodes: int = 0
    """Further nodes on which `omni slurm` starts servers. It then sets `urls` itself."""
    weight_transfer: Literal["auto", "nccl", "folder"] = "auto"
    """`folder` goes through the run folder, which the servers must see. `auto` is `nccl` where all have GPUs."""
    in_flight_updates: bool = False
    """Refit without waiting for running rollouts, which then go on under the new weights."""
    start_timeout: float = 1200
    """Seconds to wait for a server to start or to come back. Then the run saves and stops."""
    request_timeout: float = 3600
    """Seconds that one prompt's rollouts, or a refit, may take."""

    def __post_init__(self) -> None:
        at_least(0, "server", nodes=self.nodes, start_timeout=self.start_timeout)
        at_least(1, "server", request_timeout=self.request_timeout)
        require(
            self.urls and all(url.startswith(("http://", "https://")) for url in self.urls),
            f"model.server.urls is {self.urls}. Give a list such as [http://127.0.0.1:8000].",
        )


@dataclass(frozen=True, kw_only=True)
class GuardSettings:
    """When a run stops because engine and trainer disagree."""

    max_prob_error: float | None = 1.25
    """A step disagrees if most rollouts have a mean exp|trainer - engine log-prob| above this. Null: never stop."""
    patience: int = 3
    """Disagreeing steps in a row that stop the run. With vLLM, the first step must agree before it updates."""

    def __post_init__(self) -> None:
        at_least(1, "guard", max_prob_error=self.max_prob_error, patience=self.patience)
