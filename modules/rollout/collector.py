"""Fills a step: draw prompts, encode, generate, grade. Ranks share the work, and each ends up with every group."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from omni.modules.drawing import draw
from omni.modules.errors import require
from omni.modules.policy.encoding import Encoder
from omni.modules.ranks import Ranks
from omni.modules.rollout.engine import Engine, Request, check_rollouts
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types import Encoded, Group, Prompt, Rollout, Step

log = logging.getLogger(__name__)


class Collector:
    def __init__(self, encoder: Encoder, engine: Engine, settings: RolloutSettings, ranks: Ranks) -> None:
        self.encoder, self.engine, self.settings, self.ranks = encoder, engine, settings, ranks

    def fill(self, step: Step, group_size: int, temperature: float, seed: int, policy_version: int) -> None:
        with step.timed("encode"):
            drawn = draw(step, step.size, self._encode, self.encoder.context_length, self.ranks)
        with step.timed("generate"):
            team_seed = (seed + self.ranks.index // self.engine.team_size) % 2**32
            requests = [Request(encoded, group_size, self._room(encoded)) for _, encoded in drawn]
            results = self.ranks.map(
                lambda own: self._generate(own, temperature, team_seed), requests, self.engine.team_size
            )
        with step.timed("grade"):
            groups = [Group(*pair, tuple(rollouts)) for pair, rollouts in zip(drawn, results, strict=True)]
            graded = self.ranks.map(lambda own: [self._grade(group, policy_version) for group in own], groups)
            step.groups = [replace(group, rollouts=rollouts) for group, rollouts in zip(groups, graded, strict=True)]
        self._check_graders(step.groups)

    def _encode(self, prompt: Prompt) -> Encoded | None:
        return self.encoder.encode(prompt.messages, prompt.template_kwargs)

    def _room(self, prompt: Encoded) -> int:
        return min(self.settings.max_new_tokens, self.encoder.context_length - len(prompt))

    def _generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        results = self.engine.generate(requests, temperature, seed)  # even for none: a sharded model needs all ranks
        for request, rollouts in zip(requests, results, strict=True):
            check_rollouts(request, rollouts)
        return results

    def _grade(self, group: Group, policy_version: int) -> tuple[Rollout, ...]:
        opened = opened_tag(group.encoded.text)
        decode = self.encoder.family.tokenizer.decode
        texts = [
            opened + decode(r.ids if r.truncated else r.ids[:-1], skip_special_tokens=True) for r in group.rollouts
        ]
        scores = group.prompt.environment.score(group.prompt, texts)
        return tuple(
            replace(rollout, text=text, score=score, policy_version=policy_version)
            for rollout, text, score in zip(group.rollouts, texts, scores, strict=True)
        )

    def _check_graders(self, groups: Sequence[Group]) -> None:
        scores = [(group.prompt.id, rollout.score) for group in groups for rollout in group.rollouts]
        failures = [f"{name}: {score.error}" for name, score in scores if score.error]
        if not failures:
            return
        summary = f"Grading failed for {len(failures)} of {len(scores)} rollouts, first at {failures[0]}"
        require(2 * len(failures) <= len(scores), f"{summary}\nMend the reward function or the rows' answers.")
        if self.ranks.index == 0:
            log.warning("%s. They score 0 and are not trained on.", summary)


def opened_tag(prompt: str) -> str:
    """A tag with which the chat template ends the prompt, such as <think>. It counts as part of the response."""
    match = re.search(r"(<\w+>)\s*\Z", prompt)
    return match[1] if match else ""
