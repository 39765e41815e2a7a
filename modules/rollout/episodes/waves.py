"""Plays a draw's episodes in waves: all sample a turn, all sessions answer, and all results are appended.

Ranks that form one engine, or that hold shards of the sampling policy, must generate together. So every rank goes
through every wave, with or without episodes of its own. A group's sessions and tokens stay at its home.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.engine import Request, check_rollouts
from omni.modules.engines.stopping import ended_at_stop
from omni.modules.rollout.episodes.group import EpisodeGroup
from omni.modules.rollout.link import EngineLink
from omni.modules.rollout.progress import Sampling
from omni.modules.types.episodes import Session
from omni.modules.types.rollouts import Group, Rollout, Step

Results = Sequence[Sequence[Rollout]]  # as an engine returns them


class Waves:
    """The groups of a draw whose prompts have a toolbox. Without any, it does nothing and exchanges nothing.

    Args:
        encoder: This rank's.
        link: To this rank's engine.
        sampling: How many episodes a group gets, and their limits.
    """

    def __init__(self, encoder: Encoder, link: EngineLink, sampling: Sampling) -> None:
        self._encoder = encoder
        self._link = link
        self._ranks = link.ranks
        self._sampling = sampling
        self._homes: dict[int, int] = {}  # of all the groups, by their place in the draw
        self._own: dict[int, EpisodeGroup] = {}  # those whose home this is
        # What this rank's engine is working on. A key counts the rollouts of the whole draw.
        self._asked: dict[int, Request] = {}

    def begin(
        self, step: Step, groups: Mapping[int, Group], seeds: Sequence[int], positions: Sequence[int]
    ) -> list[Request]:
        """Open the sessions. Returns this rank's requests for the first turns, whose results `play` takes."""
        if not groups:
            return []
        self._homes = {place: self._link.home(group.encoded) for place, group in groups.items()}

        def open_own() -> None:
            with step.timed("tools"):
                for place, group in groups.items():
                    if self._homes[place] == self._ranks.index:
                        own = EpisodeGroup(self._encoder, group, self._sampling, seeds[place], positions[place])
                        self._own[place] = own
                pending = {own: own.start_resets() for own in self._own.values()}
                resets = {own: wait() for own, wait in pending.items()}
            with step.timed("encode"):
                for own, feedback in resets.items():
                    own.open(feedback)

        with outer_weights_gathered(self._encoder.policy):
            self._ranks.gather(open_own)
        return self._next_requests()

    def play(self, step: Step, first_turns: Results, first_version: int, version: int) -> dict[int, Group]:
        """Go on until all episodes have ended. Returns the groups whose home this is, by place, not scored yet.

        The first turns were sampled when `first_version` steps were finished, and the engine now has `version`.
        """
        if not self._homes:
            return {}
        answered = step.answered
        is_open = self._answer(step, first_turns, first_version)
        while is_open:
            step.answered = answered + sum(own.is_finished for own in self._own.values())
            with step.timed("generate"):
                results = self._generate()
            is_open = self._answer(step, results, version)
        with step.timed("tools"):
            return self._ranks.together(self._with_verdicts)

    def sessions(self, place: int) -> list[Session]:
        """Those of a group whose home this is, in the order of its rollouts."""
        return [player.session for player in self._own[place].players]

    def close(self) -> None:
        """Close every session. It waits for no other rank, and may be called again."""
        for wait in [own.start_closing() for own in self._own.values()]:
            wait()

    def _next_requests(self) -> list[Request]:
        count = self._sampling.count
        own = {
            place * count + number: request
            for place, group in self._own.items()
            for number, request in group.requests().items()
        }
        self._asked = self._link.to_readers(own)
        return list(self._asked.values())

    def _generate(self) -> Results:
        collect = self._link.submit(self._next_requests(), self._sampling.temperature)
        return self._ranks.together(collect)

    def _answer(self, step: Step, results: Results, version: int) -> bool:
        """Have the sessions answer a wave's turns, and append that. True if any rank has an episode that goes on."""
        count = self._sampling.count
        checked = self._ranks.together(lambda: self._checked(results, version))
        samples: dict[int, dict[int, list[Rollout]]] = {place: {} for place in self._own}
        for key, rollouts in sorted(self._link.to_homes(checked, lambda key: self._homes[key // count]).items()):
            place, number = divmod(key, count)
            samples[place][number] = rollouts

        def answer_own() -> bool:
            with step.timed("tools"):
                pending = {own: own.start_steps(samples[place]) for place, own in self._own.items()}
                answers = {own: wait() for own, wait in pending.items()}
            with step.timed("encode"):
                for own, feedback in answers.items():
                    own.append_results(feedback)
            return not all(own.is_finished for own in self._own.values())

        with outer_weights_gathered(self._encoder.policy):
            return any(self._ranks.gather(answer_own))

    def _with_verdicts(self) -> dict[int, Group]:
        pending = {place: own.start_verdicts() for place, own in self._own.items()}
        return {place: wait() for place, wait in pending.items()}

    def _checked(self, results: Results, version: int) -> dict[int, list[Rollout]]:
        checked = {}
        for (key, request), rollouts in zip(self._asked.items(), results, strict=True):
            check_rollouts(request, rollouts)
            cut = (ended_at_stop(request, rollout, self._encoder.family) for rollout in rollouts)
            checked[key] = [replace(rollout, policy_version=version) for rollout in cut]
        return checked
