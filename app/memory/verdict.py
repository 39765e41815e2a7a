"""Whether a plan fits, and if not, with which options it would."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product

from omni.app.memory.estimate import estimate
from omni.app.memory.plan import GB, Plan
from omni.app.memory.setup import Setup
from omni.app.memory.sizes import ModelSizes, measure
from omni.modules.errors import OmniError
from omni.modules.families.family import Family
from omni.modules.settings.lora import LoRASettings
from omni.modules.training.startup.splitting import check_splittable

_SHORTEST_CONTEXT = 1024
_SMALL_HEAD_CHUNK = 512
_SHARING_NOTE = "\n  Small micro-batches run a long prompt again for each rollout, which can make a step much slower."


@dataclass(frozen=True)
class Shortage:
    """What does not fit. It is certain if the counted tensors alone are too large, whatever the estimates are worth."""

    text: str
    is_certain: bool


@dataclass(frozen=True)
class _Remedy:
    """One change that saves memory: as the user would write it, and as it changes a setup."""

    options: str
    apply: Callable[[Setup], Setup]


class Planner:
    """Plans runs of one model on one kind of machine.

    Args:
        family: The model, of which only the configuration is read.
        host_memory: The bytes that a node's ranks may use. Leave it out for a machine that is not this one.
        swap: Bytes of swap, in which a run would crawl but live.
    """

    def __init__(self, family: Family, host_memory: float = math.inf, swap: float = 0) -> None:
        self._family = family
        self._host_memory = host_memory
        self._swap = swap
        self._sizes: dict[str, ModelSizes] = {}  # by the LoRA settings
        self._teacher_sizes: dict[Family, ModelSizes] = {}

    def check_teams(self, setup: Setup) -> None:
        """Refuse a `context_parallel_size` that the run would refuse, for the policy or for a teacher."""
        for family in (self._family, *setup.teacher_families):
            check_splittable(family, setup.team_size, setup.ranks)

    def plan(self, setup: Setup) -> Plan:
        """The plan, in whose setup `offload_by_phase` and `reduce_once` are set: to the fastest choice that fits."""
        plans = [self._estimate(choice) for choice in _choices(setup)]
        # No choice helps with the episodes' features, so their worst case must not turn offloading on.
        fitting = (p for p in plans if not gravest_shortage(replace(p, episodes_on_host=0), self._host_memory))
        within_host = [plan for plan in plans if plan.host <= self._host_memory] or plans
        return next(fitting, None) or min(within_host, key=lambda plan: (plan.counted, plan.peak))

    def _estimate(self, setup: Setup) -> Plan:
        sizes, *teacher_sizes = self._measured(setup)
        return estimate(sizes, setup, teacher_sizes)

    def _measured(self, setup: Setup) -> list[ModelSizes]:
        """The sizes of the policy, and then those of its teachers."""
        key = repr(setup.lora)
        if key not in self._sizes:
            self._sizes[key] = measure(self._family, setup.lora)
        for family in setup.teacher_families:
            if family not in self._teacher_sizes:
                self._teacher_sizes[family] = measure(family, LoRASettings())
        return [self._sizes[key], *(self._teacher_sizes[family] for family in setup.teacher_families)]

    def shortage(self, setup: Setup) -> Shortage | None:
        """What keeps the run from fitting, or None if it fits."""
        return gravest_shortage(self.plan(setup), self._host_memory, self._swap)

    def advice(self, setup: Setup) -> str:
        """The options that make the run fit, with as little harm to what it learns as possible.

        Sequences are split over no more ranks than need be, and before anything drastic is tried.
        """
        teams = [[], *([remedy] for remedy in _larger_teams(setup))] if self._can_split(setup) else [[]]
        for drastic in _drastic_remedies(setup):
            if self._with_fewest_harmless(setup, [*teams[-1], *drastic]) is None:
                continue
            found = (self._with_fewest_harmless(setup, [*team, *drastic]) for team in teams)
            remedies = next(remedies for remedies in found if remedies is not None)
            options = " ".join(remedy.options for remedy in remedies)
            return f"It would fit with: {options}{_SHARING_NOTE if 'micro_batch_tokens' in options else ''}"
        more = "more GPUs or nodes with --trainer.strategy fsdp" if setup.gpu_memory else "a machine with more memory"
        return f"No option alone makes it fit. Use a smaller model, or {more}."

    def _can_split(self, setup: Setup) -> bool:
        return all(sizes.can_split for sizes in self._measured(setup))

    def _with_fewest_harmless(self, setup: Setup, given: list[_Remedy]) -> list[_Remedy] | None:
        """The `given` remedies, after as few harmless ones as make the run fit. None if no such choice does."""
        harmless = list(_harmless_remedies(setup))
        for count in range(len(harmless) + 1):
            for chosen in combinations(harmless, count):
                if self._fits(setup, [*chosen, *given]):
                    return [*chosen, *given]
        return None

    def _fits(self, setup: Setup, remedies: list[_Remedy]) -> bool:
        for remedy in remedies:
            setup = remedy.apply(setup)
        try:
            return self.shortage(setup) is None
        except OmniError:  # the model takes no adapters
            return False


def gravest_shortage(plan: Plan, host_memory: float = math.inf, swap: float = 0) -> Shortage | None:
    """The verdict of `omni fit`, `omni plan` and `omni doctor` alike. A certain shortage comes before a likely one."""
    found = list(_gpu_shortages(plan, plan.setup)) if plan.setup.gpu_memory else []
    if (needed := plan.on_host(plan.peak) + plan.episodes_on_host) > host_memory:
        text = (
            f"it needs about {needed / GB:.1f} GB of host memory, and this machine, container or job allows "
            f"{host_memory / GB:.1f} GB (SLURM gives all of a node's with --mem=0)"
        )
        found.append(Shortage(text, plan.on_host(plan.counted) > host_memory + swap))
    return max(found, key=lambda shortage: shortage.is_certain, default=None)


def _choices(setup: Setup) -> Iterator[Setup]:
    """The setup with each value of the options that the user has left open. The fastest come first."""
    given = setup.sharding
    may_offload = given.offload_by_phase is None and setup.can_offload_by_phase
    may_reduce_once = given.reduce_once is None and setup.can_reduce_once and setup.gpu_memory
    offloading = (False, True) if may_offload else (bool(given.offload_by_phase),)
    reducing = (True, False) if may_reduce_once else (bool(given.reduce_once),)
    for offloads, reduces_once in product(offloading, reducing):
        yield replace(setup, sharding=replace(given, offload_by_phase=offloads, reduce_once=reduces_once))


def _gpu_shortages(plan: Plan, setup: Setup) -> Iterator[Shortage]:
    if plan.peak > setup.gpu_memory:
        text = f"it needs about {plan.peak / GB:.1f} GB of each GPU's {setup.gpu_memory / GB:.1f} GB"
        yield Shortage(text, plan.counted > setup.gpu_memory)
    if setup.given_share is not None and plan.engine_minimum > (given := setup.given_share * setup.gpu_memory):
        text = (
            f"vLLM needs about {plan.engine_minimum / GB:.1f} GB for its weights and one context, and its share of "
            f"{setup.given_share:g} is {given / GB:.1f} GB"
        )
        ignores_share = "kv_cache_memory_bytes" in setup.vllm.engine_kwargs
        yield Shortage(text, plan.engine_weights > given and not ignores_share)


def _harmless_remedies(setup: Setup) -> Iterator[_Remedy]:
    """The remedies that change speed or rounding, but not what is learnt. The cheapest come first."""
    policy = setup.policy
    if setup.gpu_memory and setup.runs_vllm and setup.vllm.gpu_memory_utilization is not None:
        yield _in_group("vllm", gpu_memory_utilization=None)
    if setup.gpu_memory and not setup.is_bf16 and setup.has_fast_bf16:
        yield _Remedy("--trainer.precision bf16-mixed", lambda other: replace(other, is_bf16=True))
    if not policy.fused_attention:
        yield _in_group("policy", fused_attention=True)
    if not policy.activation_checkpointing:
        yield _in_group("policy", activation_checkpointing=True)
    if setup.teacher and policy.head_chunk_tokens > _SMALL_HEAD_CHUNK:  # which makes room for a teacher's head
        yield _in_group("policy", head_chunk_tokens=_SMALL_HEAD_CHUNK)
    if policy.micro_batch_tokens > _SHORTEST_CONTEXT:
        yield _in_group("policy", micro_batch_tokens=_SHORTEST_CONTEXT)
    if setup.ranks > 1 and setup.strategy != "fsdp":
        yield _Remedy("--trainer.strategy fsdp", lambda other: replace(other, strategy="fsdp"))
    if setup.offloads:  # it may be the host that is short
        yield _in_group("sharding", cpu_offload=False)
    if setup.sharding.reduce_once:
        yield _in_group("sharding", reduce_once=False)
    if setup.sharding.offload_by_phase is not None and setup.can_offload_by_phase:
        yield _in_group("sharding", offload_by_phase=not setup.sharding.offload_by_phase)


def _larger_teams(setup: Setup) -> Iterator[_Remedy]:
    """The remedies that split a sequence over more ranks. The smallest team comes first."""
    for size in range(setup.team_size + 1, setup.ranks + 1):
        if setup.ranks % size == 0:
            yield _in_group("sharding", context_parallel_size=size)


def _drastic_remedies(setup: Setup) -> Iterator[list[_Remedy]]:
    """Sets of the remedies that cost much time or change what is learnt, from none to all."""
    methods: list[list[_Remedy]] = [[]]
    if setup.gpu_memory and setup.strategy == "fsdp" and not setup.offloads:
        methods.append([_in_group("sharding", cpu_offload=True)])
    if not (setup.lora.rank or setup.policy.train_vision or setup.policy.train_audio):
        methods.append([_in_group("lora", rank=16)])
    engines: list[list[_Remedy]] = [[]]
    if setup.runs_vllm and setup.vllm.tensor_parallel_size == 1:
        engines.append([_Remedy("--model.engine torch", lambda other: replace(other, engine="torch"))])
    contexts: list[list[_Remedy]] = [[]]
    length = setup.policy.context_length
    while (length := length // 2) >= _SHORTEST_CONTEXT:
        contexts.append([_in_group("policy", context_length=length)])
    for context, engine, method in product(contexts, engines, methods):
        yield [*method, *engine, *context]


def _in_group(group: str, **values: int | None) -> _Remedy:
    """Sets options of the group `model.GROUP`."""
    options = " ".join(f"--model.{group}.{name} {json.dumps(value)}" for name, value in values.items())
    return _Remedy(options, lambda setup: replace(setup, **{group: replace(getattr(setup, group), **values)}))
