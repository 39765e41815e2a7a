"""`omni check --engine`: the log-probs of the engine's decode, of its prefill and of the trainer, side by side.

Decoding is greedy. A prefill of the same context must then give the same top log-prob, even where a tie makes it name
another token, so every engine can be asked through `generate` alone.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from omni.app.memory.start import plan_start
from omni.app.options.parser import parse_options
from omni.app.run.stops.unplayable import RefuseUnplayable
from omni.datamodules.datamodule import Steps
from omni.modules.engines.engine import Request
from omni.modules.errors import require
from omni.modules.methods.grpo import GRPO
from omni.modules.rollout.collector import Sampling
from omni.modules.rollout.gathering import whole_groups
from omni.modules.settings.rollout import GuardSettings
from omni.modules.training.passes import Passes
from omni.modules.types.rollouts import Group, Rollout, Step
from omni.modules.types.samples import Sample

_PROMPTS = 16
_NEW_TOKENS = 128
_PLACES = 8  # the tokens of each response that are prefilled again
_MEDIAN_BOUND = {torch.float32: 0.01, torch.bfloat16: 0.1}
# In bf16 one token of a healthy MoE can be far off, so it takes whole rollouts, and two of them.
_ROLLOUT_BOUND = math.log(GuardSettings().max_prob_error or math.inf)  # the shipped guard's
_STRAY_ROLLOUTS = 2

_DECODE_TRAINER = "decode / trainer"
_PREFILL_TRAINER = "prefill / trainer"
_DECODE_PREFILL = "decode / prefill"
_ENGINE_REMEDY = "Check model.vllm.engine_kwargs and the versions in constraints.txt, or use --model.engine torch."
_FAULTS = {
    frozenset({_DECODE_TRAINER, _DECODE_PREFILL}): (
        "the engine's decode is at fault: it contradicts both the engine's own prefill and the trainer. Suspect its "
        f"caches: the Mamba state must be float32, and keys and values not quantised. {_ENGINE_REMEDY}"
    ),
    frozenset({_PREFILL_TRAINER, _DECODE_PREFILL}): (
        "the engine's prefill is at fault: it contradicts both the engine's own decode and the trainer. Suspect "
        f"chunked prefill and the prefix cache. {_ENGINE_REMEDY}"
    ),
    frozenset({_DECODE_TRAINER, _PREFILL_TRAINER}): (
        "the trainer's side is at fault: the engine agrees with itself, so the trainer computes another model than "
        "the one it hands over. If --model.engine torch agrees, the weights or model.vllm.engine_kwargs change it on "
        "the way. If not, try --trainer.precision 32-true and --model.policy.share_prompts never."
    ),
}


@dataclass(frozen=True)
class Comparison:
    """How far two sides are apart. `differences` holds each rollout's absolute differences of log-probs."""

    differences: Sequence[Sequence[float]]
    median_bound: float

    @property
    def tokens(self) -> list[float]:
        return [value for rollout in self.differences for value in rollout]

    @property
    def strays(self) -> int:
        """The number of rollouts that are far off as a whole, or not finite."""
        return sum(not statistics.fmean(rollout) <= _ROLLOUT_BOUND for rollout in self.differences)

    @property
    def agrees(self) -> bool:
        return statistics.median(self.tokens) <= self.median_bound and self.strays < _STRAY_ROLLOUTS

    def __str__(self) -> str:
        tokens = self.tokens
        verdict = "agree" if self.agrees else "DIFFER"
        return (
            f"{verdict:<6}  median {statistics.median(tokens):.1e}, largest {max(tokens):.1e} of {len(tokens)} tokens; "
            f"{self.strays} of {len(self.differences)} rollouts far off"
        )


def fault(comparisons: dict[str, Comparison]) -> str | None:
    """Names the side at fault and the remedy, or None if all three agree."""
    differing = frozenset(name for name, comparison in comparisons.items() if not comparison.agrees)
    if not differing or differing in _FAULTS:
        return _FAULTS.get(differing)
    if _DECODE_PREFILL in differing:
        return f"the engine is at fault: its decode and its prefill contradict each other. {_ENGINE_REMEDY}"
    return f"{min(differing)} differ, but too little to tell which is at fault. {_ENGINE_REMEDY}"


