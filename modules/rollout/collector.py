"""Fills a step: draw prompts, encode, generate, play the episodes to their end, grade.

Each group has a home, the rank that encodes and grades it. Its features go to the other ranks of that rank's engine and
no further. All other ranks get its outline: lengths and scores.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.distributed.ranks import Ranks
from omni.modules.distributed.seeds import request_seed
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.prompts import Fault, encode_at_home, note_unusable, take_usable
from omni.modules.engines.engine import Collect, Engine, Request, check_filters, check_rollouts, with_seeds
from omni.modules.engines.stopping import ended_at_stop
from omni.modules.errors import require
from omni.modules.families.text.tags import opened_tag as opened_tag  # programs import it from here
from omni.modules.rollout.episodes.waves import Waves
from omni.modules.rollout.grading import Grading, response_text
from omni.modules.rollout.link import EngineLink
from omni.modules.rollout.progress import Progress, Quota
from omni.modules.rollout.progress import Sampling as Sampling  # likewise
from omni.modules.types.prompts import NO_REWARD_APPLIES, Prompt, TrainerState
from omni.modules.types.rollouts import Encoded, Group, Rollout, Step

log = logging.getLogger(__name__)

_JUDGED_ROLLOUTS = 256

Rollouts = tuple[Rollout, ...]


class DrawnPrompt(NamedTuple):
    """A usable prompt, as a step has taken it from its source."""

    position: int  # how many the source had handed out before it. A row that is drawn twice has two.
    prompt: Prompt
    encoded: Encoded


@dataclass(frozen=True)
class Draw:
    """One batch of prompts that is with the engines."""

    groups: list[Group]  # of all engines, as they were submitted
    progress: Progress  # of those that this rank's engine has, and whose first reply is their last
    waves: Waves  # of those that have a toolbox. Whoever does not collect the draw must close it.
    collect: Collect  # for the requests of `progress`, and then the first turns of `waves`
    policy_version: int  # steps finished when it was submitted
    sampling: Sampling


class Collector:
    """Turns prompts into graded groups. Training, validation and generating ahead all go `submit`, then `collect`."""

    def __init__(self, encoder: Encoder, engine: Engine, ranks: Ranks) -> None:
        self.encoder = encoder
        self.engine = engine
        self.ranks = ranks
        self.trainer_state = TrainerState(is_world_process_zero=ranks.index == 0)  # for rewards; the callback keeps it
        self.fate_of_failures = "They are left out of training and of the mean reward."  # as the log tells it
        self._latest_failed: dict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_JUDGED_ROLLOUTS))
        self._draw_sizes: dict[object, int] = {}

    def submit(self, step: Step, sampling: Sampling, seed: int, policy_version: int) -> Draw:
        """Take `step.size` usable prompts from the step's source, encode them, and hand them to the engines."""
        drawn = self.draw(step, self.homes(step.size))
        groups = [Group(each.prompt, each.encoded, ()) for each in drawn]
        return self.submit_groups(step, groups, [each.position for each in drawn], sampling, seed, policy_version)

    def collect(self, step: Step, draw: Draw, policy_version: int | None = None) -> set[int]:
        """Wait for a draw's groups, and add them to the step, graded. Returns their places in the draw.

        Grading begins as soon as a group is finished, while the engine goes on with the others. `policy_version` is
        that of the engine's weights, if a refit has come since the draw was submitted.
        """
        progress = draw.progress
        version = draw.policy_version if policy_version is None else policy_version
        grading = Grading(self.trainer_state)
        started: dict[int, Rollouts] = {}  # of the single replies whose home this is

        def grade_replies(place: int, rollouts: Rollouts) -> None:
            group = replace(draw.groups[place], rollouts=rollouts)
            if self._link.home(group.encoded) == self.ranks.index and started.get(place) != rollouts:
                started[place] = rollouts
                grading.start(place, self._with_texts(group, draw.sampling))

        def on_taken(place: int) -> None:
            step.answered = len(progress.taken)
            grade_replies(place, progress.groups[place].rollouts)

        def grade_the_rest(replies: dict[int, Rollouts], episodes: dict[int, Group]) -> dict[int, Group]:
            for place, rollouts in replies.items():  # those that the engine has not reported early
                grade_replies(place, rollouts)
            for place, group in episodes.items():
                grading.start(place, group, draw.waves.sessions(place))
            return grading.wait()

        step.answered = 0
        step.asked = progress.quota.count
        progress.on_taken = on_taken
        with closing(draw.waves), grading:
            with step.timed("generate"):
                first_turns = self.ranks.together(partial(_receive, draw))
            episodes = draw.waves.play(step, first_turns, draw.policy_version, version)
            with step.timed("grade"):
                graded = self._with_outlines(draw, partial(grade_the_rest, self._finished_at_home(draw), episodes))
        groups = [graded[place] for place in sorted(graded)]
        self._check_graders(groups, (draw.policy_version, draw.sampling))
        step.groups += groups
        return set(graded)

    def homes(self, count: int) -> list[int]:
        """The homes of that many prompts. The engines take turns, and within each its ranks."""
        size = self.engine.parallel_size
        engines = self.ranks.count // size
        return [index % engines * size + index // engines % size for index in range(count)]

    def engine_of(self, rank: int) -> int:
        return rank // self.engine.parallel_size

    def draw(self, step: Step, homes: Sequence[int]) -> list[DrawnPrompt]:
        """A usable prompt from the step's source for each of `homes`."""
        start = step.source.position
        taken_before = len(step.taken)
        with step.timed("encode"), outer_weights_gathered(self.encoder.policy):
            usable = take_usable(step, self._encode, self.encoder.context_length, self.ranks, homes, self.encoder.clips)
            encoded = self._for_engine([tokens for _, tokens in usable])
        # The usable prompts are in the order of all that were taken, so one walk through those finds their positions.
        taken = enumerate(step.taken[taken_before:], start)
        return [
            DrawnPrompt(next(position for position, other in taken if other is prompt), prompt, tokens)
            for (prompt, _), tokens in zip(usable, encoded, strict=True)
        ]

    def encode(self, step: Step, prompts: Sequence[Prompt], homes: Sequence[int]) -> list[Encoded | None]:
        """Encode prompts of earlier draws again. None for one that can no longer be used, which is counted."""
        with step.timed("encode"), outer_weights_gathered(self.encoder.policy):
            results = encode_at_home(prompts, homes, self._encode, self.ranks, self.encoder.clips)
            usable = iter(self._for_engine([result for result in results if isinstance(result, Encoded)]))
        pairs = list(zip(prompts, results, strict=True))
        skipped = [f"{prompt.id}: {result.cause}" for prompt, result in pairs if isinstance(result, Fault)]
        note_unusable(step, skipped, [prompt.id for prompt, result in pairs if result is None], self.ranks)
        return [next(usable) if isinstance(result, Encoded) else None for result in results]

    def submit_groups(
        self,
        step: Step,
        groups: list[Group],
        positions: Sequence[int],
        sampling: Sampling,
        seed: int,
        version: int,
        quota: Quota | None = None,
    ) -> Draw:
        """Have the engines begin these groups, or go on with them. Without a `quota`, each finishes all of its own.

        A group's random numbers follow from the step's `seed` and from its prompt's position in the data.
        """
        check_filters(self.engine, sampling.filters)
        episodes = {place: group for place, group in enumerate(groups) if group.prompt.toolbox is not None}
        require(
            quota is None or not episodes,
            "An episode's session cannot be carried into another step. Set model.rollout.carry_over to 0.",
        )
        link = self._link
        seeds = [request_seed(seed, position) for position in positions]
        homes = [link.home(group.encoded) for group in groups]
        own = [place for place, home in enumerate(homes) if self.ranks.index in link.readers(home)]
        replies = {place: groups[place] for place in own if place not in episodes}
        quota = quota or Quota(len(own))
        progress = Progress(replies, seeds, quota, sampling, self.encoder.context_length, version, self._cut)
        waves = Waves(self.encoder, link, sampling)
        try:
            first_turns = waves.begin(step, episodes, seeds, positions)
            with step.timed("generate"):  # even without requests: a sharded model needs all ranks
                collect = link.submit([*progress.requests, *first_turns], sampling.temperature)
        except BaseException:
            waves.close()
            raise
        kept = [  # only its home goes on to need a prompt's features
            group if home == self.ranks.index else replace(group, encoded=group.encoded.outline())
            for group, home in zip(groups, homes, strict=True)
        ]
        return Draw(kept, progress, waves, collect, version, sampling)

    def submit_requests(self, requests: Sequence[Request], temperature: float, seed: int) -> Collect:
        """Divide requests that all ranks hold among their engines. Collecting gives every rank the rollouts of all."""
        for request in requests:
            check_filters(self.engine, request.filters)
        size = self.engine.parallel_size
        own = () if self.engine.is_remote and self.ranks.index else self.ranks.share(with_seeds(requests, seed), size)
        collect_own = self._link.submit(own, temperature)

        def checked() -> list[list[Rollout]]:
            results = []
            for request, rollouts in zip(own, collect_own(), strict=True):
                check_rollouts(request, rollouts)
                results.append([self._cut(request, rollout) for rollout in rollouts])
            return results

        return partial(self.ranks.merge, checked, size)

    @property
    def _link(self) -> EngineLink:
        return EngineLink(self.engine, self.ranks)

    def _cut(self, request: Request, rollout: Rollout) -> Rollout:
        """A user's engine may know nothing of stop strings."""
        return ended_at_stop(request, rollout, self.encoder.family) if request.stop else rollout

    def _for_engine(self, prompts: Sequence[Encoded]) -> list[Encoded]:
        """The prompts, with those of this rank's engine whole."""
        own = {index: prompt for index, prompt in enumerate(prompts) if prompt.home == self.ranks.index}
        arrived = self._link.to_readers(own)
        return [arrived.get(index, prompt) for index, prompt in enumerate(prompts)]

    def _finished_at_home(self, draw: Draw) -> dict[int, Rollouts]:
        """The replies that the step takes, of the groups whose home this is."""
        finished = {place: draw.progress.groups[place].rollouts for place in draw.progress.taken}
        return self._link.to_homes(finished, lambda place: self._link.home(draw.groups[place].encoded))

    def _with_outlines(self, draw: Draw, grade: Callable[[], dict[int, Group]]) -> dict[int, Group]:
        """The groups that this rank has graded, and the outlines of all other ranks' groups."""
        own: dict[int, Group] = {}

        def outlines() -> dict[int, tuple[Encoded, Rollouts]]:
            own.update(grade())
            return {place: _outline(group) for place, group in own.items()}

        shares = self.ranks.gather(outlines)
        return {
            place: Group(draw.groups[place].prompt, *each) for share in shares for place, each in share.items()
        } | own

    def _encode(self, prompt: Prompt) -> Encoded | None:
        return self.encoder.encode(prompt.messages, prompt.template_kwargs)

    def _with_texts(self, group: Group, sampling: Sampling) -> Group:
        text = partial(response_text, self.encoder.policy, group.encoded.text, stop=sampling.stop)
        return replace(group, rollouts=tuple(replace(rollout, text=text(rollout)) for rollout in group.rollouts))

    def _check_graders(self, groups: Sequence[Group], occasion: object) -> None:
        """Warn of a few failures, and stop the run if most rollouts cannot be graded.

        A draw that is smaller than the one before it on the same `occasion`, as a validation's last, counts as large.
        """
        scores = [(group.prompt, rollout.score) for group in groups for rollout in group.rollouts]
        for prompt, score in scores:
            self._latest_failed[prompt.source].append(score.error is not None)
        size = max(len(scores), self._draw_sizes.get(occasion, 0))
        self._draw_sizes = {occasion: size}
        failures = [f"{prompt.id}: {score.error}" for prompt, score in scores if score.error]
        if not failures:
            return
        summary = f"Grading failed for {len(failures)} of {len(scores)} rollouts, first at {failures[0]}"
        remedy = "Mend the reward function or the rows' answers."
        if faults := _episode_faults(groups):
            summary = f"Tools or graders failed in {len(failures)} of {len(scores)} rollouts, as at {faults[0]}"
            remedy = "Mend the tool or its server. To refuse a call, a tool raises `ToolError`; see data.tool_limits."
        unscored = sum(score.error == NO_REWARD_APPLIES for _, score in scores)  # by chance, these may fill a draw
        require(2 * (len(failures) - unscored) <= size, f"{summary}\n{remedy}")
        for name, failed in self._latest_failed.items():  # in a mixture, the others would hide a broken one
            require(
                2 * sum(failed) <= _JUDGED_ROLLOUTS,
                f"{summary}\nIt has failed for most of the last {_JUDGED_ROLLOUTS} rollouts of `{name}`. {remedy}",
            )
        if self.ranks.index == 0:
            log.warning("%s. %s", summary, self.fate_of_failures)


def _receive(draw: Draw) -> list[list[Rollout]]:
    """Wait for the engine, and give its single replies to the draw's progress. Returns the episodes' first turns."""
    results = draw.collect()
    replies = len(draw.progress.requests)
    draw.progress.finish(results[:replies])
    return results[replies:]


def _outline(group: Group) -> tuple[Encoded, Rollouts]:
    """A prompt's length is among it, since an environment may have added to the prompt."""
    return group.encoded.outline(), tuple(rollout.outline() for rollout in group.rollouts)


def _episode_faults(groups: Sequence[Group]) -> list[str]:
    episodes = ((group.prompt, rollout.episode) for group in groups for rollout in group.rollouts)
    return [f"{prompt.id}: {episode.fault}" for prompt, episode in episodes if episode and episode.fault]
