"""The GPU kernels, run by Triton's interpreter where there is no GPU."""

import os
import subprocess
import sys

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
    if dtype is torch.bfloat16 and DEVICE.type == "cpu":
        dtype = torch.float16  # the interpreter has no arithmetic in bfloat16
    for columns, rows, lead in [(widths[0], 13, (2, 1)), (9 * widths[-1], 3, ()), (widths[0], 70, (37,))]:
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


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from hf_gptq_qat.kernels import cuda_decode, cuda_prefill
jobs = [(cuda_decode._multiply, cuda_decode.FEW), (cuda_decode._multiply, cuda_decode.MORE)]
for kernel, tile in [*jobs, (cuda_prefill._expand, cuda_prefill.TILE)]:
    for capability, dtype, bits in (86, "*bf16", 4), (86, "*fp16", 8), (90, "*bf16", 4):
        constants = dict(zip(kernel.arg_names[7:], (4096, 64, 64, bits, False, *tile[:4])))
        types = dict(zip(kernel.arg_names, [dtype, dtype, "*i32", dtype, "*i32", "i32", "i32"] + ["constexpr"] * 9))
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        print(triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared)
"""


def test_the_products_compile_for_a_gpu_and_fit_the_shared_memory_of_a_small_one(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    needed = subprocess.run([sys.executable, "-c", COMPILE], stdout=subprocess.PIPE, check=True).stdout.split()
    assert len(needed) == 9 and max(map(int, needed)) <= 99 * 1024
