"""The start-up comparison of fused attention, grouped expert products and compiled layers with their plain forms."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.policy import Kernels, Policy
from omni.modules.training.startup.faults import attempt, median_fault
from omni.modules.training.startup.paths import Gradient

# Ordinary prose: in bf16 the log-probs of unlikely tokens are mostly rounding.
PROSE = (
    "The week has seven days: Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. The year has four "
    "seasons. Spring comes after winter, and summer comes before autumn. In winter the days are short and cold."
)
PLAIN = Kernels(fused_attention=False, grouped_experts=False)


@torch.no_grad()
def kernel_faults(policy: Policy, with_tower: bool) -> dict[str, str]:
    """Why any of the kernels in use cannot be trusted, by the name of its setting. All ranks must call this."""
    in_use = policy.kernels
    names = [name for name, is_on in vars(in_use).items() if is_on]
    if not names:
        return {}
    probes = {"log-probs": _text_probe(policy)}
    if with_tower and policy.family.image_placeholder and in_use.fused_attention:
        probes["image features"] = _image_probe(policy)
    faults = {}
    try:
        for what, probe in probes.items():
            policy.use_kernels(PLAIN)
            plain = probe()
            for name in names:
                policy.use_kernels(replace(PLAIN, **{name: True}))
                if fault := _fault(policy, name, what, probe, plain):
                    faults[name] = fault
    finally:
        policy.use_kernels(in_use)
    return faults


def _fault(policy: Policy, name: str, what: str, probe: Callable[[], Tensor], plain: Tensor) -> str | None:
    complaint = f"its {what} differ from the plain ones"
    # A sharded model whose pass broke off is left half gathered, and cannot go on.
    remedy = f"Set model.policy.{name} to false" if policy.lockstep.is_sharded else None
    return attempt(lambda: median_fault((probe() - plain).norm(dim=-1), policy.compute_dtype, complaint), remedy)


def _text_probe(policy: Policy) -> Callable[[], Tensor]:
    batch = plain_batch([policy.text_sample(policy.family.tokenize(PROSE))])
    return lambda: policy(batch)[:, None]


def _image_probe(policy: Policy) -> Callable[[], Tensor]:
    media = policy.family.process_image(Gradient().load(), None)

    def features() -> Tensor:
        with outer_weights_gathered(policy):
            return torch.nn.functional.normalize(policy.run_tower(media).float(), dim=-1)

    return features
