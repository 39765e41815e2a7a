"""One episode outside any step and without other ranks: for `module.generate` and `omni chat`."""

from collections.abc import Callable
from dataclasses import replace

from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.engine import Engine, check_rollouts
from omni.modules.errors import OmniError
from omni.modules.rollout.episodes.group import EpisodeGroup
from omni.modules.rollout.progress import Sampling
from omni.modules.types.episodes import Turn
from omni.modules.types.prompts import Prompt
from omni.modules.types.rollouts import Group, Rollout


def play_alone(
    encoder: Encoder,
    engine: Engine,
    prompt: Prompt,
    sampling: Sampling,
    seed: int,
    on_turn: Callable[[Turn], None] | None = None,
) -> Rollout:
    """An ungraded episode of a prompt that has a toolbox. `on_turn` gets each turn as soon as it has its results."""
    encoded = encoder.encode(prompt.messages, prompt.template_kwargs)
    if encoded is None:
        raise OmniError(
            f"it fills the context of {encoder.context_length} tokens. Shorten it, or raise "
            "model.policy.context_length."
        )
    group = EpisodeGroup(encoder, Group(prompt, encoded, ()), replace(sampling, count=1), seed, position=0)
    try:
        group.open(group.start_resets()())
        while request := group.requests().get(0):
            (samples,) = engine.generate([request], sampling.temperature, seed)
            check_rollouts(request, samples)
            group.append_results(group.start_steps({0: samples})())
            if on_turn:
                on_turn(group.players[0].turns[-1])
        return group.start_verdicts()().rollouts[0]
    finally:
        group.start_closing()()
