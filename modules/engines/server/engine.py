"""The engine on servers. Only the first rank talks to them; the others lend their shards."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines.engine import Collect, Engine, Request, with_seeds
from omni.modules.engines.manifest import Manifest
from omni.modules.engines.server.client import ServerLost
from omni.modules.engines.server.servers import SentRequest, Servers
from omni.modules.engines.server.transfer import travel_dtype
from omni.modules.engines.stopping import ended_at_stop
from omni.modules.policy.policy import Policy
from omni.modules.settings.rollout import ServerSettings
from omni.modules.types.rollouts import Rollout

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_RECOVERIES = 3  # within one refit or one wait


class ServerEngine(Engine):
    """Generates on vLLM servers while the trainer works, and recovers when one of them restarts."""

    runs_the_policy = False
    is_remote = True
    applies_filters = True

    def __init__(
        self,
        policy: Policy,
        settings: ServerSettings,
        ranks: Ranks,
        folder: Path,
        gives_up: Callable[[], bool],
        has_graphs: bool = False,
    ) -> None:
        """`folder` is for the weights on their way, and is removed at the end. `gives_up` ends a wait for servers."""
        self.policy = policy
        self.settings = settings
        self.ranks = ranks
        self.parallel_size = ranks.count
        self._servers = Servers(policy, settings, folder) if ranks.index == 0 else None
        self._gives_up = gives_up
        self._has_graphs = has_graphs
        self._connected = False

    def refit(self) -> None:
        if self._connected and not self.settings.in_flight_updates:
            self._recovering(lambda: self._on_first_rank(Servers.wait))
        if self._connected:
            self._recovering(self._send_weights)
        else:
            self._recovering(lambda: None)  # connecting sends the weights

    def submit(self, requests: Sequence[Request], temperature: float, seed: int) -> Collect:
        seeded = with_seeds(requests, seed)
        jobs: list[SentRequest] = []
        with outer_weights_gathered(self.policy):
            self._on_first_rank(lambda servers: jobs.extend(servers.submit(each, temperature) for each in seeded))

        def collect() -> list[list[Rollout]]:
            results: list[list[Rollout]] = []
            self._on_first_rank(lambda servers: results.extend(servers.take(jobs)))
            # A server notices a stop string late if its last token ends within a character.
            return [
                [ended_at_stop(request, rollout, self.policy.family) for rollout in rollouts]
                for request, rollouts in zip(seeded, results, strict=False)  # only the first rank has results
            ]

        return partial(self._recovering, collect)

    def generate(self, requests: Sequence[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        return self.submit(requests, temperature, seed)()

    def can_fall_back(self) -> bool:
        return self._has_graphs

    def fall_back(self) -> None:
        """The servers hear of it with the next refit."""
        self._has_graphs = False
        if self._servers:
            self._servers.may_use_graphs = False

    def expect_load(self, prompts_at_once: int) -> None:
        """A prompt's whole group goes to one server, so servers beyond the number of prompts have no work."""
        count = len(self.settings.urls)
        if self._servers and count > prompts_at_once:
            log.warning(
                "At least %d of the %d servers are always idle: each prompt goes to one server, and training has at "
                "most %d with them at a time. Lower model.server.nodes, or raise data.prompts_per_step.",
                count - prompts_at_once,
                count,
                prompts_at_once,
            )

    def take_idle_seconds(self) -> float:
        return self._on_first_rank(Servers.take_idle_seconds)

    def close(self) -> None:
        if self._servers:
            self._servers.close()

    def _recovering(self, work: Callable[[], Result]) -> Result:
        """After a failure: wait for the servers, refit them, send the unfinished requests again, and retry."""
        failures = 0
        while True:
            is_new = not self._connected
            if is_new:
                self._on_first_rank(lambda servers: servers.connect(self._gives_up))
            try:
                if is_new:
                    self._send_weights()
                    self._connected = True
                return work()
            except ServerLost as error:
                self._connected = False
                failures += 1
                if failures > _RECOVERIES:
                    raise ServerLost(f"{error}, after {_RECOVERIES} recoveries") from error
                if self._servers:
                    log.warning("%s. The servers will be refitted, and asked again.", error)
                    self._servers.recall_unfinished()

    def _send_weights(self) -> None:
        dtype = self.policy.compute_dtype
        manifest = Manifest(self.policy.engine_shapes())
        ticked_off = manifest.ticked_off(self.policy.engine_weights())
        weights = ((name, tensor.to(travel_dtype(tensor.shape, dtype))) for name, tensor in ticked_off)

        def send() -> None:
            try:
                if self._servers:
                    self._servers.refit(weights)
            finally:
                for _ in weights:  # each is gathered by all ranks, also when the first has given up
                    pass
            manifest.check()

        self.ranks.gather(send)

    def _on_first_rank(self, work: Callable[[Servers], Result]) -> Result:
        """The result of work that the first rank does with the servers, on every rank."""
        results = self.ranks.gather(lambda: [work(self._servers)] if self._servers else [])
        return results[0][0]
