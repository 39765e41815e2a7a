"""Notices a run that goes on without being able to learn."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from omni.modules.algorithm.metrics import sequence_error
from omni.modules.errors import OmniError, require
from omni.modules.settings.rollout import HEALTHY_PROB_ERROR, GuardSettings, VLLMSettings
from omni.modules.types.samples import Sample

_FLAT_STEPS = 5
_START_PROBES = 8

Score = Callable[[Sequence[Sample]], Mapping[Sample, Tensor]]


class Guard:
    def __init__(self, settings: GuardSettings) -> None:
        self.settings = settings
        self._disagreeing_steps = 0
        self._flat_steps = 0

    def check_start(self, samples: Sequence[Sample], score: Score, vllm: VLLMSettings) -> None:
        """Before any update. A fault of vLLM's kernels will not pass with patience."""
        limit = self.settings.max_prob_error
        if limit is None or not samples:
            return
        # A few from all over the step can clear the engine, but it takes all of them to stop the run.
        for probes in (samples[:: -math.ceil(len(samples) / _START_PROBES)], samples):
            errors = (sequence_error(replace(sample, old_logprobs=own)) for sample, own in score(probes).items())
            if (typical := statistics.median(errors)) <= limit:
                return
        remedies = [
            *([] if vllm.enforce_eager else ["--model.vllm.enforce_eager true"]),
            *(["--model.vllm.prefix_caching false"] if vllm.prefix_caching else []),
            *(["an empty model.vllm.engine_kwargs"] if vllm.engine_kwargs else []),
            "--model.engine torch",
        ]
        raise OmniError(
            f"vLLM and the trainer disagree from the start: their token probabilities typically differ by a factor of "
            f"{typical:.3g}, and model.guard.max_prob_error allows {limit}. No update was made. Try, in this order: "
            f"{'; '.join(remedies)}. `omni check --engine` names the side at fault."
        )

    def check_agreement(self, samples: Sequence[Sample], max_age: int) -> None:
        errors = [sequence_error(sample) for sample in samples if sample.old_logprobs is not None]
        limit = self.settings.max_prob_error
        if limit is None or not errors:
            return
        # The median: in bf16 one token of a healthy MoE can carry a mean far past any limit.
        typical = statistics.median(errors)
        self._disagreeing_steps = 0 if typical <= limit else self._disagreeing_steps + 1
        if_ahead = (
            "With model.rollout.max_age, that includes how far the policy has moved since: lower it or the learning "
            "rate, or raise the limit. "
        )
        require(
            self._disagreeing_steps < self.settings.patience,
            f"Engine and trainer have disagreed for {self._disagreeing_steps} steps: their token probabilities "
            f"typically differ by a factor of {typical:.3g}, where a healthy run stays below {HEALTHY_PROB_ERROR} and "
            f"model.guard.max_prob_error allows {limit}. The rollouts do not come from the policy being trained. "
            f"{if_ahead if max_age else ''}"
            "Check model.vllm.engine_kwargs and the versions in constraints.txt, or use --model.engine torch.",
        )

    def flat_warning(self, samples: Sequence[Sample]) -> str | None:
        self._flat_steps = 0 if any(sample.advantage for sample in samples) else self._flat_steps + 1
        if self._flat_steps != _FLAT_STEPS:
            return None
        return (
            f"For {_FLAT_STEPS} steps, all rollouts of each prompt have had the same reward, so there is nothing to "
            "learn from. Unless the task is solved, read the run's rollouts/ folder: data.rewards may expect "
            "another format, or model.rollout.max_new_tokens may cut the answers off."
        )
