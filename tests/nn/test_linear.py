import copy

import pytest
import torch

from hf_gptq_qat.nn.linear import PackedLinear
from tests.kernels.test_matmul import random_weight


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return PackedLinear(random_weight(24, 128)[0], torch.nn.Parameter(torch.randn(24)))


@pytest.mark.parametrize("tokens", [1, 40])
def test_outputs_and_gradients_are_those_of_a_dense_layer(layer, tokens):
    x = torch.randn(2, tokens, 128, requires_grad=True)
    ours, dense = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    gradients = [torch.autograd.grad(out.square().sum(), [x, layer.bias]) for out in (ours, dense)]
    torch.testing.assert_close(ours, dense, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_an_input_of_the_wrong_width_is_an_error(layer):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(torch.randn(2, 64))


def test_it_runs_on_another_device(layer):
    assert layer.to("meta")(torch.empty(3, 128, device="meta")).shape == (3, 24)


def test_it_compiles_to_one_graph(layer):
    x = torch.randn(3, 128)
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x), atol=1e-4, rtol=0)


def test_writes_to_the_weight_take_effect_and_reads_leave_it_packed(layer):
    x, before = torch.randn(3, 128), copy.deepcopy(layer.weight.data)
    layer.weight = layer.weight
    assert layer.edited is None
    layer.weight.data += 1
    torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, before + 1, layer.bias))
    layer.weight.data.copy_(before)
    assert layer.edited is None
