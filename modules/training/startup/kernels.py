"""The start-up comparison of fused attention and grouped expert products with their plain forms."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.errors import require
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.policy import Kernels, Policy
from omni.modules.training.startup.paths import KERNEL_ERRORS, MEDIAN_BOUND, Gradient
from omni.modules.types.rollouts import Encoded
from omni.modules.types.samples import Sample

# Ordinary prose: in bf16 the log-probs of unlikely tokens are mostly rounding.
_TEXT = (
    "The week has seven days: Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. The year has four "
    "seasons. Spring comes after winter, and summer comes before autumn. In winter the days are short and cold."
)
_PLAIN = Kernels(fused_attention=False, grouped_experts=False)


@torch.no_grad()
def kernel_faults(policy: Policy, with_tower: bool) -> dict[str, str]:
    """Of the kernels in use, by the name of their setting: why one cannot be trusted. All ranks must call this."""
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
            policy.use_kernels(_PLAIN)
            plain = probe()
            for name in names:
                policy.use_kernels(replace(_PLAIN, **{name: True}))
                if fault := _fault(policy, name, what, probe, plain):
                    faults[name] = fault
    finally:
        policy.use_kernels(in_use)
    return faults


def _fault(policy: Policy, name: str, what: str, probe: Callable[[], Tensor], plain: Tensor) -> str | None:
    bound = MEDIAN_BOUND[policy.compute_dtype]
    try:
        difference = float((probe() - plain).norm(dim=-1).median())
    except torch.OutOfMemoryError:
        raise
    except KERNEL_ERRORS as error:
        fault = f"it raised {type(error).__name__}: {error}"
        # A sharded model whose pass broke off is left half gathered.
        require(not policy.lockstep.is_sharded, f"Set model.policy.{name} to false, because {fault}")
        return fault
    if difference <= bound:
        return None
    return f"its {what} differ from the plain ones by a median of {difference:.2g} (bound {bound:g})"


def _text_probe(policy: Policy) -> Callable[[], Tensor]:
    first, rest = torch.tensor(policy.family.tokenize(_TEXT)).tensor_split([2])
    prompt = Encoded(first, policy.family.positions(policy.model, first, ()), torch.zeros(2, dtype=torch.bool))
    batch = plain_batch([Sample.of_response(prompt, rest)])
    return lambda: policy(batch)[:, None]


def _image_probe(policy: Policy) -> Callable[[], Tensor]:
    media = policy.family.process_image(Gradient().load(), None)

    def features() -> Tensor:
        with outer_weights_gathered(policy):
            return torch.nn.functional.normalize(policy.run_tower(media).float(), dim=-1)

    return features
