"""An engine that writes what a test tells it to, since a random model never calls a tool."""

from collections import Counter

import torch

from omni.modules import GRPO
from omni.modules.distributed.seeds import request_seed
from omni.modules.engines.engine import Engine
from omni.modules.policy.batching import plain_batch
from omni.modules.types.rollouts import Rollout
from omni.modules.types.samples import Sample


class Unended(str):
    """A turn that ends without the end token, as one does at a stop string."""


class ScriptedEngine(Engine):
    """Rollout i of each group writes the turns `scripts[i]`, and then repeats the last.

    A turn is a text, to which the end token is added, or a list of ids, or a function from the request to either.
    Log-probs are the policy's own for the very context of the request, or -1 where it is sharded.
    """

    def __init__(self, policy, scripts):
        self.policy = policy
        self.scripts = scripts
        self.requests = []
        self._awaited = {}  # by seed: the rollout's number, its first seed, and the turn
        self._begun = Counter()

    def generate(self, requests, temperature, seed):
        self.requests += requests
        return [[self._turn(request, index, temperature) for index in range(request.count)] for request in requests]

    def _turn(self, request, index, temperature):
        seed = (request.seed or 0) + index
        if seed not in self._awaited:
            self._awaited[seed] = (self._begun[request.affinity] if request.count == 1 else index, seed, 0)
            self._begun[request.affinity] += 1
        number, first_seed, turn = self._awaited.pop(seed)
        self._awaited[request_seed(first_seed, turn + 1)] = (number, first_seed, turn + 1)
        script = self.scripts[number % len(self.scripts)]
        written = script[min(turn, len(script) - 1)]
        ids = self._ids(written(request) if callable(written) else written)
        kept = torch.tensor(ids[: request.max_new_tokens])
        return Rollout(kept, self._logprobs(request.prompt, kept, temperature), truncated=len(kept) < len(ids))

    def _ids(self, written):
        if not isinstance(written, str):
            return list(written)
        family = self.policy.family
        return family.tokenize(written) + ([] if isinstance(written, Unended) else [family.turn_end_id])

    @torch.no_grad()
    def _logprobs(self, context, ids, temperature):
        if self.policy.lockstep.is_sharded:
            return torch.full((len(ids),), -1.0)
        return self.policy(plain_batch([Sample.of_response(context, ids)]), temperature or 1.0).float().cpu()


class ScriptedGRPO(GRPO):
    """Set `scripts` before it is fitted."""

    scripts = ()

    def start_engine(self):
        self.engine = ScriptedEngine(self.policy, self.scripts)
        return self.engine
