"""Windows, caps, sinks and image spans on CUDA's fused kernels, at the widths of the released models."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from omni.modules.families.layers.attention import Spans
from omni.modules.policy.attention import Rule, attend
from omni.modules.policy.batching import plain_batch, shared_batch
from tests.helpers import encode, gradients_of, load_policy, question, sample
from tests.modules.policy.test_attention import whole_table

# Heads, key heads, their width, the window, the cap, whether there are sinks, and whether there are image spans.
LAYERS = {
    "gemma2 full": (16, 8, 256, None, 50.0, False, False),
    "gemma2 sliding": (16, 8, 256, 4096, 50.0, False, False),
    "gemma3 full": (16, 8, 256, None, None, False, True),
    "gemma3 sliding": (16, 8, 256, 1024, None, False, True),
    "gemma4 full": (32, 4, 512, None, None, False, False),
    "gpt-oss full": (64, 8, 64, None, None, True, False),
    "gpt-oss sliding": (64, 8, 64, 128, None, True, False),
    "mistral": (32, 8, 128, 4096, None, False, False),
}


def run_layer(name, queries, keys):
    """In bf16, with torch's plain attention ruled out. Returns the inputs, the rule, the images and the output."""
    heads, key_heads, width, window, cap, has_sinks, has_images = LAYERS[name]
    torch.manual_seed(0)
    shapes = ((1, heads, queries, width), (1, key_heads, keys, width), (1, key_heads, keys, width))
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    sinks = (4 + torch.randn(heads, device="cuda")).requires_grad_() if has_sinks else None
    is_image = (torch.arange(keys, device="cuda")[None] % 300 >= 44) & has_images
    spans = Spans.of_runs(is_image, True, torch.device("cuda"))
    rule = Rule(width**-0.5, window, cap, sinks, spans.longest if has_images else 0)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        output = attend(*inputs, rule, ahead=spans.ahead[:, -queries:] if has_images else None)
    return [*inputs, sinks] if has_sinks else inputs, rule, is_image, output


@pytest.mark.parametrize(("queries", "keys"), [(2501, 2501), (333, 4500)])
@pytest.mark.parametrize("name", LAYERS)
def test_fused_kernels_follow_one_table_in_float32(name, queries, keys):
    inputs, rule, is_image, output = run_layer(name, queries, keys)
    exact = [tensor.detach().float().requires_grad_() for tensor in inputs]
    expected = whole_table(*exact[:3], replace(rule, sinks=exact[3] if exact[3:] else None), is_image)
    direction = torch.randn_like(output)
    found = (output, *torch.autograd.grad(output, inputs, direction))
    wanted = (expected, *torch.autograd.grad(expected, exact, direction.float()))
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.float() - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_at_8k_tokens_needs_less_than_one_table_of_scores(name):
    """Plain attention holds three such tables in a backward pass."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    *_, output = run_layer(name, 8192, 8192)
    output.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 4 * LAYERS[name][0] * 8192**2


@pytest.mark.parametrize("kind", ["gemma2", "gemma3", "gemma4", "gemma4-unified"])
def test_shared_gradients_in_bf16_follow_the_plain_ones_in_float32(checkpoint, kind):
    def gradient(dtype, make_batch, **settings):
        policy = load_policy(checkpoint(kind), dtype, **settings).to("cuda")
        prompt = encode(policy, question(images=int(kind != "gemma2")))
        logprobs = policy(make_batch([sample(prompt, length) for length in (3, 40, 150)]))
        with policy.attention_kernels():
            logprobs.sum().backward()
        return torch.cat([part.flatten() for part in gradients_of(policy).values()])

    expected = gradient(torch.float32, plain_batch, fused_attention=False)
    found = gradient(torch.bfloat16, shared_batch, activation_checkpointing=True)
    assert (found - expected).norm() < 0.1 * expected.norm()
