"""Which fast paths a run takes, and why it leaves any out. It says so once its start-up comparisons are made."""

import logging

from omni.modules.families.layers import Experts, Router, layers_of
from omni.modules.policy.policy import Policy

log = logging.getLogger(__name__)

FastPaths = dict[str, str | None]  # by name: why it is off, or None if it is on

_FAULTY = "it failed the start-up comparison"


def fast_paths(policy: Policy) -> FastPaths:
    """Those that concern this model. A dense one has none for experts, and a text model none for media."""
    paths: FastPaths = {
        "shared prompts": _sharing(policy),
        "fused attention": _attention(policy),
    }
    layers = policy.family.layers
    if layers.has_recurrent:
        paths[f"fused {layers.recurrent_class.title} kernels"] = _recurrent_kernels(policy)
    paths |= _expert_paths(policy)
    if policy.family.image_placeholder:
        paths["feature cache"] = _feature_cache(policy)
    paths["compiled layers"] = _kernel(policy, "compile")
    return paths


def log_fast_paths(policy: Policy) -> None:
    """One line for all that are on, and one for each that is off."""
    paths = fast_paths(policy)
    on = ", ".join(name for name, obstacle in paths.items() if obstacle is None)
    off = [f"  No {name}: {obstacle}." for name, obstacle in paths.items() if obstacle is not None]
    log.info("%s", "\n".join([f"Fast paths: {on or 'none'}", *off]))
    if policy.team:
        log.info("Samples of more than %d tokens are split over %d ranks.", policy.pass_budget, policy.team.size)


def _sharing(policy: Policy) -> str | None:
    if policy.settings.share_prompts == "never":
        return "model.policy.share_prompts is never"
    return policy.sharing_obstacle


def _attention(policy: Policy) -> str | None:
    if not policy.can_fuse_attention:
        return "this model's attention has no fused kernel"
    if policy.caps_attention:
        return "this model caps its scores, so they are computed in blocks"
    return _kernel(policy, "fused_attention")


def _kernel(policy: Policy, name: str) -> str | None:
    if not getattr(policy.settings, name):
        return f"model.policy.{name} is false"
    return None if getattr(policy.kernels, name) else _FAULTY


def _recurrent_kernels(policy: Policy) -> str | None:
    if policy.device.type != "cuda":
        return "they need a GPU"
    missing = policy.family.layers.recurrent_class.missing_kernels()
    return f"{' and '.join(missing)} cannot be imported" if missing else None


def _expert_paths(policy: Policy) -> FastPaths:
    obstacle = policy.family.layers.moe_obstacle(policy.decoder)
    experts = layers_of(policy.decoder, Experts)
    has_routers = bool(layers_of(policy.decoder, Router))
    if not (obstacle or experts or has_routers):
        return {}
    is_spread = any(layer.is_spread for layer in experts)
    not_spread = "model.sharding.expert_parallel_size is 1" if experts else obstacle
    ungrouped = "transformers has no grouped product for these experts"
    return {
        "grouped experts": _kernel(policy, "grouped_experts") if policy.can_group_experts else ungrouped,
        "float32 router": None if has_routers else obstacle,
        "expert parallelism": None if is_spread else not_spread,
    }


def _feature_cache(policy: Policy) -> str | None:
    if policy.trains_towers:
        return "a tower is trained"
    return None if policy.settings.feature_cache_mib else "model.policy.feature_cache_mib is 0"
