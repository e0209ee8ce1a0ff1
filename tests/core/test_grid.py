import pytest
import torch

from hf_gptq_qat.core.grid import Scheme, range_grid, search_grid


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_rounding_is_within_half_a_step_and_settles(bits, symmetric, seed):
    torch.manual_seed(seed)
    weight = torch.randn(9, 96) * torch.rand(9, 1) + torch.randn(9, 1)
    grid = range_grid(weight, Scheme(bits, 32, symmetric), torch.float32)
    codes = grid.encode(weight)
    assert ((grid.decode(codes) - weight).abs() <= 0.5001 * grid.scale.repeat_interleave(32, 1)).all()
    assert torch.equal(grid.encode(grid.decode(codes)), codes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_group_of_zeros_stays_zero(dtype):
    weight = torch.zeros(2, 32)
    grid = search_grid(weight, Scheme(4, 16, False), dtype, torch.ones(32))
    assert torch.equal(grid.decode(grid.encode(weight)), weight)


@pytest.mark.parametrize("per_tensor", [False, True])
def test_the_search_beats_the_full_range(per_tensor):
    torch.manual_seed(0)
    weight, importance, scheme = torch.randn(16, 64), torch.rand(64), Scheme(4, 64, False, per_tensor)
    full, searched = range_grid(weight, scheme, torch.float32), search_grid(weight, scheme, torch.float32, importance)
    errors = [((grid.decode(grid.encode(weight)) - weight).square() * importance).sum() for grid in (full, searched)]
    assert errors[1] < 0.95 * errors[0]
    assert (len(searched.scale.unique()) == 1) == per_tensor


def test_symmetric_rounding_is_torchaos():
    torchao = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(128, 16))
    weight = layer[0].weight.detach().clone()
    torchao.quantize_(layer, torchao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=torchao.PerGroup(64)))
    grid = range_grid(weight, Scheme(4, 64, True), torch.float32)
    # Each group's most negative weight can lie exactly between two codes.
    clear = (weight / grid.scale.repeat_interleave(64, 1)) > -7.499
    torch.testing.assert_close(grid.decode(grid.encode(weight))[clear], layer[0].weight.dequantize()[clear])
