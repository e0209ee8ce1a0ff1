"""Back ends for `x @ weight.T` on packed weights and for GPTQ's inner loops, and the choice between them."""

from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from hf_gptq_qat.core import hessian, solver
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels import reference
from hf_gptq_qat.kernels.cpu_dense import product_dtype
from hf_gptq_qat.kernels.trial import adds_rightly, attends_rightly, multiplies_rightly, rounds_rightly

# By device, fastest first. They are imported on first use, as Numba and Triton are slow to load.
PRODUCTS = {"cpu": ("cpu_decode", "cpu_prefill"), "cuda": ("cuda_decode", "cuda_prefill")}
ROUNDERS = {"cpu": "cpu_rounding", "cuda": "cuda_rounding"}
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def choose(x: Tensor, weight: PackedWeight) -> ModuleType:
    """The fastest back end for these operands. They read raw memory and check nothing, so the checks are here."""
    words, scale, zero_words, bits, columns = weight
    device, dtype = x.device, x.dtype
    if (
        type(x) is Tensor
        and x.shape[-1] == columns
        and dtype is scale.dtype
        and device == words.device == scale.device
        and words.is_contiguous()
        and scale.is_contiguous()
        and (zero_words is None or (zero_words.is_contiguous() and zero_words.device == device))
    ):
        return _route(device, dtype, bits, columns, scale.shape[1], zero_words is None, x.numel() // columns)
    return reference


@lru_cache(maxsize=4096)
def _route(
    device: torch.device, dtype: torch.dtype, bits: int, columns: int, groups: int, symmetric: bool, tokens: int
) -> ModuleType:
    if dtype in DTYPES and columns % (groups * 32 // bits) == 0 and _has_back_ends(device):
        tried = min(tokens, 3 if device.type == "cpu" else 65)  # beyond that, no kernel is compiled otherwise
        for kernel in map(_back_end, PRODUCTS[device.type]):
            fits = kernel.supports(tokens, columns * bits // 32, groups)
            if fits and multiplies_rightly(kernel, device, dtype, bits, columns, groups, symmetric, tried):
                return kernel
    return reference


def matmul_in_graph(x: Tensor, weight: PackedWeight) -> Tensor:
    """For `torch.compile`, which sees one operator and leaves the choice of back end until it runs."""
    if x.requires_grad:
        return reference.matmul(x, weight)
    return torch.ops.hf_gptq_qat.matmul(x, weight.words, weight.scale, weight.zero_words, weight.bits, weight.columns)


def _run(x: Tensor, words: Tensor, scale: Tensor, zero_words: Tensor | None, bits: int, columns: int) -> Tensor:
    weight = PackedWeight(words, scale, zero_words, bits, columns)
    return choose(x, weight).matmul(x, weight)


_library = torch.library.Library("hf_gptq_qat", "FRAGMENT")
_library.define("matmul(Tensor x, Tensor words, Tensor scale, Tensor? zero_words, int bits, int columns) -> Tensor")
_library.impl("matmul", _run, "CompositeExplicitAutograd")
_library.impl("matmul", lambda x, words, *_: x.new_empty((*x.shape[:-1], words.shape[0])), "Meta")


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix` in the dtype of `x`, with gradients that are as fast outside `fast_products` as inside."""
    dtype = product_dtype(x.dtype) if x.is_cpu else x.dtype
    if dtype == x.dtype:
        return x @ matrix.to(dtype)
    with torch.autocast("cpu", enabled=False):
        return (x.to(dtype) @ matrix.to(dtype)).to(x.dtype)


@cache
def column_rounder(device: torch.device) -> solver.ColumnRounder:
    if _has_back_ends(device) and rounds_rightly(kernel := _back_end(ROUNDERS[device.type]), device):
        return kernel.round_columns
    return solver.round_columns


@cache
def product_adder(device: torch.device) -> hessian.ProductAdder:
    if device.type == "cpu" and (kernel := _back_end("cpu_moments")).supports() and adds_rightly(kernel, device):
        return kernel.add_products
    return hessian.add_products


def fused_attention(query: Tensor, key: Tensor, value: Tensor) -> ModuleType | None:
    """The back end for causal attention, if it takes these operands."""
    plain = all(
        type(part) is Tensor and part.is_cpu and part.dtype is torch.bfloat16 and not part.requires_grad
        for part in (query, key, value)
    )
    alike = plain and key.shape[:-1] == value.shape[:-1] and key.shape == (len(query), key.shape[1], *query.shape[2:])
    return _attention(key.shape[3], value.shape[3]) if alike and query.shape[1] % key.shape[1] == 0 else None


@cache
def _attention(width: int, outputs: int) -> ModuleType | None:
    kernel = _back_end("cpu_causal")
    return kernel if kernel.supports(width, outputs) and attends_rightly(kernel, width, outputs) else None


def _has_back_ends(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and find_spec("triton") is not None)


def _back_end(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
