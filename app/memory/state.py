"""The bytes that outlast a pass: weights, gradients, Adam's state and the reference, and where each phase has them."""

from omni.app.memory.plan import Parts
from omni.app.memory.setup import Setup
from omni.app.memory.sizes import ModelSizes
from omni.app.memory.teachers import TeacherBytes
from omni.modules.distributed.layout import Layout


def trainer_state(sizes: ModelSizes, setup: Setup) -> tuple[Parts, Parts]:
    """Bytes per rank: what FSDP has sharded, and so can offload, and the rest."""
    ranks = setup.ranks
    has_adapters = bool(setup.lora.rank)
    has_reference = setup.has_kl_term and setup.trains and not has_adapters
    nothing = dict.fromkeys(("weights", "gradients", "optimizer", "reference"), 0.0)
    if setup.strategy == "fsdp":
        sharding = setup.sharding
        shards = Layout(setup.ranks, sizes.experts, sharding.expert_parallel_size, sharding.shard_group_size).shards
        untrained = setup.width if has_adapters else 4
        trained = _trained_state(sizes, setup, 4, 4, 8)
        base = nothing | {"weights": untrained * sizes.frozen / shards}
        if has_adapters:  # they stay whole
            return base, nothing | trained
        base["reference"] = has_reference * setup.width * sizes.trained / shards
        return {part: base[part] + trained.get(part, 0.0) / shards for part in base}, nothing

    # ZeRO keeps a second copy of its share of the weights for the optimizer. DDP reduces a copy of the gradients.
    per_parameter = {
        "deepspeed_stage_1": (4, 4, 12 / ranks),
        "deepspeed_stage_2": (4, 4 / ranks, 12 / ranks),
        "deepspeed_stage_3": (4 / ranks, 4 / ranks, 12 / ranks),
    }.get(setup.strategy, (4, 8 if ranks > 1 else 4, 8))
    whole = _trained_state(sizes, setup, *per_parameter)
    if setup.strategy == "deepspeed_stage_3":
        whole["weights"] += 4 * sizes.frozen / ranks
        whole["reference"] = has_reference * 4 * sizes.trained / ranks
    else:
        whole["weights"] += (setup.width if has_adapters else 4) * sizes.frozen
        whole["reference"] = has_reference * (4 * sizes.trained - (4 - setup.width) * sizes.trained_projections)
    return nothing, whole


def parked_while_generating(state: Parts, sizes: ModelSizes, setup: Setup) -> Parts:
    """The bytes of the trainer's `state` that `offload_by_phase` takes off the GPU for the engine."""
    if not setup.offloads_by_phase:
        return {}
    in_blocks = sum(block.parameters for block in sizes.blocks) / (sizes.trained + sizes.frozen)
    moves_blocks = setup.runs_vllm and (bool(setup.lora.rank) or not setup.is_ddp)  # DDP keeps what is trained
    return {
        "reference": state["reference"],
        "optimizer": state["optimizer"] * (setup.engine != "server"),
        "weights": state["weights"] * in_blocks * moves_blocks,
    }


def while_teaching(state: Parts, teachers: TeacherBytes, setup: Setup) -> Parts:
    """The trainer's `state` is back from the host, but for the reference, and has no gradients yet."""
    return state | {
        "gradients": lasting_gradients(state["gradients"], setup),
        "reference": 0.0 if setup.offloads_by_phase else state["reference"],
        "teachers": teachers.staying + teachers.coming,
    }


def parked_in_update(state: Parts, sizes: ModelSizes, setup: Setup) -> Parts:
    """The parts that `offload_by_phase` takes off the GPU for the updates. With a trained tower, all towers stay."""
    if not (setup.offloads_by_phase and setup.trains):
        return {}
    return {part: state[part] for part in (["reference"] if sizes.trained_towers else ["reference", "frozen towers"])}


def unreduced_gradients(sizes: ModelSizes, setup: Setup) -> float:
    """The bytes of the whole gradient, but for the experts that other ranks serve."""
    elsewhere = 1 - 1 / setup.sharding.expert_parallel_size
    return 4 * (sizes.trained - elsewhere * sum(block.expert_parameters for block in sizes.blocks))


def lasting_gradients(in_update: float, setup: Setup) -> float:
    """What stays allocated between updates: DDP's copy for the reduction, and ZeRO-3's buffer for its share."""
    if setup.strategy == "deepspeed_stage_3":
        return in_update
    return in_update / 2 if setup.is_ddp and setup.ranks > 1 else 0.0


def _trained_state(sizes: ModelSizes, setup: Setup, weights: float, gradients: float, optimizer: float) -> Parts:
    """The state of the trained parameters, given the bytes that one of them takes in each part."""
    return {
        "weights": weights * sizes.trained,
        "gradients": gradients * sizes.trained * setup.trains,
        "optimizer": optimizer * sizes.trained * setup.trains,
    }
