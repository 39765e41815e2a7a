"""Supervised fine-tuning: conversations in, optimizer updates out."""

from collections.abc import Sequence
from functools import partial

import torch

from omni.modules.algorithm.metrics import Means
from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.prompts import take_usable
from omni.modules.methods.base import PolicyModule
from omni.modules.settings.lora import LoRASettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.training import OptimizerSettings, ShardingSettings
from omni.modules.training.passes import Losses, Passes
from omni.modules.types.prompts import Prompt
from omni.modules.types.rollouts import Step
from omni.modules.types.samples import Sample

_Row = tuple[Prompt, list[Sample]]


class SFT(PolicyModule):
    """Supervised fine-tuning on the assistant's turns."""

    val_metrics = ("loss",)
    uses_rewards = False

    def __init__(
        self,
        name_or_path: str,
        *,
        policy: PolicySettings = PolicySettings(),
        lora: LoRASettings = LoRASettings(),
        sharding: ShardingSettings = ShardingSettings(),
        optimizer: OptimizerSettings = OptimizerSettings(),
    ) -> None:
        """The model, trained on the mean negative log-likelihood of all assistant tokens.

        Args:
            name_or_path: A Hugging Face model name or folder, or `builtin:tiny-omni`.
            policy: How the model is loaded and run.
            lora: Low-rank adapters, trained in place of the weights.
            sharding: How the model is spread over the ranks under FSDP.
            optimizer: AdamW and its schedule. `rollouts_per_update` counts rows.
        """
        super().__init__(name_or_path, policy, lora, sharding, optimizer)
        self._encoder: Encoder | None = None  # with its feature cache, from a run's first batch on

    def training_step(self, step: Step, batch_idx: int) -> None:
        rows = self._draw(step)
        size = self.optimizer_settings.rollouts_per_update or len(rows)
        means = Means()
        with step.timed("update"):
            for start in range(0, len(rows), size):
                losses = self._losses(_samples(rows[start : start + size]))
                means.add_each(self.update(losses, ends_step=start + size >= len(rows)))
        means.add("response_length", [sum(sample.target_count for sample in samples) for _, samples in rows])
        self.report_step(step, means.compute())

    def validation_step(self, step: Step, batch_idx: int) -> None:
        rows = self._draw(step)
        logprobs = self._passes.logprobs(_samples(rows))
        losses = iter(self._passes.homes.tell(_samples(rows), lambda sample: -float(logprobs[sample].double().mean())))
        for prompt, samples in rows:
            own = [next(losses) for _ in samples]
            for name in ("loss", f"{prompt.source}/loss"):
                self.val_means.add_means(name, own, [sample.target_count for sample in samples])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._encoder = None

    @property
    def _passes(self) -> Passes:
        return Passes(self.policy, temperature=1.0, ranks=self.ranks)

    @torch.inference_mode(False)  # the cached features outlive a validation
    @torch.no_grad()
    def _draw(self, step: Step) -> list[_Row]:
        context_length = self.policy_settings.context_length
        if self._encoder is None:
            self._encoder = Encoder(self.policy, context_length, max_new_tokens=1)
        step.start_clock()
        with step.timed("encode"), outer_weights_gathered(self.policy):
            encode = partial(conversation_samples, self._encoder)
            return take_usable(step, encode, context_length, self.ranks, clips=self._encoder.clips)

    def _losses(self, samples: Sequence[Sample]) -> Losses:
        """This rank's micro-batch losses, each already divided by the whole update's token count."""
        weight = -1 / sum(sample.target_count for sample in samples)
        share = self._passes.share(samples)
        return self._passes.losses(share, lambda logprobs: weight * torch.cat(list(logprobs.values())).sum())


def _samples(rows: Sequence[_Row]) -> list[Sample]:
    return [sample for _, samples in rows for sample in samples]
