"""One episode under way. Its sampled tokens are only ever appended to: they are decoded, but never encoded again."""

from dataclasses import replace

import torch

from omni.modules.distributed.seeds import request_seed
from omni.modules.engines.engine import Request
from omni.modules.rollout.progress import Sampling
from omni.modules.types.episodes import Ending, Episode, Feedback, Session, Turn
from omni.modules.types.prompts import MediaPart, Message, Score
from omni.modules.types.rollouts import Encoded, Observation, Resumption, Rollout, Routes


class Player:
    """Keeps an episode's tokens and turns, and knows when it must end. A turn goes `request`, `add_sample`,
    `add_feedback`, and unless that has ended the episode, `add_bridge`.

    Args:
        session: What answers its turns.
        prompt: All that the model reads before its first turn.
        sampling: Its limits.
        context_length: The limit on the prompt with all that follows it.
        seed: That of its first turn. Those of the others follow from it.
    """

    def __init__(self, session: Session, prompt: Encoded, sampling: Sampling, context_length: int, seed: int) -> None:
        self.session = session
        self.context = prompt  # all that the next turn continues
        self.turns: list[Turn] = []
        self.ending: Ending | None = None
        self._sampling = sampling
        self._context_length = context_length
        self._seed = seed
        self._prefix_length = len(prompt)  # of what it shares with its group
        self._opening: tuple[str | MediaPart, ...] = ()
        self._samples: list[Rollout] = []  # one for each turn
        self._response = ""  # what is graded: the latest turn, without its calls
        self._observations: list[Observation] = []
        self._routes: Routes | None = None
        self._verdict: Score | None = None
        self._fault: str | None = None

    @property
    def needs_turn(self) -> bool:
        """Even an episode that fails as it begins gets one, since a rollout has at least one token."""
        return self.ending is None or not self.turns

    @property
    def is_last_turn(self) -> bool:
        """Whether no turn may follow the latest."""
        return len(self.turns) >= self._sampling.max_turns or not self.tokens_left

    @property
    def tokens_left(self) -> int:
        """How many it may still sample, in all its further turns."""
        return self._sampling.max_new_tokens - self._sampled

    @property
    def latest_ids(self) -> torch.Tensor:
        return self._samples[-1].ids

    @property
    def room(self) -> int:
        """The tokens that the context has left after the latest turn."""
        return self._context_length - len(self.context) - len(self.latest_ids)

    def start_from(self, prompt: Encoded, opening: tuple[str | MediaPart, ...]) -> None:
        """Take a prompt to which the environment has added its `opening`."""
        self.context = prompt
        self._prefix_length = len(prompt)
        self._opening = opening

    def share_only(self, length: int) -> None:
        """Its group's prompts agree in no more than that many tokens, none of them media. The rest is its own."""
        prompt = self.context
        rest = Encoded(prompt.ids[length:], prompt.positions[:, length:] - length, prompt.is_media[length:])
        self._observations = [Observation(0, replace(rest, media=prompt.media))]
        self._prefix_length = length

    def request(self) -> Request:
        """Asks for its next turn."""
        seed = request_seed(self._seed, len(self.turns)) if self.turns else self._seed
        sampling = replace(self._sampling, count=1, max_new_tokens=self.tokens_left)
        return sampling.request(self.context, self._context_length, seed)

    def add_sample(self, sample: Rollout, text: str, reply: Message) -> None:
        """Take the turn that the engine has sampled. One that was cut off ends the episode, and has no calls to run."""
        # Were a call's arguments graded, a model could earn its reward without ever answering.
        self._response = "".join(map(str, reply.parts)) if reply.calls else text
        self._samples.append(sample)
        self.turns.append(Turn(text, replace(reply, calls=()) if sample.truncated else reply, len(sample.ids)))
        if sample.routes is not None:
            self._add_routes(sample.routes)
        if sample.truncated and self.ending is None:
            self.ending = "context" if self.tokens_left else "max_tokens"

    def add_feedback(self, feedback: Feedback) -> None:
        """Take the session's answer to the latest turn, and end the episode if no turn is to follow."""
        turn = replace(self.turns[-1], reward=feedback.reward, calls=feedback.calls, mistakes=feedback.mistakes)
        self.turns[-1] = turn
        if feedback.fault is not None:
            self.fail(feedback.fault, feedback.timed_out)
        elif feedback.is_done:
            self.ending = "environment"
        elif self.is_last_turn and (feedback.messages or turn.reply.calls):
            self.ending = "max_turns" if self.tokens_left else "max_tokens"
        elif not feedback.messages:
            self.ending = "answer"

    def add_bridge(self, results: tuple[Message, ...], bridge: Encoded, context: Encoded) -> None:
        """Append the tokens of these results. `context` is all up to their end."""
        self.turns[-1] = replace(self.turns[-1], results=results)
        self._observations.append(Observation(self._sampled, bridge))
        self.context = context

    def add_verdict(self, verdict: Score | None) -> None:
        if verdict is not None and verdict.error is not None:
            self.fail(verdict.error)
        else:
            self._verdict = verdict

    def fail(self, fault: str, timed_out: bool = False) -> None:
        """End the episode for a reason that is not the model's doing."""
        self.ending = "timeout" if timed_out else "fault"
        self._fault = fault

    def episode(self) -> Episode:
        assert self.ending is not None, "it is still under way"
        return Episode(tuple(self.turns), self.ending, self._opening, self._verdict, self._fault)

    def rollout(self) -> Rollout:
        """The finished episode as one row. Bridges are observations, so they have neither log-probs nor a loss."""
        return Rollout(
            ids=torch.cat([sample.ids for sample in self._samples]),
            logprobs=torch.cat([sample.logprobs for sample in self._samples]),
            truncated=self.ending in ("max_tokens", "context"),
            policy_version=self._samples[0].policy_version,
            text=self._response,
            routes=self._routes,
            observations=tuple(self._observations),
            resumptions=self._resumptions(),
            episode=self.episode(),
        )

    @property
    def _sampled(self) -> int:
        return sum(turn.tokens for turn in self.turns)

    def _add_routes(self, new: Routes) -> None:
        """An engine reports the whole context again, perhaps otherwise. Each token keeps the routes it first had."""
        if self._routes is None:
            is_whole = len(new.prompt) == self._prefix_length  # it then stays one object for the whole group
            self._routes = Routes(new.prompt if is_whole else new.prompt[: self._prefix_length], new.response[:0])
        known = self._prefix_length + len(self._routes.response)
        tail = torch.cat([self._routes.response, new.prompt[known:], new.response])
        self._routes = Routes(self._routes.prompt, tail)

    def _resumptions(self) -> tuple[Resumption, ...]:
        """Servers that run ahead sample a first turn under older weights than the others."""
        first, *later = self._samples
        if not later or later[0].policy_version == first.policy_version:
            return ()
        return (Resumption(len(first.ids), later[0].policy_version),)
