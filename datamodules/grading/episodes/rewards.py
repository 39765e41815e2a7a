"""The rewards that are read from an episode's record: `environment` and `tool_use`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy

from omni.datamodules.grading.episodes.transcript import is_move
from omni.datamodules.grading.grader import PendingScores, Task
from omni.datamodules.grading.results import BareScore, as_score, failure
from omni.modules.types.episodes import Episode
from omni.modules.types.prompts import Score

ENVIRONMENT = "environment"
TOOL_USE = "tool_use"


def environment(episode: Episode) -> Score:
    """The sum of the turns' rewards and of the environment's verdict, which also says whether it is correct."""
    verdict = episode.verdict
    if verdict is not None and verdict.error is not None:
        return failure(f"got no verdict: {verdict.error}")
    rewards = [turn.reward for turn in episode.turns if turn.reward is not None]
    if verdict is None and not rewards:
        return _unrewarded(episode)
    parts = {"turns": sum(rewards)} if rewards else {}
    judge = _outcome_of_game(episode) if rewards else Score(0.0)
    if verdict is None:
        return replace(judge, reward=sum(rewards), parts=parts)
    judge = judge if verdict.correct is None else verdict
    return replace(
        verdict,
        reward=sum(rewards) + verdict.reward,
        correct=judge.correct,
        is_partial=judge.is_partial,
        parts={**verdict.parts, **parts, "verdict": verdict.reward},
    )


def as_verdict(value: Any, episode: Episode) -> Score:
    """The score for what `get_reward` returned. A bare number below 1 may only shape, and leaves a game its outcome."""
    if isinstance(value, bool | numpy.bool_):
        return Score(float(value), bool(value))
    score = as_score(value)
    is_played = any(is_move(turn) and turn.reward is not None for turn in episode.turns)
    if isinstance(score, BareScore) and not score.correct and is_played:
        return replace(score, correct=None, is_partial=False)
    return score


def tool_use(episode: Episode) -> Score:
    """1 if a call was answered without an error. `WeightedRewards` pays it only for a correct response."""
    return Score(float(any(turn.calls > turn.mistakes and not is_move(turn) for turn in episode.turns)))


OF_EPISODES: dict[str, Callable[[Episode], Score]] = {ENVIRONMENT: environment, TOOL_USE: tool_use}


@dataclass(frozen=True)
class EpisodeGrader:
    """Grades with one of the functions above, in the trainer's process."""

    function: Callable[[Episode], Score]

    def start(self, task: Task, responses: Sequence[str], cleanup: ExitStack) -> PendingScores:
        episodes = task.episodes
        if episodes is None:
            remedy = "Set data.tools or data.environment, or remove the reward"
            refusal = failure(f"grades episodes, and this response was not played as one. {remedy}")
            return lambda: [refusal] * len(responses)
        return lambda: list(map(self.function, episodes))


def _outcome_of_game(episode: Episode) -> Score:
    """A game is won if it ends with a reward of 1 or more. Earlier rewards may only shape, so they have no say."""
    if episode.ending == "answer":  # nothing was played to an end
        return Score(0.0)
    if episode.ending != "environment":
        return Score(0.0, False)
    return as_score(episode.turns[-1].reward or 0.0)


def _unrewarded(episode: Episode) -> Score:
    is_cut_off = episode.ending in ("max_tokens", "context")
    whole_turns = episode.turns[:-1] if is_cut_off else episode.turns
    if (is_cut_off or episode.ending == "max_turns") and not any(map(is_move, whole_turns)):  # it never made a move
        return Score(0.0, False)
    return failure(
        f"got neither a reward for a turn nor a verdict, in an episode that ended by `{episode.ending}`. "
        "Let the environment give 0, and not None, for what earns nothing"
    )
