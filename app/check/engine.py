"""`omni check --engine`: the log-probs of the engine's decode, of its prefill and of the trainer, side by side.

Decoding is greedy. A prefill of the same context must then give the same top log-prob, even where a tie makes it name
another token, so every engine can be asked through `generate` alone.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Callback

from omni.app.cli import OmniCLI
from omni.datamodules.datamodule import Steps
from omni.modules.engines.engine import Request
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.methods.grpo import GRPO
from omni.modules.rollout.collector import Sampling
from omni.modules.training.passes import Passes
from omni.modules.types.rollouts import Encoded, Group, Step
from omni.modules.types.samples import Sample

_PROMPTS, _NEW_TOKENS, _PLACES = 16, 128, 8
_MEDIAN_BOUND = {torch.float32: 0.01, torch.bfloat16: 0.1}
# In bf16 one token of a healthy MoE can be far off, so it takes whole rollouts, and two of them.
_ROLLOUT_BOUND, _STRAY_ROLLOUTS = math.log(1.25), 2

_DECODE_TRAINER, _PREFILL_TRAINER, _DECODE_PREFILL = "decode / trainer", "prefill / trainer", "decode / prefill"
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
    """Of two sides. `differences` holds each rollout's absolute differences of log-probs."""

    differences: Sequence[Sequence[float]]
    median_bound: float

    @property
    def tokens(self) -> list[float]:
        return [value for rollout in self.differences for value in rollout]

    @property
    def strays(self) -> int:
        return sum(not statistics.fmean(rollout) <= _ROLLOUT_BOUND for rollout in self.differences)

    @property
    def agrees(self) -> bool:
        return statistics.median(self.tokens) <= self.median_bound and self.strays < _STRAY_ROLLOUTS

    def __str__(self) -> str:
        tokens, verdict = self.tokens, "agree" if self.agrees else "DIFFER"
        return (
            f"{verdict:<6}  median {statistics.median(tokens):.1e}, largest {max(tokens):.1e} of {len(tokens)} tokens; "
            f"{self.strays} of {len(self.differences)} rollouts far off"
        )


def fault(comparisons: dict[str, Comparison]) -> str | None:
    differing = frozenset(name for name, comparison in comparisons.items() if not comparison.agrees)
    if not differing or differing in _FAULTS:
        return _FAULTS.get(differing)
    if _DECODE_PREFILL in differing:
        return f"the engine is at fault: its decode and its prefill contradict each other. {_ENGINE_REMEDY}"
    return f"{min(differing)} differ, but too little to tell which is at fault. {_ENGINE_REMEDY}"


class EngineCheck(OmniCLI):
    """A validation of a few training prompts, so that model and engine are placed on the devices as in a run."""

    comparisons: dict[str, Comparison]

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__(["validate", *arguments, "--trainer.logger=false", "--trainer.limit_val_batches=1"])

    def validate(self, ckpt_path: str | None = None, **kwargs: Any) -> None:
        module, data, probe = self.model, self.datamodule, _Probe()
        limit = min(module.rollout_settings.max_new_tokens, _NEW_TOKENS)
        module.rollouts.validation = Sampling(count=1, temperature=0.0, max_new_tokens=limit)
        data.setup("fit")
        self.plan_memory(trains=False)
        self.trainer.callbacks.append(probe)  # type: ignore[attr-defined]
        steps = Steps(1, lambda _: Step(data.stream, _PROMPTS))
        self.trainer.validate(module, steps, ckpt_path=ckpt_path, verbose=False, weights_only=True)
        self.comparisons = probe.comparisons


class _Probe(Callback):
    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Step, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.comparisons = _compare(pl_module, batch.groups)


def _compare(module: GRPO, groups: Sequence[Group]) -> dict[str, Comparison]:
    places = [
        (group, place, context)
        for group in groups
        for place in _places(len(group.rollouts[0].ids))
        if (context := _continued(module.family, group.encoded, group.rollouts[0].ids[:place]))
    ]
    require(places, "No response had a second token to compare. Raise model.rollout.max_new_tokens.")
    prefills = module.rollouts.generate([Request(context, 1, 1) for *_, context in places], temperature=0.0)

    decoded = {group: _sample(group, group.rollouts[0].ids) for group in groups}
    others = {  # where the prefill chose another token
        (group, place): _sample(group, torch.cat([decoded[group].targets[:place], prefill.ids]))
        for (group, place, _), (prefill,) in zip(places, prefills, strict=True)
        if prefill.ids[0] != decoded[group].targets[place]
    }
    module.guard.compare_paths_once(list(decoded.values()), module.policies, module.ranks)
    passes = Passes(module.policy, temperature=1.0, ranks=module.ranks)  # as greedy log-probs have it
    trainer = passes.logprobs([*decoded.values(), *others.values()])

    found: dict[str, dict[Group, list[float]]] = {_DECODE_TRAINER: {}, _PREFILL_TRAINER: {}, _DECODE_PREFILL: {}}
    for (group, place, _), (prefill,) in zip(places, prefills, strict=True):
        decode, again = group.rollouts[0].logprobs[place], prefill.logprobs[0]
        for name, difference in (
            (_DECODE_TRAINER, decode - trainer[decoded[group]][place]),
            (_PREFILL_TRAINER, again - trainer[others.get((group, place), decoded[group])][place]),
            (_DECODE_PREFILL, decode - again),
        ):
            found[name].setdefault(group, []).append(abs(float(difference)))
    bound = _MEDIAN_BOUND[module.policy.compute_dtype]
    return {name: Comparison(list(by_group.values()), bound) for name, by_group in found.items()}


def _sample(group: Group, ids: torch.Tensor) -> Sample:
    return Sample.of_response(group.encoded, ids)


def _places(length: int) -> range:
    """Spread back from the last token, where drift is largest. The first token comes from a prefill anyway."""
    return range(length - 1, 0, -math.ceil(length / _PLACES))


def _continued(family: Family, prompt: Encoded, ids: torch.Tensor) -> Encoded | None:
    """The prompt with the start of a response. None if the engine takes text, and would split it otherwise."""
    text = prompt.text + family.tokenizer.decode(ids)
    takes_text = prompt.media and not family.engine_takes_features
    if takes_text and family.tokenize(text) != family.tokenize(prompt.text) + ids.tolist():
        return None
    return replace(prompt.followed_by(Encoded.of_tokens(ids)), text=text)
