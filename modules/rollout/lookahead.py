"""The training draws that are with the engine. In asynchronous GRPO, those of later steps are among them."""

from collections import deque

from omni.modules.distributed.seeds import training_seed
from omni.modules.rollout.collector import Collector, Draw, Sampling
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.types.prompts import PromptSource
from omni.modules.types.rollouts import Step


class Lookahead:
    """Step t + max_age is submitted under the weights of step t, so nothing older exists that could be trained on.

    With `max_age` 0, a step collects the very draw that it submitted.
    """

    def __init__(self, settings: RolloutSettings) -> None:
        self.settings = settings
        # Where a resumed run must take up the data: before the first prompt that was drawn but not trained on.
        self.position: int | None = None
        self._pending: deque[tuple[int, Draw]] = deque()  # each with the data's position before it

    def begin(self, source: PromptSource) -> None:
        """Note where this step's prompts begin, since a run that loses its servers saves in the middle of it."""
        if self.position is None:
            self.position = source.position
        elif not self._pending:  # the position is a checkpoint's
            source.position = self.position

    def finish(self) -> None:
        """Note that the step has all its groups."""
        self.position = self._pending[0][0] if self._pending else None

    def discard(self) -> None:
        """Wait for the draws that are with the engine, and throw their rollouts away."""
        while self._pending:
            _, draw = self._pending.popleft()
            draw.waves.close()
            draw.collect()

    def abandon(self) -> None:
        """Let go of the draws of an engine that is closed. `position` still leads back to them."""
        while self._pending:
            self._pending.popleft()[1].waves.close()

    def fill(self, collector: Collector, step: Step, policy_version: int, steps_left: int) -> None:
        """Submit draws until they reach `max_age` steps ahead, and give the oldest to `step`."""
        sampling = Sampling.for_training(self.settings)
        steps_left = max(steps_left, 1)  # `min_steps` can carry a run past its loader's end
        while len(self._pending) < min(1 + self.settings.max_age, steps_left):
            position = step.source.position
            seed = training_seed(policy_version + len(self._pending))  # that of the step which will train on it
            self._pending.append((position, collector.submit(step, sampling, seed, policy_version)))

        _, oldest = self._pending.popleft()
        collector.collect(step, oldest, policy_version)
        if self.settings.max_age:
            step.metrics["rollout_age"] = float(policy_version - oldest.policy_version)
            step.seconds["trainer_idle"] = step.seconds["generate"] + step.seconds["refit"]
            if (idle := collector.engine.take_idle_seconds()) is not None:
                step.seconds["engine_idle"] = idle
