"""The CPU's faster projections give what torch's own give."""

import pytest
import torch
from torch import nn

from omni.modules.policy.cpu_linear import CPULinear, add_weight_gradient, speed_up_linear_layers, weights_packed

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only builds with MKL use them")


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("width", [512, 8192])
@pytest.mark.parametrize("length", [0, 1, 32, 33])
def test_every_route_gives_the_product_of_the_current_weights(length, width, bias):
    torch.manual_seed(0)
    layer = nn.Linear(128, width, bias=bias)
    speed_up_linear_layers(layer)
    assert type(layer) is CPULinear
    inputs = torch.randn(length, 2, 128).transpose(0, 1)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(layer(inputs), nn.functional.linear(inputs, layer.weight, layer.bias))
            layer.weight.neg_()


@pytest.mark.parametrize("length", [1, 100])
def test_the_gradients_are_torchs_own(length):
    torch.manual_seed(0)
    layer = nn.Linear(128, 512)
    inputs = torch.randn(length, 2, 128, requires_grad=True)
    direction = torch.randn(length, 2, 512)
    tensors = (inputs, layer.weight, layer.bias)
    expected = torch.autograd.grad(layer(inputs), tensors, direction)
    speed_up_linear_layers(layer)
    torch.testing.assert_close(torch.autograd.grad(layer(inputs), tensors, direction), expected, atol=1e-4, rtol=1e-5)

    total = torch.ones(512, 128)
    add_weight_gradient(total, direction.flatten(0, 1), inputs.detach().flatten(0, 1))
    torch.testing.assert_close(total, 1 + expected[1], atol=1e-4, rtol=1e-5)


@torch.no_grad()
def test_packed_weights_give_the_same_product_and_do_not_outlive_their_block():
    layer = nn.Linear(128, 512)
    inputs = torch.randn(16, 1, 128)
    speed_up_linear_layers(layer)
    with weights_packed(layer):
        assert layer.packed is not None
        torch.testing.assert_close(layer(inputs), nn.functional.linear(inputs, layer.weight, layer.bias))
    layer.weight.neg_()
    torch.testing.assert_close(layer(inputs), nn.functional.linear(inputs, layer.weight, layer.bias))


@torch.no_grad()
def test_autocast_takes_the_usual_route():
    layer = nn.Linear(128, 512)
    speed_up_linear_layers(layer)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(100, 128)).dtype == torch.bfloat16
