import pytest
import torch

from hf_gptq_qat import kernels
from hf_gptq_qat.core.grid import Grid, QuantizedWeight
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels import cpu_decode, cpu_prefill, reference

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Each is compiled on its own: dtype, bits, group size, symmetric, and the widths to try.
VARIANTS = [
    (BF16, 4, 64, False, (128, 192, 576)),
    (FP32, 4, 64, False, (128, 320)),
    (FP16, 4, 32, True, (160, 256)),
    (FP32, 4, 16, False, (144,)),
    (BF16, 4, 256, False, (256, 768)),
    (FP32, 4, 200, True, (200,)),
    (BF16, 8, 32, False, (64, 96)),
    (FP32, 8, 128, True, (384,)),
]


def random_weight(rows, columns, dtype=FP32, bits=4, group_size=64, symmetric=False):
    groups = (rows, columns // group_size)
    zero = torch.full(groups, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, groups)
    grid = Grid(((torch.rand(groups) + 0.1) / 2**bits).to(dtype), zero.byte(), bits)
    weight = QuantizedWeight(torch.randint(2**bits, (rows, columns), dtype=torch.uint8), grid)
    return PackedWeight.of(weight, symmetric), grid.decode(weight.codes)


@pytest.mark.parametrize("kernel", [cpu_decode, cpu_prefill], ids=["decode", "prefill"])
@pytest.mark.parametrize(("dtype", "bits", "group_size", "symmetric", "widths"), VARIANTS)
def test_kernels_match_the_reference_at_odd_shapes(kernel, dtype, bits, group_size, symmetric, widths):
    torch.manual_seed(0)
    for columns in widths:
        for rows, lead in [(1, (1,)), (3, ()), (13, (2, 3)), (67, (1, 1)), (130, (7,)), (5, (0,))]:
            weight, dense = random_weight(rows, columns, dtype, bits, group_size, symmetric)
            x = torch.randn(*lead, 2 * columns).to(dtype)[..., ::2]
            assert cpu_decode.supports(x.numel() // columns, weight.words.shape[1], weight.scale.shape[1])
            rounding = max(torch.finfo(dtype).eps, 1e-6) * columns**0.5 * 2
            expected = reference.matmul(x, weight)
            torch.testing.assert_close(expected.float(), x.float() @ dense.T, atol=rounding, rtol=0)
            torch.testing.assert_close(kernel.matmul(x, weight), expected, atol=rounding, rtol=0)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_prefill_expands_to_the_very_weights_across_tiles(monkeypatch, dtype):
    monkeypatch.setattr(cpu_prefill, "TILE_ELEMENTS", 1)
    weight, dense = random_weight(150, 128, dtype)
    assert torch.equal(cpu_prefill.matmul(torch.eye(128, dtype=dtype), weight), dense.to(dtype).T)


@pytest.mark.parametrize(
    ("tokens", "columns", "group_size", "x_dtype", "expected"),
    [
        (1, 128, 64, FP32, cpu_decode),
        (40, 128, 64, FP32, cpu_prefill),
        (1, 64, 64, FP32, cpu_prefill),
        (1, 144, 24, FP32, cpu_prefill),
        (1, 131, 131, FP32, reference),
        (1, 140, 20, FP32, reference),
        (1, 128, 64, torch.float64, reference),
    ],
)
def test_each_shape_goes_to_a_kernel_that_is_right_for_it(tokens, columns, group_size, x_dtype, expected):
    weight, dense = random_weight(10, columns, group_size=group_size)
    x = torch.randn(tokens, columns, dtype=x_dtype)
    assert kernels.choose(x, weight) is expected
    torch.testing.assert_close(expected.matmul(x, weight).float(), x.float() @ dense.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("kernel", [cpu_decode, cpu_prefill], ids=["decode", "prefill"])
def test_nan_is_passed_on(kernel, dtype):
    x = torch.ones(1, 128, dtype=dtype)
    x[0, 5] = torch.nan
    assert kernel.matmul(x, random_weight(8, 128, dtype)[0]).isnan().all()


def test_a_back_end_that_differs_from_the_reference_is_not_used(monkeypatch):
    monkeypatch.setattr(cpu_decode, "matmul", lambda x, weight: 1.1 * reference.matmul(x, weight))
    with pytest.warns(UserWarning, match="cpu_decode is not used on cpu"):
        assert kernels.choose(torch.randn(1, 64 * 77), random_weight(8, 64 * 77)[0]) is cpu_prefill
