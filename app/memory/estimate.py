"""From a model's sizes and a run's options to bytes, for each phase of a step."""

from collections.abc import Sequence
from typing import NamedTuple

from omni.app.memory import engine, passes
from omni.app.memory.plan import GB, Parts, Plan
from omni.app.memory.setup import Setup
from omni.app.memory.sizes import ModelSizes
from omni.app.memory.state import (
    lasting_gradients,
    parked_in_update,
    parked_while_generating,
    trainer_state,
    unreduced_gradients,
    while_teaching,
)
from omni.app.memory.teachers import TeacherBytes, teacher_bytes

_GPU_RUNTIME = 4 * GB  # the CUDA context, NCCL's buffers and fragmentation
_CPU_RUNTIME = 1 * GB  # the libraries
_SLAB_WASTE = 1.1  # parked tensors do not fill their pinned slabs to the end


class _Phase(NamedTuple):
    parts: Parts
    counted: float  # only the tensors that are certain to be there at once
    engine_share: float | None = None


def estimate(sizes: ModelSizes, setup: Setup, teacher_sizes: Sequence[ModelSizes] = ()) -> Plan:
    """Add up the phases `generate`, `teach` and `update`. The engine is awake in the first alone."""
    sharded, whole = trainer_state(sizes, setup)
    state = {part: whole[part] + (0.0 if setup.offloads else sharded[part]) for part in sharded}
    state["frozen towers"] = 4.0 * sizes.frozen_towers
    teachers = teacher_bytes(sizes, teacher_sizes, setup)
    has_teachers = teachers != TeacherBytes()
    if has_teachers:
        state["teachers"] = teachers.staying

    phases = {}
    if setup.engine:
        phases["generate"] = _generate(state, sizes, setup)
    if has_teachers:
        phases["teach"] = _teach(state, teachers, teacher_sizes, setup)
    update = _update(state, teachers, sizes, setup)
    if setup.trains:
        phases["update"] = update

    on_host = sum(sharded.values()) if setup.offloads else _parked(state, sizes, setup)
    on_host += _SLAB_WASTE * teachers.parked + teachers.kept_on_host
    loads_whole = setup.gpu_memory and not setup.gathered_width
    base = max(each.frozen + each.frozen_towers + each.trained for each in (sizes, *teacher_sizes))
    return Plan(
        setup=setup,
        trained=sizes.trained,
        phases={name: phase.parts for name, phase in phases.items()},
        counted=max(phase.counted for phase in (update, *phases.values())),
        host=setup.devices * on_host,
        episodes_on_host=engine.episodes_on_host(sizes, setup),
        loading=4.0 * base * setup.devices if loads_whole else 0.0,
        checkpoint=(12 if setup.saves_optimizer else 4) * sizes.trained,
        engine_share=phases["generate"].engine_share if setup.engine else None,
        engine_weights=engine.engine_weights(sizes, setup) if setup.runs_vllm else 0.0,
        engine_minimum=engine.engine_minimum(sizes, setup) if setup.runs_vllm else 0.0,
    )


def _generate(state: Parts, sizes: ModelSizes, setup: Setup) -> _Phase:
    parked = parked_while_generating(state, sizes, setup)
    resting = {part: size - parked.get(part, 0.0) for part, size in state.items()}
    resting["gradients"] = lasting_gradients(state["gradients"], setup)
    parts = resting | {
        "runtime": _runtime(setup),
        "gathered": passes.gathered_in_refit(sizes, setup),
        "bf16 copies": 0.0,
        "activations": max(passes.tower_pass(sizes, setup), passes.adapter_merge(sizes, setup)),
    }
    if embeddings := engine.episodes_in_engine(sizes, setup):
        parts["episodes"] = embeddings
    if not setup.runs_vllm:
        parts["engine"] = engine.torch_cache(sizes, setup) if setup.engine == "torch" else 0.0
        return _Phase(parts, counted=0.0)

    share = engine.engine_share(setup, taken=sum(parts.values()))
    parts["engine"] = max(engine.engine_minimum(sizes, setup), (share or 0.0) * setup.gpu_memory)
    # The blocks leave only after the refit, and until then take the room of the engine's cache.
    in_refit = parked.get("weights", 0.0) + engine.engine_weights(sizes, setup)
    parts["weights"] += max(0.0, in_refit - parts["engine"])
    return _Phase(parts, sum(resting.values()) + max(engine.engine_counted(sizes, setup), in_refit), share)


def _teach(state: Parts, teachers: TeacherBytes, teacher_sizes: Sequence[ModelSizes], setup: Setup) -> _Phase:
    held = while_teaching(state, teachers, setup)
    towers = [passes.tower_pass(each, setup) for each in teacher_sizes]
    activations = max([teachers.activations, *towers])
    scoring = {"runtime": _runtime(setup), "gathered": teachers.gathered, "activations": activations}
    return _Phase(held | scoring, sum(held.values()))


def _update(state: Parts, teachers: TeacherBytes, sizes: ModelSizes, setup: Setup) -> _Phase:
    held = state | dict.fromkeys(parked_in_update(state, sizes, setup), 0.0)
    if setup.can_reduce_once and setup.sharding.reduce_once:
        held["gradients"] = unreduced_gradients(sizes, setup)
    if "teachers" in held:
        held["teachers"] += teachers.heads
    activations = passes.activations(sizes, setup) + teachers.states_in_update
    head = passes.output_head(sizes, setup)
    running = {
        "runtime": _runtime(setup),
        "gathered": passes.gathered_in_update(sizes, setup, activations + head),
        "bf16 copies": passes.autocast_copies(sizes, setup),
        "activations": activations,
        "output head": head,
        "engine": 0.0,
    }
    return _Phase(held | running, sum(held.values()))


def _parked(state: Parts, sizes: ModelSizes, setup: Setup) -> float:
    """The host's bytes for all that `offload_by_phase` moves there in any phase."""
    parked = parked_while_generating(state, sizes, setup) | parked_in_update(state, sizes, setup)
    return _SLAB_WASTE * sum(parked.values())


def _runtime(setup: Setup) -> float:
    return _GPU_RUNTIME + setup.gpu_occupied if setup.gpu_memory else _CPU_RUNTIME
