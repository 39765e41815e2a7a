"""The least time that a step could take: its necessary products, at this machine's rate for large ones."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from omni.modules.policy.cpu_linear import speed_up_linear_layers


@torch.no_grad()
def matmul_rate() -> float:
    """FLOPs per second in float32, the best of several tries with every kernel that Omni uses."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = 8192 if device == "cuda" else 2048
    left, right = torch.randn(2, size, size, device=device)
    layer = nn.Linear(size, size, bias=False, device=device)
    speed_up_linear_layers(layer)
    seconds = []
    for product in (lambda: left @ right, lambda: left @ right.T, lambda: layer(left)) * 5:
        start = time.perf_counter()
        float(product()[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def necessary_flops(policy: Any, groups: Sequence[Any], has_reference: bool) -> float:
    """Each image once through the tower. Each token once to generate, three times to train, once for a reference."""
    config = policy.decoder.config
    per_token = 2 * sum(m.weight.numel() for m in policy.decoder.modules() if isinstance(m, nn.Linear))
    for experts in (m for m in policy.decoder.modules() if hasattr(m, "num_experts") and hasattr(m, "up_proj")):
        per_token += 2 * config.num_experts_per_tok * (experts.up_proj[0].numel() + experts.down_proj[0].numel())
    per_pair = 4 * sum(m.out_features for name, m in policy.decoder.named_modules() if name.endswith("q_proj"))
    total = 0.0
    for group in groups:
        prompt = len(group.encoded)
        lengths = [len(rollout.ids) for rollout in group.rollouts]
        tokens = prompt + sum(length - 1 for length in lengths)
        pairs = prompt**2 / 2 + sum((length - 1) * (prompt + length / 2) for length in lengths)
        total += (4 + has_reference) * (
            per_token * tokens + per_pair * pairs + 2 * policy.head.weight.numel() * sum(lengths)
        )
        total += sum(_tower_flops(policy, image) for image in group.prompt.images)
    return total


@torch.no_grad()
def _tower_flops(policy: Any, image: Any) -> float:
    """Counted from the shapes that the tower's layers really see."""
    counts = []

    def count(name: str, layer: nn.Module, output: torch.Tensor) -> None:
        counts.append(2 * output.numel() * layer.weight[0].numel())
        if name.endswith(("q_proj", "query")):  # both products of its attention
            counts.append(4 * output.numel() * output.shape[-2])

    hooks = [
        layer.register_forward_hook(lambda layer, _, output, name=name: count(name, layer, output))
        for name, layer in policy.model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    policy.run_tower(policy.family.process_image(image.load(), None))
    for hook in hooks:
        hook.remove()
    return sum(counts)
