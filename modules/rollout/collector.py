"""Fills a step: draw prompts, encode, generate, grade. Ranks share the work, and each ends up with every group."""

import logging
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from omni.modules.algorithm.shaping import is_informative
from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.distributed.ranks import Ranks
from omni.modules.distributed.seeds import derived_seed
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.prompts import draw
from omni.modules.engines.engine import Engine, Request, check_rollouts
from omni.modules.errors import require
from omni.modules.rollout.grading import score_groups
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types.prompts import Prompt, Score
from omni.modules.types.rollouts import Encoded, Group, Rollout, Step

log = logging.getLogger(__name__)

_JUDGED_ROLLOUTS = 256

Drawn = list[tuple[Prompt, Encoded]]


class Collector:
    def __init__(self, encoder: Encoder, engine: Engine, settings: RolloutSettings, ranks: Ranks) -> None:
        self.encoder, self.engine, self.settings, self.ranks = encoder, engine, settings, ranks
        self._latest_failed: dict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_JUDGED_ROLLOUTS))

    def fill(
        self, step: Step, group_size: int, temperature: float, seed: int, policy_version: int, routes: bool = False
    ) -> None:
        """Add one draw of `step.size` groups to the step."""
        drawn = self.draw(step)
        with step.timed("generate"):
            team_seed = (seed + self.ranks.index // self.engine.team_size) % 2**32
            requests = self.requests(drawn, group_size, routes)
            results = self.ranks.map(
                lambda own: self._generate(own, temperature, team_seed), requests, self.engine.team_size
            )
        self.grade(step, drawn, results, policy_version)

    def draw(self, step: Step) -> Drawn:
        with step.timed("encode"), outer_weights_gathered(self.encoder.policy):
            return draw(step, step.size, self._encode, self.encoder.context_length, self.ranks)

    def requests(self, drawn: Drawn, group_size: int, routes: bool = False) -> list[Request]:
        return [Request(encoded, group_size, self._room(encoded), routes) for _, encoded in drawn]

    def grade(self, step: Step, drawn: Drawn, results: Sequence[Sequence[Rollout]], policy_version: int) -> None:
        with step.timed("grade"):
            groups = [Group(*pair, tuple(rollouts)) for pair, rollouts in zip(drawn, results, strict=True)]
            grades = self.ranks.map(self._grade, groups)
            groups = [_graded(*pair, policy_version) for pair in zip(groups, grades, strict=True)]
        self._check_graders(groups)
        step.groups += groups

    def fill_for_training(self, step: Step, seed: int, policy_version: int) -> None:
        """Under dynamic sampling, draws until enough groups are informative. The step keeps the others too."""
        settings, key = self.settings, self.settings.dynamic_sampling
        routes = settings.routing_replay == "engine"
        self.fill(step, settings.group_size, settings.temperature, seed, policy_version, routes)
        if key is None:
            return
        draws = 1
        while draws < settings.max_draws and sum(is_informative(group, key) for group in step.groups) < step.size:
            self.fill(
                step, settings.group_size, settings.temperature, derived_seed(seed, draws), policy_version, routes
            )
            # The first group stays whole: a step with nothing to train on measures agreement on it.
            step.groups[1:] = [
                group if is_informative(group, key) else _for_reports(group) for group in step.groups[1:]
            ]
            draws += 1
        step.metrics["draws"] = float(draws)

    def _encode(self, prompt: Prompt) -> Encoded | None:
        return self.encoder.encode(prompt.messages, prompt.template_kwargs)

    def _room(self, prompt: Encoded) -> int:
        return self.settings.token_limit(len(prompt), self.encoder.context_length)

    def _generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        results = self.engine.generate(requests, temperature, seed)  # even for none: a sharded model needs all ranks
        for request, rollouts in zip(requests, results, strict=True):
            check_rollouts(request, rollouts)
        return results

    def _grade(self, groups: Sequence[Group]) -> list[list[tuple[str, Score]]]:
        texts = [self._texts(group) for group in groups]
        scores = score_groups([group.prompt for group in groups], texts)
        return [list(zip(*pair, strict=True)) for pair in zip(texts, scores, strict=True)]

    def _texts(self, group: Group) -> list[str]:
        opened = opened_tag(group.encoded.text)
        decode = self.encoder.family.response_text
        return [opened + decode((r.ids if r.truncated else r.ids[:-1]).tolist()) for r in group.rollouts]

    def _check_graders(self, groups: Sequence[Group]) -> None:
        scores = [(group.prompt, rollout.score) for group in groups for rollout in group.rollouts]
        for prompt, score in scores:
            self._latest_failed[prompt.source].append(score.error is not None)
        failures = [f"{prompt.id}: {score.error}" for prompt, score in scores if score.error]
        if not failures:
            return
        summary = f"Grading failed for {len(failures)} of {len(scores)} rollouts, first at {failures[0]}"
        remedy = "Mend the reward function or the rows' answers."
        require(2 * len(failures) <= len(scores), f"{summary}\n{remedy}")
        for name, failed in self._latest_failed.items():  # in a mixture, the others would hide a broken one
            require(
                2 * sum(failed) <= _JUDGED_ROLLOUTS,
                f"{summary}\nIt has failed for most of the last {_JUDGED_ROLLOUTS} rollouts of `{name}`. {remedy}",
            )
        if self.ranks.index == 0:
            log.warning("%s. They are left out of training and of the mean reward.", summary)


def _graded(group: Group, grades: Sequence[tuple[str, Score]], policy_version: int) -> Group:
    rollouts = tuple(
        replace(rollout, text=text, score=score, policy_version=policy_version)
        for rollout, (text, score) in zip(group.rollouts, grades, strict=True)
    )
    return replace(group, rollouts=rollouts)


def _for_reports(group: Group) -> Group:
    """Without the features and routes that only training needs, so that they do not pile up over the draws."""
    rollouts = tuple(replace(rollout, routes=None) for rollout in group.rollouts)
    return replace(group, encoded=replace(group.encoded, media=()), rollouts=rollouts)


def opened_tag(prompt: str) -> str:
    """A tag with which the chat template ends the prompt, such as <think>. It counts as part of the response."""
    match = re.search(r"(<\w+>)\s*\Z", prompt)
    return match[1] if match else ""
