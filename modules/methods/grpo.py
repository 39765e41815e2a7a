"""GRPO: groups of rollouts in, optimizer updates out."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from lightning.pytorch import Callback

from omni.modules.algorithm.metrics import Means, add_rollouts
from omni.modules.algorithm.objective import Objective
from omni.modules.algorithm.shaping import trained_groups
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.choice import EngineFactory, resolve_engine
from omni.modules.engines.engine import Engine, Request
from omni.modules.errors import require
from omni.modules.methods.base import PolicyModule
from omni.modules.policy.policy import Policy
from omni.modules.rollout.callback import RolloutCallback
from omni.modules.rollout.collector import Collector, Sampling
from omni.modules.rollout.residency import Residency
from omni.modules.rollout.watch import RewardWatch
from omni.modules.settings.combinations import check_combination, check_engine, check_shaping, check_teacher
from omni.modules.settings.lora import LoRASettings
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
from omni.modules.settings.teacher import TeacherSettings
from omni.modules.settings.training import OptimizerSettings, ShardingSettings
from omni.modules.training.guards import Guard
from omni.modules.training.homes import Homes
from omni.modules.training.intake import Intake
from omni.modules.training.learner import Learner
from omni.modules.training.packing import Sharing
from omni.modules.training.passes import Passes
from omni.modules.training.reference import FrozenCopy, LogProbSource, WithoutAdapters
from omni.modules.training.startup.splitting import check_splittable
from omni.modules.training.teachers.loading import CheckedTeachers
from omni.modules.training.teachers.scoring import Scored, Teachers, without_states
from omni.modules.types.rollouts import Group, Rollout, Step
from omni.modules.types.samples import Credit, Sample


class GRPO(PolicyModule):
    """Reinforcement learning with any objective of the GRPO family."""

    val_metrics = (
        "reward",
        "accuracy",
        "no_answer_fraction",
        "response_length",
        "truncated_response_fraction",
        "grader_error_fraction",
        "teacher_kl",
        "blind_accuracy",
        "blind_reward",
        "media_reliance",
    )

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
        teacher: TeacherSettings = TeacherSettings(),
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
            teacher: On-policy distillation.
            optimizer: AdamW and its schedule.
            guard: When a run stops because engine and trainer disagree.
        """
        super().__init__(name_or_path, policy, lora, sharding, optimizer)
        check_combination(rollout, advantage, loss, optimizer)
        check_teacher(teacher, rollout, advantage, loss)
        check_shaping(shaping, advantage)
        check_engine(engine, rollout, server, loss)
        self.engine_name = engine
        self.rollout_settings = rollout
        self.vllm_settings = vllm
        self.server_settings = server
        self.shaping_settings = shaping
        self.loss_settings = loss
        self.teacher_settings = teacher
        self.guard_settings = guard
        self.objective = Objective(advantage, loss, rollout.max_new_tokens, teacher)
        self.val_sampling: Sampling | None = None  # an evaluation's own, in place of that of the settings
        self._rollout_callback: RolloutCallback | None = None
        self._residency: Residency | None = None
        self.guard = Guard(guard, self.warn)
        self._reward_watch = RewardWatch(self.warn)  # each run gets its own in `setup`
        self.reference: Policy | None = None  # a frozen copy of the initial model, where a KL penalty needs one
        self._checked_teachers: CheckedTeachers | None = None
        self._loaded_teachers: Teachers | None = None  # they are no submodules: no strategy is to manage them
        self._policy_encoder: Encoder | None = None

    def training_step(self, step: Step, batch_idx: int) -> dict[str, dict[Rollout, Credit]]:
        """Train on a step that the `RolloutCallback` has filled. Callbacks get the `Credit` of each kept rollout."""
        groups = self._select(step)
        intake = self._intake
        means = Means()
        own_means = Means()  # of what differs between ranks: the samples that each has run, or is the home of
        scored = self._scored_by_teachers(step, groups, means)

        with self.residency.training():
            with step.timed("score"):
                learner = self._learner(scored)
                comparable = intake.comparable(scored.samples or intake.samples(step.groups[:1]))
                self._compare_once(comparable)
                samples = learner.score_for_advantages(scored.samples)
                samples = intake.with_advantages(samples, groups)
                samples = learner.score_for_loss(samples)
                probes = learner.probe_agreement(samples, comparable)
            with step.timed("update"):
                self._report_sharing(means, learner.sharing(samples))
                samples = learner.train(samples, self.update, means, own_means)

        if self._teachers():
            learner.teacher_gaps.add_to(means, self.ranks, by_source=step.has_several_sources)
        self._add_metrics(means, own_means, step, samples, probes)
        self.report_step(step, means.compute() | own_means.pooled(self.ranks).compute() | learner.expert_metrics())
        with self.failing_after_step():
            self._check_agreement(samples + probes)
        self._reward_watch.after_step(step.groups)

        rollouts = [rollout for group in groups for rollout in group.rollouts]
        rewards = chain.from_iterable(map(intake.shaped_rewards, groups))
        credits = map(Credit, rewards, map(without_states, samples))
        return {"credits": dict(zip(rollouts, credits, strict=True))}

    def validation_step(self, step: Step, batch_idx: int) -> None:
        add_rollouts(self.val_means, step.groups, by_source=True)
        if teachers := self._teachers():
            self.residency.make_room()
            samples = self._intake.samples(step.groups, warns=False)
            gaps = teachers.measure(step.groups, samples, self._passes(self.policy))
            gaps.add_to(self.val_means, self.ranks, by_source=True)
        if self.val_sampling is None:  # an evaluation explains its own results
            self._reward_watch.add_validation(step.groups)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self._reward_watch.after_validation()

    def on_train_end(self) -> None:
        self._reward_watch.after_training()

    def configure_callbacks(self) -> Callback:
        super().configure_callbacks()
        validation = self.val_sampling or Sampling.for_validation(self.rollout_settings)
        self._rollout_callback = RolloutCallback(self, self.rollout_settings, validation)
        return self._rollout_callback

    def setup(self, stage: str) -> None:
        self._engine_factory.check_device(self.trainer.strategy.root_device)
        super().setup(stage)
        self._engine_factory.check_family(self.family, self.trainer.strategy.root_device, self.parallel.compute_dtype)
        require(
            self._replay is None or self.family.layers.moe_layers,
            "model.rollout.routing_replay needs a model with experts whose family can replay them, which "
            f"{self.name_or_path} is not. Set it to null.",
        )
        self.guard = Guard(self.guard_settings, self.warn)
        self._reward_watch = RewardWatch(
            self.warn, self.objective.advantage_settings.subtract_group_mean, self.ranks, self.teacher_settings
        )
        self._residency = None
        self._loaded_teachers = None
        self._policy_encoder = None
        self._checked_teachers = None
        if self.teacher_settings and self.val_sampling is None:  # an evaluation needs no teacher, which may be gone
            has_adapters = bool(self.lora_settings.rank)
            self._checked_teachers = CheckedTeachers.of(self.teacher_settings, self.family, has_adapters, self.warn)
            for family in self._checked_teachers.families.values():
                check_splittable(family, self.team_size, self.ranks.count)
        if self.sharding_settings.offload_by_phase and not (
            self.parallel.can_park or self.sharding_settings.cpu_offload
        ):
            self.warn("model.sharding.offload_by_phase does nothing under DeepSpeed. Use trainer.strategy fsdp.")

    def configure_model(self) -> None:
        super().configure_model()
        needs_copy = self.loss_settings.kl_coefficient and not self.policy.adapters and self.trainer.state.fn == "fit"
        # Lightning restores a checkpoint after this hook, so the copy is of the initial weights.
        if needs_copy and self.reference is None:
            self.reference = self.parallel.load_reference(self.policy)
            self.reference.team = self.policy.team
        if self.policy_settings.share_prompts == "always" and not self.policy.can_share_prompts:
            self.warn("This model has layers that cannot share a prompt between responses. Using the plain path.")

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._teachers()  # before the engine takes its share of the GPU

    def teardown(self, stage: str) -> None:
        self._loaded_teachers = None
        self._policy_encoder = None

    @property
    def residency(self) -> Residency:
        """What is on the GPU in each phase. Each run gets its own, once the models are in place."""
        if self._residency is None:
            self._residency = Residency(
                self.policy,
                self.reference,
                lambda: self.trainer.optimizers,
                self._offloads,
                self.parallel.can_park_trained,
            )
        return self._residency

    def start_collector(self) -> Collector:
        """For the rollout callback, at a run's first batch."""
        self.family.check_reasoning_tags()
        engine = self.residency.start_engine(self.start_engine, needs_room=self._engine_factory.name == "vllm")
        return Collector(self._run_encoder(), engine, self.ranks)

    def start_engine(self) -> Engine:
        """The engine that `model.engine` names. A subclass may return one of its own."""
        return self._engine_factory.start(self.policy, Path(self.trainer.default_root_dir), lambda: self.stop_requested)

    def generate_rollouts(self, requests: Sequence[Request], temperature: float) -> list[list[Rollout]]:
        """Ungraded rollouts from a freshly refitted engine, whose caches are empty. For hooks of a validation batch.

        Every rank must call it with the same requests, and gets all the rollouts.
        """
        assert self._rollout_callback is not None, "the engine starts with the first batch"
        return self._rollout_callback.generate(requests, temperature)

    def engine_fault(self, groups: Sequence[Group], temperature: float) -> str | None:
        """For the rollout callback: how engine and trainer disagree on these groups, if they do."""
        comparable = self._intake.comparable(self._intake.samples(groups, warns=False))
        samples = _sampled_at(self.global_step, comparable) or comparable
        self.guard.compare_paths_once(samples, self.policies, self.ranks)
        return self.guard.engine_fault(samples, Passes(self.policy, temperature, self.ranks), self._homes.tell)

    def _select(self, step: Step) -> list[Group]:
        """The groups to train on: all, or under dynamic sampling those whose rollouts differ."""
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
                self._reward_watch.after_giving_up(step.groups, [group for group in step.groups if group not in groups])
        return groups

    def _run_encoder(self) -> Encoder:
        """That of the policy. Each run gets its own, and so its own cache of features."""
        if self._policy_encoder is None:
            limit = self.rollout_settings.max_new_tokens
            self._policy_encoder = Encoder(self.policy, self.policy_settings.context_length, limit)
        return self._policy_encoder

    def _teachers(self) -> Teachers | None:
        """Those of this run, which are loaded when they are first asked for. All ranks must ask."""
        if self._checked_teachers is not None and self._loaded_teachers is None:
            parks = self.parallel.can_park_teacher and (self.policy.device.type != "cpu" or self._offloads)
            temperature = self.rollout_settings.temperature
            self._loaded_teachers = self._checked_teachers.load(
                self._run_encoder(), self.parallel.load_teacher, temperature, parks, self.ranks, self.warn
            )
        return self._loaded_teachers

    def _scored_by_teachers(self, step: Step, groups: Sequence[Group], means: Means) -> Scored:
        """The groups' samples, with the scores of any teachers."""
        samples = self._intake.samples(groups)
        if (teachers := self._teachers()) is None:
            return Scored(samples, {}, [])
        with step.timed("teacher"):
            scored = teachers.score(groups, samples, keeps_states=self.teacher_settings.divergence != "sampled")
        means.add("teacher_unread_fraction", scored.unread)
        return scored

    def _learner(self, scored: Scored) -> Learner:
        reference: LogProbSource | None = None
        if self.reference is not None:
            reference = FrozenCopy(self._passes(self.reference), self.residency.reference_present)
        elif self.policy.adapters:
            reference = WithoutAdapters(self._passes(self.policy))
        update_size = self.optimizer_settings.rollouts_per_update or max(len(scored.samples), 1)
        keeps_old_routes = self._replay == "old_policy"
        comparer = scored.comparer(self.teacher_settings, self.policy.device)
        return Learner(self.objective, self._passes(self.policy), reference, update_size, keeps_old_routes, comparer)

    def _passes(self, policy: Policy) -> Passes:
        return Passes(policy, self.rollout_settings.temperature, self.ranks)

    def _compare_once(self, samples: Sequence[Sample]) -> None:
        self.guard.compare_paths_once(samples, self.policies, self.ranks)
        if not self._engine_factory.runs_the_policy_itself:
            fresh = _sampled_at(self.global_step, samples)
            self.guard.compare_engine_once(fresh, self._passes(self.policy), self.vllm_settings, self._homes.tell)

    def _check_agreement(self, samples: Sequence[Sample]) -> None:
        """After the updates. Older rollouts also show how far the policy has moved, so they count only if all are."""
        compared = [sample for sample in samples if sample.old_logprobs is not None]
        fresh = _sampled_at(self.global_step - 1, compared)
        self.guard.check_agreement(fresh or compared, not fresh, self._homes.tell)

    def _report_sharing(self, means: Means, sharing: Sharing) -> None:
        settings = self.policy_settings
        wanted = settings.micro_batch_tokens_for(sharing.ideal_budget, self.team_size)
        self.guard.check_sharing(sharing._replace(ideal_budget=wanted), settings.micro_batch_tokens, self.team_size)
        if sharing.tokens:
            means.add("prompt_sharing_saving", [sharing.unshared_tokens / sharing.tokens])

    def _add_metrics(
        self, means: Means, own_means: Means, step: Step, samples: list[Sample], probes: list[Sample]
    ) -> None:
        """Rewards are those of all that was sampled, whether or not it was trained on."""
        add_rollouts(means, step.groups, by_source=step.has_several_sources)
        means.add("masked_fraction", [sample.masked for sample in samples])
        if self.shaping_settings != ShapingSettings():
            shaped = chain.from_iterable(map(self._intake.shaped_rewards, step.groups))
            means.add("shaped_reward", [reward for reward in shaped if reward is not None])
        self.objective.add_advantage_metrics(own_means, self._homes.held(samples))
        self.objective.add_agreement_metrics(own_means, self._homes.held(samples + probes))

    @property
    def _intake(self) -> Intake:
        return Intake(self.policy, self.objective, self.rollout_settings, self.shaping_settings, self._homes, self.warn)

    @property
    def _offloads(self) -> bool:
        return bool(self.sharding_settings.offload_by_phase) and self.parallel.can_park

    @property
    def _replay(self) -> RouteSource | None:
        return self.rollout_settings.routing_replay if self.trainer.state.fn == "fit" else None

    @property
    def _engine_factory(self) -> EngineFactory:
        name = resolve_engine(self.engine_name, self.trainer.strategy.root_device)
        return EngineFactory(name, self.vllm_settings, self.server_settings, self.ranks, self._replay == "engine")

    @property
    def _homes(self) -> Homes:
        return Homes(self.ranks)


def _sampled_at(policy_version: int, samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.policy_version == policy_version]
