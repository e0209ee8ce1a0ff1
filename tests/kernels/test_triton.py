"""The GPU kernels, run on the CPU by Triton's interpreter."""

import os

import pytest
import torch

from hf_gptq_qat.core.grid import Scheme, range_grid
from hf_gptq_qat.core.hessian import factorize
from hf_gptq_qat.core.solver import solve
from hf_gptq_qat.kernels import reference
from hf_gptq_qat.kernels.trial import multiplies_rightly, rounds_rightly
from tests.kernels.test_matmul import VARIANTS, random_weight

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytest.importorskip("triton")
assert DEVICE.type == "cuda" or os.environ["TRITON_INTERPRET"] == "1"

from hf_gptq_qat.kernels import cuda_decode, cuda_prefill, cuda_rounding  # noqa: E402


@pytest.mark.parametrize("kernel", [cuda_decode, cuda_prefill], ids=["decode", "prefill"])
@pytest.mark.parametrize(("dtype", "bits", "group_size", "symmetric", "widths"), VARIANTS)
def test_products_match_the_reference(kernel, dtype, bits, group_size, symmetric, widths):
    torch.manual_seed(0)
    for columns, rows, lead in [(widths[0], 13, (2, 1)), (9 * widths[-1], 3, ())]:
        with DEVICE:
            weight, x = random_weight(rows, columns, dtype, bits, group_size, symmetric)[0], torch.randn(*lead, columns)
        rounding = max(torch.finfo(dtype).eps, 1e-6) * columns**0.5 * 2
        found, expected = (one.matmul(x.to(dtype), weight) for one in (kernel, reference))
        torch.testing.assert_close(found, expected, atol=rounding, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_column_loop_gives_the_solvers_codes(bits):
    torch.manual_seed(0)
    with DEVICE:
        weight, x = torch.randn(19, 96), torch.randn(300, 96) + torch.randn(300, 1)
    grid, curvature = range_grid(weight, Scheme(bits, 32, False), torch.float32, 0.8), factorize(x.T @ x, 0.01, True)
    found, expected = (
        solve(weight, grid, curvature, block_size=40, sweeps=1, **choice).codes
        for choice in ({"rounder": cuda_rounding.round_columns}, {})
    )
    assert (found == expected).float().mean() > 0.99


def test_they_pass_the_trial_that_comes_before_first_use():
    assert rounds_rightly(cuda_rounding, DEVICE)
    assert multiplies_rightly(cuda_decode, DEVICE, torch.float16, 4, 128, 2, False, 1)
