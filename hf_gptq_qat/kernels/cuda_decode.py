"""A few rows of input on a GPU: multiply straight from the packed words."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels.cuda_layout import arguments, load_tile

MAX_TOKENS = 8
TILE = {"ROWS": 4, "WORDS": 128}


def supports(tokens: int, width: int, groups: int) -> bool:
    return 0 < tokens <= MAX_TOKENS


def matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    rows = len(weight.words)
    out = x.new_empty((*x.shape[:-1], rows))
    with torch.cuda.device_of(x):
        grid = triton.cdiv(rows, TILE["ROWS"]), x.numel() // weight.columns
        _multiply[grid](x.contiguous(), out, **arguments(weight), **TILE)
    return out


@triton.jit
def _multiply(
    x: tl.tensor,
    out: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    zero_words: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    row, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    total = tl.zeros((ROWS, WORDS), tl.float32)
    for start in range(0, WIDTH, WORDS):
        word = start + tl.arange(0, WORDS)
        inside = (row[:, None] < rows) & (word[None, :] < WIDTH)
        codes, zero, step = load_tile(
            words, scale, zero_words, row[:, None], word[None, :], inside, WIDTH, GROUPS, BITS, SYMMETRIC
        )
        column = (token * WIDTH + word[:, None]) * (32 // BITS) + tl.arange(0, 32 // BITS)[None, :]
        inputs = tl.load(x + column, word[:, None] < WIDTH, 0.0).to(tl.float32)
        total += (tl.sum(codes * inputs[None, :, :], 2) - zero * tl.sum(inputs, 1)[None, :]) * step
    tl.store(out + token * rows + row, tl.sum(total, 1), row < rows)
