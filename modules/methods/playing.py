"""One question with tools, outside any step: for `module.generate` and `omni chat`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.engine import Engine, Request
from omni.modules.engines.replies import ReplySettings
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.errors import require
from omni.modules.policy.policy import Policy
from omni.modules.rollout.episodes.alone import play_alone
from omni.modules.rollout.progress import Sampling
from omni.modules.types.episodes import Episode, Toolbox, Turn
from omni.modules.types.prompts import Message, Prompt, Score
from omni.modules.types.rollouts import Rollout


def prompt_with_tools(
    name: str, messages: Sequence[Message], toolbox: Toolbox, schemas: Sequence[Mapping[str, Any]]
) -> Prompt:
    """A conversation that is no row, as a prompt that can be played."""
    return Prompt(name, "", tuple(messages), "", _Ungraded(), template_kwargs={"tools": schemas}, toolbox=toolbox)


def play(
    encoder: Encoder,
    engine: Engine,
    prompt: Prompt,
    settings: ReplySettings,
    on_turn: Callable[[Turn], None] | None = None,
) -> Episode:
    """The episode of a prompt that has a toolbox. See `play_alone` for `on_turn`."""
    sampling = Sampling(
        count=1,
        temperature=settings.temperature,
        max_new_tokens=settings.max_new_tokens,
        filters=settings.filters,
        stop=settings.stop,
        max_turns=settings.max_turns,
    )
    episode = play_alone(encoder, engine, prompt, sampling, settings.seed, on_turn).episode
    assert episode is not None
    return episode


def last_turn(encoder: Encoder, prompt: Prompt, settings: ReplySettings, ranks: Ranks) -> str:
    """What the model writes last in the prompt's episode. A fault is an `OmniError`.

    All `ranks` that hold shards of the policy must ask. The first alone runs the tools, so each call is made once.
    """

    def lead() -> str:
        try:
            episode = play(encoder, engine, prompt, settings)
        finally:
            ranks.broadcast(False, source=0)
        require(episode.fault is None, str(episode.fault))
        return episode.turns[-1].text

    with ExitStack() as gathered:
        engine = _Leading(encoder.policy, ranks, gathered)
        return ranks.gather(lead if ranks.index == 0 else engine.follow)[0] or ""


class _Leading(Engine):
    """Samples on the first rank, while the others `follow` with the idle passes that sharded weights need.

    Between two turns, `gathered` keeps the weights whole that the encoder uses.
    """

    def __init__(self, policy: Policy, ranks: Ranks, gathered: ExitStack) -> None:
        self._policy = policy
        self._ranks = ranks
        self._gathered = gathered
        gathered.enter_context(outer_weights_gathered(policy))

    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        self._ranks.broadcast(True, source=0)
        return self._sample(requests, temperature, seed)

    def follow(self) -> None:
        while self._ranks.broadcast(False, source=0):
            self._sample([], temperature=1.0, seed=0)

    def _sample(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        self._gathered.close()
        rollouts = TorchEngine(self._policy).generate(requests, temperature, seed)
        self._gathered.enter_context(outer_weights_gathered(self._policy))
        return rollouts


class _Ungraded:
    """Stands for the rewards of a prompt that has none."""

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[Score]:
        return [Score(0.0) for _ in responses]
