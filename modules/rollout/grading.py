"""Hands this rank's responses to the environments of their prompts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Protocol, runtime_checkable

from omni.modules.policy.policy import Policy
from omni.modules.types.episodes import Session
from omni.modules.types.prompts import Prompt, SampledTexts, Score, TrainerState
from omni.modules.types.rollouts import Group, Rollout


@runtime_checkable
class ScoresInBackground(Protocol):
    """An environment that can work on several groups at once. Any other gets one `score` call after another."""

    def start_scoring(self, prompt: Prompt, responses: Sequence[str], cleanup: ExitStack) -> Callable[[], list[Score]]:
        """Returns at once, with a function that waits for the scores. `cleanup` cancels what is still running."""


def score_groups(prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[list[Score]]:
    """For each prompt, the scores of its responses.

    All groups are started before any is waited for. What cannot run in the background runs in this thread, in order.
    """
    with ExitStack() as cleanup:
        pending = [start_scoring(prompt, texts, cleanup) for prompt, texts in zip(prompts, responses, strict=True)]
        return [wait() for wait in pending]


def start_scoring(prompt: Prompt, texts: Sequence[str], cleanup: ExitStack) -> Callable[[], list[Score]]:
    """Begin what can run in the background. Returns a function that does the rest, and gives the scores."""
    if isinstance(prompt.environment, ScoresInBackground):
        return prompt.environment.start_scoring(prompt, texts, cleanup)
    return partial(prompt.environment.score, prompt, texts)


class Grading(ExitStack):
    """The groups of one draw that this rank grades. Leaving its block cancels whatever is still running."""

    def __init__(self, state: TrainerState) -> None:
        super().__init__()
        self._state = state
        self._started: dict[int, tuple[Group, Callable[[], tuple[Rollout, ...]]]] = {}

    def start(self, place: int, group: Group, sessions: Sequence[Session] | None = None) -> None:
        """Begin with a group whose rollouts have their texts. Episodes come with their `sessions`."""
        self._started[place] = (group, _start_grading(group, self._state, sessions, self))

    def wait(self) -> dict[int, Group]:
        """The groups with their scores, by their place in the draw."""
        return {place: replace(group, rollouts=wait()) for place, (group, wait) in sorted(self._started.items())}


def _start_grading(
    group: Group, state: TrainerState, sessions: Sequence[Session] | None, cleanup: ExitStack
) -> Callable[[], tuple[Rollout, ...]]:
    """An episode with a fault is not graded, and has that fault as its score's error."""
    faults = [rollout.episode.fault if rollout.episode else None for rollout in group.rollouts]
    sound = [number for number, fault in enumerate(faults) if fault is None]
    rollouts = [group.rollouts[number] for number in sound]
    texts = SampledTexts(
        [rollout.text for rollout in rollouts],
        [rollout.ids.tolist() for rollout in rollouts],
        state,
        episodes=[rollout.episode for rollout in rollouts if rollout.episode] or None,
        sessions=sessions and [sessions[number] for number in sound],
    )
    pending = start_scoring(group.prompt, texts, cleanup) if rollouts else lambda: []

    def graded() -> tuple[Rollout, ...]:
        scores = dict(zip(rollouts, pending(), strict=True))
        return tuple(
            replace(rollout, score=scores[rollout] if fault is None else Score(0.0, error=fault))
            for rollout, fault in zip(group.rollouts, faults, strict=True)
        )

    return graded


def response_text(policy: Policy, before: str, rollout: Rollout, stop: Sequence[str]) -> str:
    """One sampled turn as graders read it. `before` is the text that it continues, which may have opened a tag."""
    ends_in_stop_string = stop and int(rollout.ids[-1]) not in policy.stop_ids
    without_stop_token = rollout.ids if rollout.truncated or ends_in_stop_string else rollout.ids[:-1]
    return policy.family.response_text(without_stop_token.tolist(), before)
