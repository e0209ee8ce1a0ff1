"""Many rows of input on a GPU: expand the weight in one pass, and call the dense product."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels.cuda_layout import arguments, load_tile

TILE = {"ROWS": 8, "WORDS": 64}


def supports(tokens: int, width: int, groups: int) -> bool:
    return True


def matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    rows, width = weight.words.shape
    dense = x.new_empty((rows, weight.columns))
    with torch.cuda.device_of(x):
        _expand[triton.cdiv(rows, TILE["ROWS"]), triton.cdiv(width, TILE["WORDS"])](dense, **arguments(weight), **TILE)
    return F.linear(x, dense)


@triton.jit
def _expand(
    dense: tl.tensor,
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
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    word = (tl.program_id(1) * WORDS + tl.arange(0, WORDS))[None, :]
    inside = (row < rows) & (word < WIDTH)
    codes, zero, step = load_tile(words, scale, zero_words, row, word, inside, WIDTH, GROUPS, BITS, SYMMETRIC)
    at = (row * WIDTH + word).to(tl.int64)[:, :, None] * (32 // BITS) + tl.arange(0, 32 // BITS)[None, None, :]
    tl.store(dense + at, (codes - zero[:, :, None]) * step[:, :, None], inside[:, :, None])
