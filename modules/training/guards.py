"""Notices a run that goes on without being able to learn."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from omni.modules.algorithm.metrics import sequence_error
from omni.modules.algorithm.objective import Tell, in_one_process
from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import OmniError, require
from omni.modules.policy.batching import by_prefix
from omni.modules.policy.policy import Policy
from omni.modules.settings.rollout import HEALTHY_PROB_ERROR, GuardSettings, VLLMSettings
from omni.modules.training.homes import Homes
from omni.modules.training.packing import Sharing
from omni.modules.training.reference import LogProbSource
from omni.modules.training.startup.paths import shared_prompt_fault
from omni.modules.types.samples import Sample

_LOST_SHARING = 2  # the factor in tokens above which a run warns
_START_PROBES = 8
_COMPARED_ROLLOUTS = 2
_COMPARED_TOKENS = 256


class Guard:
    """Stops or warns a GRPO run whose engine or fast path is broken. It lives as long as the run."""

    def __init__(self, settings: GuardSettings, warn: Callable[[str], None]) -> None:
        self.settings = settings
        self.warn = warn
        self._has_compared_paths = False
        self._has_compared_engine = False
        self._has_warned_of_sharing = False
        self._disagreeing_steps = 0

    def compare_paths_once(self, samples: Sequence[Sample], policies: Sequence[Policy], ranks: Ranks) -> None:
        """Try the shared-prompt path on one group, and switch it off in all `policies` if it is wrong.

        A GPU's kernels are not the ones that the tests ran. The group is the first, or the first with a tool's result.
        """
        policy = policies[0]
        groups = by_prefix([sample for sample in samples if sample.target_count > 1])
        if self._has_compared_paths or not policy.shares_prompts or not groups:
            return
        self._has_compared_paths = True
        group = max(groups, key=lambda group: any(map(_has_observations, group)))
        chosen = sorted(group, key=_has_observations, reverse=True)[:_COMPARED_ROLLOUTS]
        probes = list(map(_probe, Homes(ranks).everywhere(chosen)))
        if fault := next(filter(None, ranks.gather(lambda: shared_prompt_fault(policy, probes))), None):
            self.warn(f"The shared-prompt path is switched off, because {fault}. Training goes on, more slowly.")
            for each in policies:
                each.stop_sharing_prompts(fault)

    def engine_fault(self, samples: Sequence[Sample], trainer: LogProbSource, tell: Tell) -> str | None:
        """How far engine and trainer differ on these fresh samples, if that is more than the settings allow."""
        limit = self.settings.max_prob_error
        if limit is None or not samples:
            return None
        # A few from all over the step can clear the engine, but it takes all of them to find it at fault.
        stride = math.ceil(len(samples) / _START_PROBES)
        for probes in (samples[::-stride], samples):
            found = trainer.logprobs(probes)
            scored = [replace(sample, old_logprobs=found[sample]) for sample in probes]
            if (typical := statistics.median(tell(scored, sequence_error))) <= limit:
                return None
        return (
            f"their token probabilities typically differ by a factor of {typical:.3g}, and "
            f"model.guard.max_prob_error allows {limit}"
        )

    def compare_engine_once(
        self, samples: Sequence[Sample], trainer: LogProbSource, vllm: VLLMSettings, tell: Tell = in_one_process
    ) -> None:
        """Stop before the first update if the engine disagrees. A fault of its kernels will not pass with patience."""
        if self._has_compared_engine or not samples:
            return
        self._has_compared_engine = True
        if not (fault := self.engine_fault(samples, trainer, tell)):
            return
        remedies = [
            *([] if vllm.enforce_eager else ["--model.vllm.enforce_eager true"]),
            *(["--model.vllm.prefix_caching false"] if vllm.prefix_caching else []),
            *(["an empty model.vllm.engine_kwargs"] if vllm.engine_kwargs else []),
            "--model.engine torch",
        ]
        raise OmniError(
            f"vLLM and the trainer disagree from the start: {fault}. No update was made. Try, in this order: "
            f"{'; '.join(remedies)}. `omni check --engine` names the side at fault."
        )

    def check_sharing(self, sharing: Sharing, budget: int, team_size: int = 1) -> None:
        """Say once if the token budget cuts groups so finely that most of what sharing would save is lost."""
        if self._has_warned_of_sharing or sharing.tokens <= _LOST_SHARING * sharing.ideal_tokens:
            return
        self._has_warned_of_sharing = True
        short_of_that = "; any raise towards that helps" if team_size == 1 else ""
        self.warn(
            f"Prompt sharing is lost to the token budget: this step trains on {sharing.tokens:,} tokens instead of "
            f"{sharing.ideal_tokens:,}, {sharing.tokens / sharing.ideal_tokens:.1f} times as many. With "
            f"model.policy.micro_batch_tokens {budget}, few responses fit beside their prompt, which runs again in "
            f"each micro-batch. If memory allows, raise it to {sharing.ideal_budget}{short_of_that}."
        )

    def check_agreement(self, samples: Sequence[Sample], are_old: bool, tell: Tell = in_one_process) -> None:
        """After each step: stop if engine and trainer have disagreed for `patience` steps in a row."""
        errors = tell([sample for sample in samples if sample.old_logprobs is not None], sequence_error)
        limit = self.settings.max_prob_error
        if limit is None or not errors:
            return
        # The median: in bf16 one token of a healthy MoE can carry a mean far past any limit.
        typical = statistics.median(errors)
        self._disagreeing_steps = 0 if typical <= limit else self._disagreeing_steps + 1
        if_ahead = (
            "With model.rollout.max_age or carry_over, that includes how far the policy has moved since: lower it or "
            "the learning rate, or raise the limit. "
        )
        require(
            self._disagreeing_steps < self.settings.patience,
            f"Engine and trainer have disagreed for {self._disagreeing_steps} steps: their token probabilities "
            f"typically differ by a factor of {typical:.3g}, where a healthy run stays below {HEALTHY_PROB_ERROR} and "
            f"model.guard.max_prob_error allows {limit}. The rollouts do not come from the policy being trained. "
            f"{if_ahead if are_old else ''}"
            "Check model.vllm.engine_kwargs and the versions in constraints.txt, or use --model.engine torch.",
        )


def _has_observations(sample: Sample) -> bool:
    return len(sample.tail) > sample.target_count


def _probe(sample: Sample) -> Sample:
    """The start of a single reply, or the end of an episode with all that it has read."""
    if not _has_observations(sample):
        return Sample.of_response(sample.prefix, sample.targets[:_COMPARED_TOKENS])
    is_late = sample.is_target.cumsum(0) > sample.target_count - _COMPARED_TOKENS
    return Sample(sample.prefix, sample.tail, sample.is_target & is_late)
