"""Generation on a simulated clock: the real collector and carry-over, with engines that replay given lengths."""

import random
from collections import defaultdict
from itertools import count

import torch

from omni.modules import Score
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.engine import Engine
from omni.modules.rollout.carry_over import CarryOver
from omni.modules.rollout.collector import Collector
from omni.modules.types.prompts import Message, Prompt
from omni.modules.types.rollouts import Rollout, Step

# Assumed for two H100s with CUDA graphs. Carrying over pays the last two for its further prompts and its resumptions.
DECODING_STEP = 8e-3  # seconds
PER_RUNNING_ROLLOUT = 1e-5
PER_PROMPT_TOKEN = 2e-5


class Numbered:
    """A source without end, whose prompts are their own numbers. It is also their environment."""

    position = 0

    def __len__(self):
        return 1 << 30

    def take(self, count):
        self.position += count
        numbers = map(str, range(self.position - count, self.position))
        return [Prompt(number, "test", (Message("user", (f"#{number}#",)),), "", self) for number in numbers]

    def score(self, prompt, responses):
        return [Score(0.0) for _ in responses]


class Replay(Engine):
    """Decodes all rollouts in one batch. Each is one token over and over: its number within its group."""

    def __init__(self, lengths_of):
        self.lengths_of = lengths_of  # the number of a prompt, to the lengths of its rollouts
        self.seconds = 0.0
        self._prompt_lengths = {}

    def generate(self, requests, temperature, seed):
        remaining = [self._remaining(request) for request in requests]
        ends = [max(lengths.values()) for lengths in remaining]
        steps = max(ends, default=0)
        for index in sorted(range(len(requests)), key=ends.__getitem__):
            if requests[index].on_done(_rollouts(remaining[index], ends[index])):
                steps = min(steps, ends[index] + 1)
                break
        results = [_rollouts(lengths, steps) for lengths in remaining]
        self.seconds += DECODING_STEP * steps
        self.seconds += PER_RUNNING_ROLLOUT * sum(len(rollout.ids) for rollouts in results for rollout in rollouts)
        self.seconds += PER_PROMPT_TOKEN * sum(len(request.prompt) for request in requests)
        return results

    def _remaining(self, request):
        number = int(request.prompt.text.split("#")[1])
        lengths = dict(enumerate(self.lengths_of(number)))
        written = len(request.prompt) - self._prompt_lengths.setdefault(number, len(request.prompt))
        own = int(request.prompt.ids[-1])
        return {own: lengths[own] - written} if written else lengths


def _rollouts(lengths, steps):
    sampled = {token: min(length, steps) for token, length in lengths.items()}
    return [Rollout(torch.full((n,), token), torch.zeros(n), n < lengths[token]) for token, n in sampled.items()]


def replayed_steps(policy, settings, lengths_of, size):
    """Step after step of `size` groups from one engine, each with the seconds that it took."""
    engine = Replay(lengths_of)
    collector = Collector(Encoder(policy, 1 << 20, settings.max_new_tokens), engine, Ranks())
    carry_over = CarryOver(settings)
    source = Numbered()
    for version in count():
        step = Step(source, size)
        engine.seconds = 0.0
        carry_over.fill(collector, step, seed=0, policy_version=version)
        yield step, engine.seconds


def seconds_per_token(policy, settings, groups, engines, size, steps):
    """Each engine fills `size` groups of a step, with lengths drawn from `groups`. A step waits for the slowest."""

    def runs(seed):
        generator = random.Random(seed)
        drawn = defaultdict(lambda: generator.choice(groups))
        return replayed_steps(policy, settings, drawn.__getitem__, size)

    seconds = 0.0
    tokens = 0
    for _, *shares in zip(range(steps), *map(runs, range(engines)), strict=False):
        seconds += max(own for _, own in shares)
        tokens += sum(len(rollout.ids) for step, _ in shares for group in step.groups for rollout in group.rollouts)
    return seconds / tokens
