"""Hands this rank's responses to the environments of their prompts."""

from collections.abc import Sequence

from omni.modules.types.prompts import Prompt, Score


def score_groups(prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[list[Score]]:
    """For each prompt, the scores of its responses."""
    return [prompt.environment.score(prompt, texts) for prompt, texts in zip(prompts, responses, strict=True)]
