"""The first rank's view of the servers: what they hold, and the requests that are with them."""

import concurrent.futures
import itertools
import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from omni.modules.engines.engine import Request
from omni.modules.engines.manifest import Weights
from omni.modules.engines.server.calls import call_workers, describe_or_end
from omni.modules.engines.server.client import Client, ServerLost
from omni.modules.engines.server.completions import completion_body, read_rollouts, route_of
from omni.modules.engines.server.transfer import FolderTransfer, NCCLTransfer
from omni.modules.errors import require
from omni.modules.policy.policy import Policy
from omni.modules.settings.rollout import ServerSettings
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Rollout

log = logging.getLogger(__name__)

_HEALTH_SECONDS = 30.0  # between two checks during a wait, and for an answer to one


@dataclass(eq=False)
class SentRequest:
    """One request, kept until its rollouts are taken, so that it can be sent again."""

    request: Request
    body: Arguments
    result: "concurrent.futures.Future[list[Rollout]] | None" = None


class Servers:
    """Deals requests to the servers in turn, refits them, and keeps each request until it is answered."""

    def __init__(self, policy: Policy, settings: ServerSettings, folder: Path) -> None:
        self.policy = policy
        self.settings = settings
        self.folder = folder
        self.urls = [url.rstrip("/") for url in settings.urls]
        self.client = Client(settings.request_timeout)
        self.may_use_graphs = True  # until they have turned out wrong
        self._jobs: list[SentRequest] = []
        self._turns = itertools.cycle(self.urls)
        self._transfer: FolderTransfer | NCCLTransfer | None = None
        self._nccl_workers: dict[str, int] | None = None  # by server; None on the folder route
        self._on_gpus = False  # all of them, whatever the trainer is on
        self._run = uuid.uuid4().hex
        self._refits = 0
        self._running = 0
        self._idle_since = time.perf_counter()
        self._idle_seconds = 0.0

    def connect(self, gives_up: Callable[[], bool]) -> None:
        """Wait until all are up, and check that they serve this run's model in this run's way."""
        self._close_transfer()
        found = self._wait_for_all(gives_up)
        for url, description in found.items():
            self._check_description(url, description)
        self._on_gpus = all(server["on_gpu"] for server in found.values())
        can_broadcast = self.policy.device.type == "cuda" and all(server["takes_nccl"] for server in found.values())
        require(
            can_broadcast or self.settings.weight_transfer != "nccl",
            "model.server.weight_transfer `nccl` needs GPUs for the trainer and all servers. Use `folder`.",
        )
        broadcasts = can_broadcast and self.settings.weight_transfer != "folder"
        self._nccl_workers = {url: server["workers"] for url, server in found.items()} if broadcasts else None

    def refit(self, weights: Weights) -> None:
        """Send new weights. Running requests are frozen, and go on under them. Failed ones are sent again."""
        # vLLM would otherwise drop the running requests' caches, whatever the mode, and run their tokens again.
        self.client.on_all(self.urls, "pause?mode=keep&clear_cache=false", {})
        if self._transfer is None:  # here and not in `connect`, so that a failure is recovered from
            self._transfer = self._open_transfer()
        self._transfer.send(weights)
        if not self.may_use_graphs:  # each time, since a server that has restarted uses them again
            call_workers(self.client, "omni_stop_graphs", dict.fromkeys(self.urls, ()))
        self._refits += 1
        self.client.on_all(self.urls, "update_weight_version", {"new_version": f"{self._run}-{self._refits}"})
        self.client.on_all(self.urls, "resume", {})
        for job in self._jobs:
            if job.result is None:
                self._send(job)

    def submit(self, request: Request, temperature: float) -> SentRequest:
        if request.prompt.media:
            self.policy.family.check_engine_prompt(request.prompt, self._on_gpus)
        self._jobs.append(SentRequest(request, completion_body(self.policy, request, temperature)))
        self._send(self._jobs[-1])
        return self._jobs[-1]

    def wait(self, jobs: list[SentRequest] | None = None) -> None:
        """Wait for these jobs, or all. A machine that vanishes closes no connection, so health is checked meanwhile."""
        waiting = {job.result for job in (self._jobs if jobs is None else jobs) if job.result}
        while waiting:
            done, waiting = concurrent.futures.wait(waiting, _HEALTH_SECONDS, concurrent.futures.FIRST_EXCEPTION)
            for result in done:
                result.result()
            if waiting:
                self._check_health()

    def take(self, jobs: list[SentRequest]) -> list[list[Rollout]]:
        self.wait(jobs)
        self._jobs = [job for job in self._jobs if job not in jobs]
        return [job.result.result() for job in jobs if job.result]

    def recall_unfinished(self) -> None:
        """Mark the jobs that a lost server has not answered, so that the next refit sends them again."""
        for job in self._jobs:
            if job.result and (job.result.cancel() or job.result.exception()):
                job.result = None

    def take_idle_seconds(self) -> float:
        """How long no request was with a server, since the last call."""

        async def take() -> float:  # on the client's thread, which alone counts
            self._count(0)
            seconds = self._idle_seconds
            self._idle_seconds = 0.0
            return seconds

        return self.client.start(take()).result()

    def close(self) -> None:
        self.client.close()
        self._close_transfer()

    def _wait_for_all(self, gives_up: Callable[[], bool]) -> dict[str, Arguments]:
        """Each server's description, once all are up and in a state to be refitted."""
        deadline = time.monotonic() + self.settings.start_timeout
        reported: set[str] = set()
        while True:
            try:
                self._check_health()
                return {url: describe_or_end(self.client, url, _HEALTH_SECONDS) for url in self.urls}
            except ServerLost as error:
                if gives_up():
                    raise
                if time.monotonic() > deadline:
                    raise ServerLost(f"{error}, for {self.settings.start_timeout:g} s") from error
                if str(error) not in reported:
                    log.info("Waiting up to %g s for the servers: %s.", self.settings.start_timeout, error)
                    reported.add(str(error))
                time.sleep(1)

    def _open_transfer(self) -> FolderTransfer | NCCLTransfer:
        if self._nccl_workers is None:
            return FolderTransfer(self.client, self.urls, self.folder)
        return NCCLTransfer(self.client, self._nccl_workers, self.policy.engine_shapes(), self.policy.compute_dtype)

    def _close_transfer(self) -> None:
        if self._transfer is not None:
            self._transfer.close()
            self._transfer = None

    def _send(self, job: SentRequest) -> None:
        # The salt keeps a prompt from being served out of the prefix cache of earlier weights.
        body = job.body | {"cache_salt": f"{self._run}-{self._refits}"}
        affinity = job.request.affinity
        url = next(self._turns) if affinity is None else self.urls[affinity % len(self.urls)]
        job.result = self.client.start(self._complete(url, job.request, body))

    async def _complete(self, url: str, request: Request, body: Arguments) -> list[Rollout]:
        self._count(1)
        try:
            reply = await self.client.call(url, route_of(body), body)
        finally:
            self._count(-1)
        # A server that came back unnoticed answers as well, but from random weights.
        held = (await self.client.call(url, "weight_info"))["weight_version"]
        if not str(held).startswith(self._run):
            raise ServerLost(f"{url} has lost this run's weights, to a restart or to another run")
        return read_rollouts(request, reply, url)

    def _count(self, change: int) -> None:
        """Note that a request has begun or ended, and add up the time during which none was running."""
        now = time.perf_counter()
        self._idle_seconds += 0 if self._running else now - self._idle_since
        self._running += change
        self._idle_since = now

    def _check_health(self) -> None:
        self.client.on_all(self.urls, "health", timeout=_HEALTH_SECONDS)

    def _check_description(self, url: str, found: Arguments) -> None:
        head = self.policy.head
        wanted = {
            "dtype": str(self.policy.compute_dtype),
            "context_length": max(self.policy.settings.context_length, found["context_length"]),
            "logprobs_mode": "processed_logprobs",
            "shape": [head.out_features, head.in_features],
        }
        for name, value in wanted.items():
            require(
                found[name] == value,
                f"{url} has the {name} {found[name]}, but this run needs {value}. Start it with `omni serve` and the "
                "run's own configuration: its recipes and flags, or for a resumed run the config.yaml in its folder.",
            )