def compare_engine(arguments: Sequence[str]) -> dict[str, Comparison]:
    """Validates a few training prompts, so that model and engine are placed on the devices as in a run.

    Every rank calls this. The first gets the comparisons, and the others none.
    """
    options = parse_options(arguments, "validate", overrides={"trainer": {"logger": False, "limit_val_batches": 1}})
    probe = _Probe()
    trainer = options.build_trainer([RefuseUnplayable(options.data), probe])
    options.data.setup("fit")
    module = plan_start(options, trainer, trains=False).build_grpo()
    rollout = options.model.rollout
    limit = min(rollout.max_new_tokens, _NEW_TOKENS)
    module.guard_settings = GuardSettings(max_prob_error=None)  # or wrong CUDA graphs would be left before the check
    module.val_sampling = Sampling(count=1, temperature=0.0, max_new_tokens=limit, max_turns=rollout.max_turns)
    steps = Steps(1, lambda _: Step(options.data.stream, _PROMPTS))
    trainer.validate(module, steps, ckpt_path=options.ckpt_path, verbose=False, weights_only=True)
    return probe.comparisons if trainer.is_global_zero else {}


class _Probe(Callback):
    """Makes the comparisons once the validation has decoded its prompts, while the engine still runs."""

    def __init__(self) -> None:
        self.comparisons: dict[str, Comparison] = {}

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Step, *_: Any, **__: Any
    ) -> None:
        module = cast(GRPO, pl_module)
        self.comparisons = _compare(module, whole_groups(batch.groups, module.ranks))


def _compare(module: GRPO, groups: Sequence[Group]) -> dict[str, Comparison]:
    """Has the engine prefill up to some tokens of each decoded response, and the trainer score both results."""
    places = [
        (group, token, group.encoded.followed_by(_start_of(group, token).tail))
        for group in groups
        for token in _places(len(group.rollouts[0].ids))
    ]
    require(places, "No response had a second token to compare. Raise model.rollout.max_new_tokens.")
    prefills = module.generate_rollouts([Request(context, 1, 1) for *_, context in places], temperature=0.0)

    decoded = {group: Sample.of_rollout(group.encoded, group.rollouts[0]) for group in groups}
    others = {  # where the prefill chose another token
        (group, token): _start_of(group, token, prefill)
        for (group, token, _), (prefill,) in zip(places, prefills, strict=True)
        if prefill.ids[0] != decoded[group].targets[token]
    }
    module.guard.compare_paths_once(list(decoded.values()), module.policies, module.ranks)
    passes = Passes(module.policy, temperature=1.0, ranks=module.ranks)  # as greedy log-probs have it
    trainer = passes.logprobs([*decoded.values(), *others.values()])

    found: dict[str, dict[Group, list[float]]] = {_DECODE_TRAINER: {}, _PREFILL_TRAINER: {}, _DECODE_PREFILL: {}}
    for (group, token, _), (prefill,) in zip(places, prefills, strict=True):
        in_decode = group.rollouts[0].logprobs[token]
        for name, difference in (
            (_DECODE_TRAINER, in_decode - trainer[decoded[group]][token]),
            (_PREFILL_TRAINER, prefill.logprobs[0] - trainer[others.get((group, token), decoded[group])][token]),
            (_DECODE_PREFILL, in_decode - prefill.logprobs[0]),
        ):
            found[name].setdefault(group, []).append(abs(float(difference)))
    bound = _MEDIAN_BOUND[module.policy.compute_dtype]
    return {name: Comparison(list(by_group.values()), bound) for name, by_group in found.items()}


def _places(length: int) -> range:
    """The tokens to compare, spread back from the last, where drift is largest. The first is a prefill's anyway."""
    return range(length - 1, 0, -math.ceil(length / _PLACES))


def _start_of(group: Group, count: int, then: Rollout | None = None) -> Sample:
    """A response's first sampled tokens, with the results that it has read before the next. `then` is that next one."""
    (rollout,) = group.rollouts
    ids = rollout.ids[:count] if then is None else torch.cat([rollout.ids[:count], then.ids])
    read = tuple(observation for observation in rollout.observations if observation.after <= count)
    return Sample.of_rollout(group.encoded, Rollout(ids, rollout.logprobs[: len(ids)], True, observations=read))
