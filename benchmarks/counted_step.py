"""One step of a recipe at the real model's sizes, on the rehearsal's simulated GPU, with its work counted.

Only the first rank runs. It has the dearest micro-batch of every pass, so the others wait for it. Its experts get their
even share of tokens. Prompts are plain tokens, so the towers are moved but not run. So are the results of tools,
which stand in the middle of each rollout: no episode is played. A supervised row is drawn as a group of one.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from omni.app.fit import fit
from omni.app.options.options import Options
from omni.app.options.parser import parse_options
from omni.modules import GRPO, SFT
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.engine import Engine, Request
from omni.modules.methods.base import PolicyModule
from omni.modules.policy.batching import plain_batch, row_length
from omni.modules.rollout.collector import Collector
from omni.modules.training.passes import Passes, packing_for
from omni.modules.types.rollouts import Encoded, Observation, Rollout, Step
from omni.modules.types.samples import Sample
from tests.full_size import rehearsal
from tests.full_size.lengths import DrawnGroup, Task, draw_groups
from tests.full_size.simulation import engines
from tests.full_size.simulation.cluster import Cluster
from tests.full_size.simulation.tensors import HELD, PEAK
from tests.full_size.simulation.work import WORK

PASS_TOKENS = 8192  # of the one training pass that is counted by itself
LONGEST_PASS_PROMPT = 7168  # tokens: a longer prompt is cut to this, so that it fits that pass
BALANCE_STEPS = 8  # over which the balance of the ranks is averaged


@dataclass
class Counts:
    """Of one rank, in a step that is not the first."""

    work: Counter[str] = field(default_factory=Counter)  # as `WORK` names it
    collective_bytes: Counter[str] = field(default_factory=Counter)  # "within a node", and "between"
    training_tokens: int = 0
    training_passes: int = 0
    scoring_tokens: int = 0
    scoring_passes: int = 0
    updates: int = 0
    trained_parameters: int = 0  # of which this rank holds Adam's state
    longest_rollout: int = 0
    refit_tensors: int = 0
    peak_bytes: int = 0
    slowest_over_mean: float = 0.0
    element_wise_bytes_of_a_pass: int = 0


def count_step(arguments: Sequence[str], task: Task) -> Counts:
    """Run two steps in this process, which stays simulated: a small one that makes Adam's state, and a whole one."""
    options = parse_options(arguments)
    ranks = options.trainer.devices * options.trainer.num_nodes
    cluster = Cluster(0, ranks, pipes={})
    rehearsal.simulate(cluster, options.model.sharding.expert_parallel_size)
    watcher = _Watcher(options, task, cluster)
    if options.generates:
        _stand_in_for_other_ranks(watcher)
    else:
        _stand_in_for_rows(watcher)
    fit(parse_options(arguments, "fit"))  # which now finds GPUs
    return watcher.counts


class _Watcher(Callback):
    def __init__(self, options: Options, task: Task, cluster: Cluster) -> None:
        self.options = options
        self.task = task
        self.cluster = cluster
        self.counts = Counts()

    def groups(self, count: int, seed: int) -> list[DrawnGroup]:
        rollout = self.options.model.rollout
        read = self.task.prompt + self.task.observed
        context = self.options.model.policy.context_length
        if not self.options.generates:
            return draw_groups(self.task, count, 1, context - read, seed)
        limit = rollout.token_limit(read, context)
        return draw_groups(self.task, count, rollout.group_size, limit, seed)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Step, batch_idx: int) -> None:
        if batch_idx == 0:
            batch.size = 1
            return
        WORK.clear()
        PEAK["cuda"] = HELD["cuda"]
        self.cluster.collective_bytes.clear()
        self._hooks = [policy.register_forward_pre_hook(self._count_pass) for policy in module.policies]

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        self.counts.updates += trainer.global_step > 0

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        counts = self.counts
        counts.work = WORK.copy()
        counts.peak_bytes = PEAK["cuda"]
        counts.collective_bytes = self.cluster.collective_bytes.copy()
        moments = (state["exp_avg"] for state in trainer.optimizers[0].state.values())
        counts.trained_parameters = sum(getattr(moment, "_local_tensor", moment).numel() for moment in moments)
        if self.options.generates:
            counts.refit_tensors = engines.REFITS[-1]
            size = self.options.data.prompts_per_step
            counts.longest_rollout = max(max(group.lengths) for group in self.groups(size, seed=0))
        counts.slowest_over_mean = self._balance(module, trainer.world_size)
        for hook in self._hooks:
            hook.remove()
        counts.element_wise_bytes_of_a_pass = self._one_pass(module)

    def _count_pass(self, policy: Any, arguments: tuple[Any, ...]) -> None:
        batch = arguments[0]
        tokens = math.ceil(batch.tokens.ids.numel() / (policy.team.size if batch.is_split else 1))
        if torch.is_grad_enabled():
            self.counts.training_tokens += tokens
            self.counts.training_passes += 1
        else:
            self.counts.scoring_tokens += tokens
            self.counts.scoring_passes += 1

    def _balance(self, module: PolicyModule, ranks: int) -> float:
        """What the ranks wait for in the updates, padding included, over the mean rank's real tokens."""
        slowest = 0.0
        real = 0
        for seed in range(BALANCE_STEPS):
            groups = self.groups(self.options.data.prompts_per_step, seed)
            samples = list(chain.from_iterable(map(self.samples, groups)))
            size = module.optimizer_settings.rollouts_per_update or len(samples)
            for start in range(0, len(samples), size):
                trained = samples[start : start + size]
                if isinstance(module, GRPO):
                    trained = module.objective.contributing(trained)
                plan = packing_for(module.policy).plan(trained, ranks)
                slowest += plan.slowest_cost
                real += sum(piece.tokens for piece in plan.pieces)
        return slowest / (real / ranks)

    def samples(self, group: DrawnGroup, prompt_tokens: int | None = None) -> list[Sample]:
        prompt = _prompt(prompt_tokens or self.task.prompt)
        rollouts = [_rollout(torch.zeros(length, dtype=torch.long), self.task) for length in group.lengths]
        samples = [Sample.of_rollout(prompt, rollout) for rollout in rollouts]
        return [replace(sample, advantage=float(not group.is_flat)) for sample in samples]

    def _one_pass(self, module: PolicyModule) -> int:
        prompt = min(self.task.prompt, LONGEST_PASS_PROMPT)
        (sample,) = self.samples(DrawnGroup([PASS_TOKENS + 1 - prompt - self.task.observed], is_flat=False), prompt)
        assert row_length(sample) == PASS_TOKENS
        WORK.clear()
        with torch.enable_grad(), module.policy.attention_kernels():
            module.policy(plain_batch([sample])).sum().backward()
        return WORK["element-wise"]


