"""GRPO: groups of rollouts in, optimizer updates out."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from omni.modules.algorithm.metrics import Means, add_rollouts
from omni.modules.algorithm.objective import Objective
from omni.modules.algorithm.shaping import is_clamped, shaped_reward, trained_groups
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.choice import EngineFactory, resolve_engine
from omni.modules.engines.engine import Engine
from omni.modules.errors import require
from omni.modules.methods.base import PolicyModule
from omni.modules.policy.policy import Policy
from omni.modules.policy.routing import enable_replay, moe_layers
from omni.modules.rollout.callback import RolloutCallback
from omni.modules.rollout.collector import Collector
from omni.modules.settings.combinations import check_combination, check_engine
from omni.modules.settings.objective import AdvantageSettings, LossSettings, ShapingSettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import (
    EngineName,
    GuardSettings,
    RolloutSettings,
    RouteSource,
    ServerSettings,
    VLLMSettings,
)
from omni.modules.settings.training import LoRASettings, OptimizerSettings, ShardingSettings
from omni.modules.training.guards import Guard
from omni.modules.training.learner import Learner
from omni.modules.training.passes import Scorer
from omni.modules.types.rollouts import Group, Rollout, Step
from omni.modules.types.samples import Sample


class GRPO(PolicyModule):
    val_metrics = ("reward", "accuracy", "response_length", "truncated_response_fraction", "grader_error_fraction")

    def __init__(
        self,
        name_or_path: str,
        *,
        engine: EngineName = "auto",
        policy: PolicySettings = PolicySettings(),
        lora: LoRASettings = LoRASettings(),
        sharding: ShardingSettings = ShardingSettings(),
        rollout: RolloutSettings = RolloutSettings(),
        vllm: VLLMSettings = VLLMSettings(),
        server: ServerSettings = ServerSettings(),
        shaping: ShapingSettings = ShapingSettings(),
        advantage: AdvantageSettings = AdvantageSettings(),
        loss: LossSettings = LossSettings(),
        optimizer: OptimizerSettings = OptimizerSettings(),
        guard: GuardSettings = GuardSettings(),
    ) -> None:
        """The policy, and how GRPO trains it.

        Args:
            name_or_path: A Hugging Face model name or folder, or `builtin:tiny-omni`.
            engine: What generates the rollouts. `auto` is vLLM on a GPU where it is installed, else `torch`.
            policy: How the model is loaded and run.
            lora: Low-rank adapters, trained in place of the weights.
            sharding: How the model is spread over the ranks under FSDP.
            rollout: How responses are sampled.
            vllm: vLLM, in the trainer's processes or as a server.
            server: The servers of `engine: server`.
            shaping: How rewards are scaled, and lowered for long responses.
            advantage: How rewards become advantages.
            loss: The clipped objective.
            optimizer: AdamW and its schedule.
            guard: When a run stops because engine and trainer disagree.
        """
        super().__init__(name_or_path, policy, lora, sharding, optimizer)
        check_combination(rollout, advantage, loss, optimizer)
        check_engine(engine, rollout, server, loss)
        self.server_settings = server
        self.engine_name, self.rollout_settings, self.vllm_settings = engine, rollout, vllm
        self.loss_settings, self.guard_settings = loss, guard
        self.shaping_settings, self.objective = shaping, Objective(advantage, loss, rollout.max_new_tokens)
        self.reference: Policy | None = None
        self.rollouts = RolloutCallback(self._start_collector, rollout)

    def configure_callbacks(self) -> Callback:
        return self.rollouts

    def setup(self, stage: str) -> None:
        replay = self._replay
        self._engine_factory.check_device(self.trainer.strategy.root_device)
        super().setup(stage)
        self._engine_factory.check_family(self.family)
        require(
            replay is None or moe_layers(self.family.config),
            f"model.rollout.routing_replay needs a Nemotron model with experts, which {self.name_or_path} is not. "
            "Set it to null.",
        )

    def configure_model(self) -> None:
        super().configure_model()
        # Lightning restores a checkpoint after this hook, so the copy is of the initial weights.
        if self.loss_settings.kl_coefficient and self.reference is None and self.trainer.state.fn == "fit":
            self.reference = self.parallel.load_reference(self.policy)
        if self._replay:
            enable_replay(self.policy)
        self.scorer = Scorer(self.policy, self.rollout_settings.temperature, self.ranks, self.warn)
        self.guard, self._is_engine_compared = Guard(self.guard_settings), self._engine_factory.runs_the_policy_itself

    def start_engine(self) -> Engine:
        """The engine that `model.engine` names. A subclass may return one of its own."""
        return self._engine_factory.start(self.policy, Path(self.trainer.default_root_dir), lambda: self.stop_requested)

    def training_step(self, step: Step, batch_idx: int) -> dict[str, Any]:
        """For callbacks, returns `credits`: the shaped reward and the sample of each rollout that was kept."""
        groups = self._trained_groups(step)
        samples = {rollout: self._sample(group, rollout) for group in groups for rollout in group.rollouts}
        rewards = [{samples[rollout]: self._reward(group, rollout) for rollout in group.rollouts} for group in groups]
        ordered = list(samples.values())
        size = self.optimizer_settings.rollouts_per_update or len(ordered) or 1
        updates = [ordered[start : start + size] for start in range(0, len(ordered), size)] or [[]]
        learner = Learner(self.objective, self.scorer, self.reference, keeps_old_routes=self._replay == "old_policy")
        with step.timed("score"):
            spare = [] if groups else [self._sample(step.groups[0], rollout) for rollout in step.groups[0].rollouts]
            self._compare_engine_once(ordered or spare)
            learner.prepare(rewards, size, spare)

        means = Means()
        with step.timed("update"):
            for update in updates:
                losses = learner.losses(update, is_first=update is updates[0])
                for name, value in self.update(losses, update is updates[-1]).items():
                    means.add(name, [value])

        shaped = {sample: reward for group in rewards for sample, reward in group.items()}
        add_rollouts(means, step.groups, by_source=step.has_several_sources)
        means.add("masked_fraction", [sample.masked for sample in ordered])
        if self.shaping_settings != ShapingSettings():
            sampled = (self._reward(group, rollout) for group in step.groups for rollout in group.rollouts)
            means.add("shaped_reward", [reward for reward in sampled if reward is not None])
        self.report_step(step, means.compute() | learner.metrics())
        self.guard.check_agreement(learner.scored, self.rollout_settings.max_age)
        if warning := self.guard.flat_warning(ordered):
            self.warn(warning)
        return {"credits": {rollout: (shaped[sample], sample) for rollout, sample in samples.items()}}

    def validation_step(self, step: Step, batch_idx: int) -> None:
        add_rollouts(self.val_means, step.groups, by_source=True)

    @property
    def _replay(self) -> RouteSource | None:
        return self.rollout_settings.routing_replay if self.trainer.state.fn == "fit" else None

    @property
    def _engine_factory(self) -> EngineFactory:
        name = resolve_engine(self.engine_name, self.trainer.strategy.root_device)
        return EngineFactory(name, self.vllm_settings, self.server_settings, self.ranks, self._replay == "engine")

    def _start_collector(self) -> Collector:
        self.family.check_reasoning_tags()
        encoder = Encoder(self.policy, self.policy_settings.context_length, self.rollout_settings.max_new_tokens)
        return Collector(encoder, self.start_engine(), self.ranks)

    def _compare_engine_once(self, samples: list[Sample]) -> None:
        if not self._is_engine_compared:
            self.scorer.compare_paths_once(samples)
            usable = [sample for sample in samples if not self.scorer.has_banned_token(sample)]
            self.guard.check_start(usable, partial(self.scorer.logprobs, self.policy), self.vllm_settings)
            self._is_engine_compared = True

    def _trained_groups(self, step: Step) -> list[Group]:
        key = self.rollout_settings.dynamic_sampling
        groups = trained_groups(step.groups, key, step.size)
        if key is not None:
            step.metrics["kept_groups"] = float(len(groups))
            if len(groups) < step.size:
                self.warn(
                    f"Step {self.global_step + 1} trains on {len(groups)} groups instead of {step.size}: no more of "
                    f"the {len(step.groups)} sampled differ in {key}. Raise model.rollout.max_draws or group_size, "
                    "unless the task is solved or out of reach."
                )
        if clamped := [r.score.reward for g in groups for r in g.rollouts if is_clamped(r, self.shaping_settings)]:
            self.warn(f"Rewards such as {clamped[0]:g} lie outside model.shaping.source_range, and are clamped to it.")
        return groups

    def _reward(self, group: Group, rollout: Rollout) -> float | None:
        if rollout.score.error is not None:
            return None
        limit = self.rollout_settings.token_limit(len(group.encoded), self.policy_settings.context_length)
        return shaped_reward(rollout, limit, self.shaping_settings)

    def _sample(self, group: Group, rollout: Rollout) -> Sample:
        masked = rollout.score.error is not None or (rollout.truncated and self.loss_settings.mask_truncated)
        sample = replace(Sample.of_rollout(group.encoded, rollout), masked=masked)
        if self.scorer.has_banned_token(sample):
            self.warn(f"{group.prompt.id}: the engine sampled a banned media token. That rollout is not trained on.")
            sample.masked = True
        return sample
