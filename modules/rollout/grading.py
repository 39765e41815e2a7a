"""Hands this rank's responses to the environments of their prompts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Protocol, runtime_checkable

from omni.modules.types.prompts import Prompt, Score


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