class _DrawnLengths(Engine):
    """The rehearsal's engine, which takes the refit and the memory, with rollouts of the drawn lengths."""

    def __init__(self, engine: Engine, watcher: _Watcher, family: Any) -> None:
        self.runs_the_policy = engine.runs_the_policy
        self.is_remote = engine.is_remote
        self.refit = engine.refit
        self.sleep = engine.sleep
        self._engine = engine
        self._watcher = watcher
        self._answer = family.tokenize("</think><answer>1</answer>")
        (self._filling,) = family.tokenize("a")

    def generate(self, requests: list[Request], temperature: float, seed: int) -> list[list[Rollout]]:
        self._engine.generate([], temperature, seed)
        groups = self._watcher.groups(len(requests), seed=0)
        return [
            [self._rollout(length, not (number or group.is_flat)) for number, length in enumerate(group.lengths)]
            for group in groups
        ]

    def _rollout(self, length: int, is_rewarded: bool) -> Rollout:
        ids = ((self._answer if is_rewarded else []) + [self._filling] * length)[:length]
        return _rollout(torch.tensor(ids), self._watcher.task)


def _stand_in_for_other_ranks(watcher: _Watcher) -> None:
    """This rank makes every group itself, and takes the log-probs that other ranks would compute to be 0."""
    start_collector = GRPO.start_collector
    configure_callbacks = GRPO.configure_callbacks

    def alone(module: GRPO) -> Collector:
        collector = start_collector(module)
        return Collector(collector.encoder, _DrawnLengths(collector.engine, watcher, module.family), Ranks())

    def send_home(passes: Passes, samples: list[Sample], *_: Any) -> dict[Sample, torch.Tensor]:
        return {sample: torch.zeros(sample.target_count) for sample in samples}

    GRPO.start_collector = alone
    GRPO.configure_callbacks = lambda module: [watcher, configure_callbacks(module)]
    Encoder.encode = lambda *_: _prompt(watcher.task.prompt)
    Passes.send_home = send_home


def _stand_in_for_rows(watcher: _Watcher) -> None:
    """In supervised training, every rank has all rows of a step, with the drawn lengths."""
    configure_callbacks = SFT.configure_callbacks

    def draw(module: SFT, step: Step) -> list[tuple[None, list[Sample]]]:
        step.start_clock()
        return [(None, watcher.samples(group)) for group in watcher.groups(step.size, seed=0)]

    SFT.configure_callbacks = lambda module: [watcher, *configure_callbacks(module)]
    SFT._draw = draw


def _rollout(ids: torch.Tensor, task: Task) -> Rollout:
    results = Observation(len(ids) // 2, Encoded.of_tokens(torch.zeros(task.observed, dtype=torch.long)))
    observations = (results,) if task.observed else ()
    return Rollout(ids, torch.zeros(len(ids)), truncated=False, observations=observations)


def _prompt(length: int) -> Encoded:
    return Encoded.of_tokens(torch.zeros(length, dtype=torch.long), text="<think>\n")
