import pytest
import torch

from hf_gptq_qat.core.fake_quant import fake_quantize, input_range, input_scale, quantize_inputs
from hf_gptq_qat.core.grid import Grid

GRID = Grid(torch.tensor([[0.5]]), torch.tensor([[8]], dtype=torch.uint8), 4)


def test_the_gradient_is_one_inside_the_range_and_zero_where_clamped():
    values = torch.tensor([[-9, -4.3, -4.2, 0.2, 1.3, 3.7, 3.8, 9]], requires_grad=True)
    rounded = fake_quantize(values, GRID)
    rounded.sum().backward()
    assert rounded.tolist() == [[-4, -4, -4, 0, 1.5, 3.5, 3.5, 3.5]]
    assert values.grad.tolist() == [[0, 0, 1, 1, 1, 1, 0, 0]]


def test_a_gain_gets_its_exact_gradient():
    torch.manual_seed(0)
    values, pull, gain = torch.randn(1, 16) * 3, torch.randn(1, 16), torch.tensor([[0.3]], requires_grad=True)
    ours, plain = fake_quantize(values, GRID, gain), fake_quantize(values, GRID) * gain.exp()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad((out * pull).sum(), gain) for out in (ours, plain)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_inputs_take_256_values_and_a_scale_survives_its_range(dtype):
    scale = input_scale(torch.tensor(3.1), dtype)
    assert torch.equal(input_scale(input_range(scale), dtype), scale)
    assert len(quantize_inputs(torch.linspace(-9, 9, 9000).view(2, 3, -1), scale.float()).unique()) == 256
