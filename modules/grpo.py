"""GRPO: groups of rollouts in, optimizer updates out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from lightning.pytorch import Callback
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omni.modules.advantages import group_advantages
from omni.modules.base import PolicyModule
from omni.modules.drawing import too_long_message
from omni.modules.errors import OmniError
from omni.modules.guards import Guard
from omni.modules.losses import LogProbs, Totals, policy_loss
from omni.modules.metrics import Means, add_agreement, add_rollouts, prefixed, sequence_error
from omni.modules.policy.policy import Policy
from omni.modules.rollout.callback import RolloutCallback
from omni.modules.rollout.choice import EngineName, choose_engine
from omni.modules.rollout.engine import Engine
from omni.modules.rollout.torch_engine import TorchEngine
from omni.modules.rollout.vllm_engine import VLLMEngine
from omni.modules.scoring import Scorer
from omni.modules.settings.objective import AdvantageSettings, LossSettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import GuardSettings, RolloutSettings, VLLMSettings
from omni.modules.settings.training import LoRASettings, OptimizerSettings, ShardingSettings
from omni.modules.types import Group, Sample, Step


class GRPO(PolicyModule):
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
            vllm: The colocated vLLM engine.
            advantage: How rewards become advantages.
            loss: The clipped objective.
            optimizer: AdamW and its schedule.
            guard: When a run stops because engine and trainer disagree.
        """
        super().__init__(name_or_path, policy, lora, sharding, optimizer)
        self.engine_name, self.rollout_settings, self.vllm_settings = engine, rollout, vllm
        self.advantage_settings, self.loss_settings, self.guard_settings = advantage, loss, guard
        self.reference: Policy | None = None

    def configure_callbacks(self) -> Callback:
        return RolloutCallback(self.start_engine, self.rollout_settings)

    def setup(self, stage: str) -> None:
        self._engine = choose_engine(
            self.engine_name, self.trainer.strategy.root_device, self.vllm_settings, self.ranks
        )
        super().setup(stage)

    def configure_model(self) -> None:
        super().configure_model()
        # Lightning restores a checkpoint after this hook, so the copy is of the initial weights.
        if self.loss_settings.kl_coefficient and self.reference is None and self.trainer.state.fn == "fit":
            self.reference = self.parallel.load_reference(self.policy)
        self.scorer = Scorer(self.policy, self.rollout_settings.temperature, self.ranks, self.warn)
        self.guard = Guard(self.guard_settings)

    def start_engine(self) -> Engine:
        if self._engine == "torch":
            return TorchEngine(self.policy)
        return VLLMEngine(self.policy, self.vllm_settings, self.policy_settings.context_length, self.ranks)

    def training_step(self, step: Step, batch_idx: int) -> None:
        samples = [sample for group in step.groups for sample in self._samples(group)]
        size = self.optimizer_settings.rollouts_per_update or len(samples)
        updates = [samples[start : start + size] for start in range(0, len(samples), size)]
        with step.timed("score"):
            self.scorer.compare_paths_once(samples)
            self._score(samples, first_update=updates[0])

        means = Means()
        statistics = Means(("ratio_mean", "clip_fraction", "kl"), self.policy.device, over_ranks=self.ranks.count > 1)
        with step.timed("update"):
            for update in updates:
                for name, value in self.update(self._losses(update, statistics), update is updates[-1]).items():
                    means.add(name, [value])

        add_rollouts(means, step.groups, by_source=step.has_several_sources)
        add_agreement(means, samples)
        means.add("masked_fraction", [sample.masked for sample in samples])
        metrics = means.compute() | statistics.compute() | {"dropped_prompts": float(len(step.dropped))}
        self.report(prefixed("train", metrics) | prefixed("time", {"step": step.elapsed(), **step.seconds}))
        self.guard.check_agreement(samples)
        if warning := self.guard.flat_warning(samples):
            self.warn(warning)

    def on_validation_epoch_start(self) -> None:
        self._val_means, self._val_seconds = Means(), 0.0
        self._val_dropped: list[str] = []

    def validation_step(self, step: Step, batch_idx: int) -> None:
        add_rollouts(self._val_means, step.groups, by_source=True)
        self._val_dropped += step.dropped
        self._val_seconds += step.elapsed()

    def on_validation_epoch_end(self) -> None:
        metrics = self._val_means.compute()
        if not metrics:
            raise OmniError(f"data.val: {too_long_message(self._val_dropped, self.policy_settings.context_length)}")
        # The sanity check serves as the validation before training, but only if it saw every prompt.
        if not self.trainer.sanity_checking or self.trainer.num_sanity_val_batches == self.trainer.num_val_batches:
            metrics["dropped_prompts"] = float(len(self._val_dropped))
            self.report(prefixed("val", metrics) | {"time/validation": self._val_seconds})

    def _samples(self, group: Group) -> Iterator[Sample]:
        advantages = group_advantages([rollout.score.reward for rollout in group.rollouts], self.advantage_settings)
        for rollout, advantage in zip(group.rollouts, advantages, strict=True):
            masked = rollout.score.error is not None or (rollout.truncated and self.loss_settings.mask_truncated)
            sample = Sample(group.encoded, rollout.ids, rollout.logprobs, advantage, masked)
            if self.scorer.has_banned_token(sample):
                self.warn(
                    f"{group.prompt.id}: the engine sampled a banned media token. That rollout is not trained on."
                )
                sample = replace(sample, masked=True)
            yield sample

    def _contributing(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples with a gradient. The other unmasked ones still count in the denominators."""
        return [s for s in samples if not s.masked and (s.advantage or self.loss_settings.kl_coefficient)]

    def _score(self, samples: Sequence[Sample], first_update: Sequence[Sample]) -> None:
        """Old and reference log-probs, for just the samples that need them."""
        threshold = self.loss_settings.sequence_error_threshold
        if threshold is not None:
            needed = [sample for sample in samples if not sample.masked]
        else:  # the first update's own forward pass gives its old log-probs
            needed = self._contributing(samples[len(first_update) :])
        if not needed and not self._contributing(first_update):
            # A broken engine makes every group flat, so agreement must be measured even with nothing to train on.
            needed = [sample for sample in samples if not self.scorer.has_banned_token(sample)][:2]
        for sample, logprobs in self.scorer.logprobs(self.policy, needed).items():
            sample.old_logprobs = logprobs
            sample.masked |= threshold is not None and not sequence_error(sample) <= threshold
        if self.reference is not None:
            for sample, logprobs in self.scorer.logprobs(self.reference, self._contributing(samples)).items():
                sample.reference_logprobs = logprobs

    def _losses(self, update: Sequence[Sample], statistics: Means) -> Iterator[Tensor]:
        """This rank's micro-batch losses, each already divided by the whole update's count."""
        counted = [sample for sample in update if not sample.masked]
        totals = Totals(tokens=sum(len(sample.ids) for sample in counted), rollouts=len(counted))
        contributing = self._contributing(update)
        seen: dict[Sample, Tensor] = {}
        for current in self.scorer.own_passes(self.policy, contributing):
            if next(iter(current)).masked:
                yield 0 * torch.cat(list(current.values())).sum()
                continue
            seen |= {sample: values.detach() for sample, values in current.items()}
            advantages = torch.tensor([sample.advantage for sample in current], device=self.policy.device)
            loss, values = policy_loss(_padded(current), advantages, totals, self.loss_settings)
            for name, per_token in values.items():
                statistics.add(name, per_token)
            yield loss
        if any(sample.old_logprobs is None for sample in contributing):
            for sample, logprobs in self.scorer.exchange(contributing, seen).items():
                sample.old_logprobs = logprobs


def _padded(current: dict[Sample, Tensor]) -> LogProbs:
    values = pad_sequence(list(current.values()), batch_first=True)

    def padded(rows: list[Tensor | None]) -> Tensor | None:
        present = [row for row in rows if row is not None]
        return pad_sequence(present, batch_first=True).to(values.device) if present else None

    old = padded([sample.old_logprobs for sample in current])
    lengths = torch.tensor([len(sample.ids) for sample in current], device=values.device)
    return LogProbs(
        current=values,
        old=values.detach() if old is None else old,
        reference=padded([sample.reference_logprobs for sample in current]),
        mask=torch.arange(values.shape[1], device=values.device) < lengths[:, None],
    )
