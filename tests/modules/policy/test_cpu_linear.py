"""The CPU's faster projections give what torch's own give."""

import pytest
import torch
from torch import nn

from omni.modules.policy.cpu_linear import CPULinear, speed_up_linear_layers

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


def test_gradients_and_autocast_take_the_usual_route():
    layer, inputs = nn.Linear(128, 512), torch.randn(100, 128)
    speed_up_linear_layers(layer)
    layer(inputs).sum().backward()
    torch.testing.assert_close(layer.weight.grad[0], inputs.sum(0))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert layer(inputs).dtype == torch.bfloat16
