"""Start-up comparisons of backward kernels with plain arithmetic, on the device and at the widths at hand.

They run on new random layers, so they gather no weights and leave the model's gradients alone.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from omni.modules.distributed.context import Split, Team
from omni.modules.distributed.gathering import full_shape
from omni.modules.families.layers import Recurrent
from omni.modules.families.transformers_compat import grouped_linear
from omni.modules.policy.policy import Policy
from omni.modules.training.startup.faults import attempt
from omni.modules.types.samples import Branches

Gradients = Mapping[str, Tensor]

# On the error of a gradient, relative to its norm. Triton multiplies float32 with 10 bits of mantissa.
_BOUND = {torch.float32: 0.02, torch.bfloat16: 0.2}
_GROSS = 0.5  # for a recurrent layer's plain path, whose fault stops the run: there is no other path to take
_TOKENS_PER_EXPERT = (0, 37, 0, 0, 1, 150, 0)


def backward_faults(policy: Policy) -> dict[str, str]:
    """Why a backward kernel cannot be trusted, under `recurrent_kernels`, `share_prompts` or `grouped_experts`."""
    checks: dict[str, Callable[[Policy], str | None]] = {}
    new_layer = partial(policy.family.layers.random_recurrent, policy.device)
    if policy.family.layers.has_recurrent:
        checks["recurrent_kernels"] = lambda policy: _recurrent_fault(new_layer(), policy, is_shared=False)
    if policy.family.layers.has_recurrent and policy.shares_prompts:
        checks["share_prompts"] = lambda policy: _sharing_fault(new_layer(), policy)
    if policy.kernels.grouped_experts:
        checks["grouped_experts"] = _grouped_fault
    return {name: fault for name, check in checks.items() if (fault := _run_seeded(check, policy))}


def example_fault(layer: type[Recurrent], policy: Policy) -> str | None:
    """Why the kernels of that class's `example`, if it has one, cannot be trusted on the device of `policy`."""

    def check(policy: Policy) -> str | None:
        mixer = layer.example(policy.device)
        if mixer is None:
            return None
        return _recurrent_fault(mixer, policy, is_shared=False) or _sharing_fault(mixer, policy)

    return _run_seeded(check, policy)


def split_backward_fault(policy: Policy, team: Team, stop_with: str) -> str | None:
    """Why a recurrent layer's gradient for a split row cannot be trusted. All ranks of the team must call this."""

    def check(policy: Policy) -> str | None:
        mixer = policy.family.layers.random_recurrent(policy.device)  # the same on all ranks, as is the row
        split = Split(team, team.size * math.ceil((2 * mixer.chunk_size + 5) / team.size))
        row = torch.randn(1, split.length, mixer.hidden_size, device=policy.device, requires_grad=True)
        direction = torch.randn_like(row)
        (expected,) = _gradients(mixer.without_kernels(row), direction, {"row": row}).values()
        part = split.own(row)
        with policy.autocast():
            output = mixer(part, split=split)
        found = _gradients(output, split.own(direction), {"a rank's part": part})
        return _difference(found, dict.fromkeys(found, split.own(expected)), _BOUND[policy.compute_dtype])

    return _run_seeded(check, policy, stop_with)


def _run_seeded(check: Callable[[Policy], str | None], policy: Policy, stop_with: str | None = None) -> str | None:
    """Run a check with gradients and on fixed random numbers, and leave the run's own random state as it was."""
    gpus = [policy.device] if policy.device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(policy.device.type, enabled=False),
        torch.random.fork_rng(gpus),
    ):
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed(0)
        return attempt(lambda: check(policy), stop_with)


def _sharing_fault(mixer: Recurrent, policy: Policy) -> str | None:
    return _recurrent_fault(mixer, policy, is_shared=True) or _border_fault(mixer, policy)


