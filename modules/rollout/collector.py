"""Fills a step: draw prompts, encode, generate, grade. Ranks share the work, and each ends up with every group."""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.prompts import take_usable
from omni.modules.engines.engine import Collect, Engine, Request, check_rollouts
from omni.modules.errors import require
from omni.modules.families.tags import opened_tag as opened_tag  # programs import it from here
from omni.modules.rollout.grading import score_groups
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types.prompts import Prompt, Score
from omni.modules.types.rollouts import Encoded, Group, Rollout, Step

log = logging.getLogger(__name__)

_JUDGED_ROLLOUTS = 256


@dataclass(frozen=True)
class Sampling:
    """How the rollouts of a prompt are sampled."""

    count: int
    temperature: float
    max_new_tokens: int
    routes: bool = False

    @classmethod
    def for_training(cls, settings: RolloutSettings) -> "Sampling":
        routes = settings.routing_replay == "engine"
        return cls(settings.group_size, settings.temperature, settings.max_new_tokens, routes)

    @classmethod
    def for_validation(cls, settings: RolloutSettings) -> "Sampling":
        temperature = settings.temperature if settings.val_temperature is None else settings.val_temperature
        return cls(1, temperature, settings.max_new_tokens)


@dataclass(frozen=True)
class Draw:
    """One batch of prompts that is with the engine."""

    prompts: list[tuple[Prompt, Encoded]]
    collect: Collect
    policy_version: int  # steps finished when it was submitted


class Collector:
    """Turns prompts into graded groups. Training, validation and generating ahead all go `submit`, then `collect`."""

    def __init__(self, encoder: Encoder, engine: Engine, ranks: Ranks) -> None:
        self.encoder = encoder
        self.engine = engine
        self.ranks = ranks
        self._latest_failed: dict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_JUDGED_ROLLOUTS))

    def submit(self, step: Step, sampling: Sampling, seed: int, policy_version: int) -> Draw:
        """Take `step.size` usable prompts from the step's source, encode them, and hand them to the engine."""
        context_length = self.encoder.context_length
        with step.timed("encode"), outer_weights_gathered(self.encoder.policy):
            prompts = take_usable(step, self._encode, context_length, self.ranks)
        requests = []
        for _, encoded in prompts:
            limit = min(sampling.max_new_tokens, context_length - len(encoded))
            requests.append(Request(encoded, sampling.count, limit, sampling.routes))
        with step.timed("generate"):
            return Draw(prompts, self.submit_requests(requests, sampling.temperature, seed), policy_version)

    def collect(self, step: Step, draw: Draw) -> None:
        """Wait for a draw's rollouts, grade them, and add the groups to the step."""
        with step.timed("generate"):
            results = draw.collect()
        with step.timed("grade"):
            groups = [Group(*pair, tuple(rollouts)) for pair, rollouts in zip(draw.prompts, results, strict=True)]
            grades = self.ranks.map(self._grade, groups)
            groups = [_graded(*pair, draw.policy_version) for pair in zip(groups, grades, strict=True)]
        self._check_graders(groups)
        step.groups += groups

    def submit_requests(self, requests: Sequence[Request], temperature: float, seed: int) -> Collect:
        """Divide requests among the ranks' engines. Collecting gives every rank the rollouts of all."""
        size = self.engine.parallel_size
        own = self.ranks.share(requests, size)
        own_seed = (seed + self.ranks.index // size) % 2**32
        collect_own = self.engine.submit(own, temperature, own_seed)  # even for none: a sharded model needs all ranks

        def checked() -> list[list[Rollout]]:
            results = collect_own()
            for request, rollouts in zip(own, results, strict=True):
                check_rollouts(request, rollouts)
            return results

        return partial(self.ranks.merge, checked, size)

    def _encode(self, prompt: Prompt) -> Encoded | None:
        return self.encoder.encode(prompt.messages, prompt.template_kwargs)

    def _grade(self, groups: Sequence[Group]) -> list[list[tuple[str, Score]]]:
        texts = [[self._text(group, rollout) for rollout in group.rollouts] for group in groups]
        scores = score_groups([group.prompt for group in groups], texts)
        return [list(zip(*pair, strict=True)) for pair in zip(texts, scores, strict=True)]

    def _text(self, group: Group, rollout: Rollout) -> str:
        without_stop_token = rollout.ids if rollout.truncated else rollout.ids[:-1]
        return self.encoder.family.response_text(without_stop_token.tolist(), group.encoded.text)

    def _check_graders(self, groups: Sequence[Group]) -> None:
        """Warn of a few failures, and stop the run if most rollouts cannot be graded."""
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
