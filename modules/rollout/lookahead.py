"""Asynchronous GRPO: the prompts of later steps are with the servers while the trainer works on this one."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from omni.modules.engines.server.engine import ServerEngine
from omni.modules.engines.server.servers import Job
from omni.modules.rollout.collector import Collector, Drawn
from omni.modules.types.rollouts import Step


@dataclass(frozen=True)
class _Pending:
    position: int  # of the data, before these prompts were drawn
    policy_version: int
    drawn: Drawn
    jobs: list[Job]


class Lookahead:
    """Step t + max_age is submitted under the weights of step t, so nothing older exists that could be trained on."""

    def __init__(self, collector: Collector, engine: ServerEngine) -> None:
        self.collector, self.engine, self.settings = collector, engine, collector.settings
        self._pending: deque[_Pending] = deque()

    @property
    def position(self) -> int | None:
        """Where the first prompt stands that was drawn but has not been handed to a step."""
        return self._pending[0].position if self._pending else None

    def fill(self, step: Step, policy_version: int, steps_left: int) -> None:
        source: Any = step.source
        while len(self._pending) < min(1 + self.settings.max_age, steps_left):
            position = source.position
            drawn = self.collector.draw(step)
            with step.timed("generate"):
                requests = self.collector.requests(drawn, self.settings.group_size)
                jobs = self.engine.submit(requests, self.settings.temperature)
            self._pending.append(_Pending(position, policy_version, drawn, jobs))
        oldest = self._pending[0]
        with step.timed("generate"):
            results = self.engine.collect(oldest.jobs)
        self.collector.grade(step, oldest.drawn, results, oldest.policy_version)
        self._pending.popleft()
        step.metrics["rollout_age"] = float(policy_version - oldest.policy_version)
        step.seconds["trainer_idle"] = step.seconds["generate"] + step.seconds["refit"]
        step.seconds["engine_idle"] = self.engine.take_idle_seconds()