def _recurrent_fault(mixer: Recurrent, policy: Policy, is_shared: bool) -> str | None:
    """Compare a recurrent layer's gradients with those that it gives without its kernels.

    The loss is on two responses alone, so that all of the prompt's gradient passes through the layer's states.
    """
    length = mixer.chunk_size + 5  # of the prompt, and of each response
    prompt = torch.randn(length, mixer.hidden_size, device=policy.device, requires_grad=True)
    responses = torch.randn(2, length, mixer.hidden_size, device=policy.device, requires_grad=True)
    direction = torch.randn_like(responses)
    inputs = {"the prompt": prompt, "the responses": responses, **dict(mixer.named_parameters())}

    rows = torch.cat([prompt.expand(2, -1, -1), responses], dim=1)
    expected = _gradients(mixer.without_kernels(rows)[:, length:], direction, inputs)
    with policy.autocast():
        if is_shared:
            packed = torch.cat([prompt, *responses])[None]
            output = mixer(packed, branches=[Branches(length, (length, length))])[0, length:].view_as(responses)
        else:
            output = mixer(torch.cat([prompt.expand(2, -1, -1), responses], dim=1))[:, length:]
    bound = _BOUND[policy.compute_dtype] if is_shared else _GROSS
    return _difference(_gradients(output, direction, inputs), expected, bound)


def _border_fault(mixer: Recurrent, policy: Policy) -> str | None:
    """Compare a layer on packed samples with each sample alone. They end within a chunk, and two in the same."""
    lengths = (mixer.chunk_size + 5, 3, 4)
    row = torch.randn(1, sum(lengths), mixer.hidden_size, device=policy.device, requires_grad=True)
    direction = torch.randn_like(row[:, lengths[0] :])  # on the short ones, in which a leak is not diluted
    inputs = {"packed samples": row}

    alone = torch.cat([mixer.without_kernels(sample) for sample in row.split(lengths, dim=1)], dim=1)
    expected = _gradients(alone[:, lengths[0] :], direction, inputs)
    with policy.autocast():
        output = mixer(row, branches=[Branches(0, lengths)])
    return _difference(_gradients(output[:, lengths[0] :], direction, inputs), expected, _BOUND[policy.compute_dtype])


def _grouped_fault(policy: Policy) -> str | None:
    """Compare the grouped product with one for each expert. Most get no token, as on a rank that only keeps step."""
    weights = (weight for name, weight in policy.decoder.named_parameters() if ".experts." in name)
    for shape in dict.fromkeys(full_shape(weight)[1:] for weight in weights if len(full_shape(weight)) == 3):
        options = {"device": policy.device, "dtype": policy.compute_dtype}
        stack = torch.randn(len(_TOKENS_PER_EXPERT), *shape, **options).requires_grad_()  # type: ignore[call-overload]
        tokens = stack.new_empty(sum(_TOKENS_PER_EXPERT), shape[1]).normal_().requires_grad_()
        direction = stack.new_empty(len(tokens), shape[0]).normal_()
        inputs = {"the tokens": tokens, "the experts": stack}

        products = [own @ weight.T for own, weight in zip(tokens.split(_TOKENS_PER_EXPERT), stack, strict=True)]
        expected = _gradients(torch.cat(products), direction, inputs)
        output = grouped_linear(tokens, stack, torch.tensor(_TOKENS_PER_EXPERT, device=policy.device))
        torch.full_like(stack, torch.nan)  # freed at once: a kernel that skips idle experts would hand this back
        found = _gradients(output, direction, inputs)
        idle = [index for index, count in enumerate(_TOKENS_PER_EXPERT) if not count]
        if found["the experts"][idle].count_nonzero():
            return "experts without tokens get a gradient"
        if fault := _difference(found, expected, _BOUND[policy.compute_dtype]):
            return fault
    return None


def _gradients(output: Tensor, direction: Tensor, inputs: Mapping[str, Tensor]) -> Gradients:
    found = torch.autograd.grad(output, list(inputs.values()), direction.to(output.dtype), materialize_grads=True)
    return dict(zip(inputs, found, strict=True))


def _difference(found: Gradients, expected: Gradients, bound: float) -> str | None:
    for name, wanted in expected.items():
        error = float((found[name].float() - wanted.float()).norm() / wanted.float().norm())
        if not error <= bound:
            return f"the gradient of {name} is off by {error:.2g} of its norm (bound {bound:g})"
    return None
