"""Back ends for `x @ weight.T` on packed weights and for the solver's inner loop, and the choice between them."""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from hf_gptq_qat.core import solver
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels import reference
from hf_gptq_qat.kernels.cpu_dense import product_dtype

_CPU_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def choose(x: Tensor, weight: PackedWeight) -> ModuleType:
    """The fastest back end for these operands."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not _addressable(x, weight):
        return reference
    decode, prefill = _cpu_back_ends()
    return decode if decode.supports(x, weight) else prefill


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix` in the dtype of `x`, with gradients that are as fast outside `fast_products` as inside."""
    dtype = product_dtype(x.dtype) if x.is_cpu else x.dtype
    if dtype == x.dtype:
        return x @ matrix.to(dtype)
    with torch.autocast("cpu", enabled=False):
        return (x.to(dtype) @ matrix.to(dtype)).to(x.dtype)


def column_rounder(device: torch.device) -> solver.ColumnRounder:
    if device.type != "cpu":
        return solver.round_columns
    from hf_gptq_qat.kernels import cpu_rounding

    return cpu_rounding.round_columns


def _addressable(x: Tensor, weight: PackedWeight) -> bool:
    """Whether the CPU kernels, which read raw memory and check nothing, may be given these."""
    words, scale, zero_words, bits, columns = weight
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype == scale.dtype
        and x.dtype in _CPU_DTYPES
        and x.shape[-1] == columns
        and columns % (scale.shape[1] * 32 // bits) == 0
        and all(part is None or (part.is_cpu and part.is_contiguous()) for part in (words, scale, zero_words))
    )


@cache
def _cpu_back_ends() -> tuple[ModuleType, ModuleType]:
    from hf_gptq_qat.kernels import cpu_decode, cpu_prefill  # Numba is slow to import

    return cpu_decode, cpu_prefill
