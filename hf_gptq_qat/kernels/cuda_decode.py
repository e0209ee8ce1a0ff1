"""A few rows of input on a GPU: expand the weight in registers, on its way to the tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels.cuda_layout import Tile, launch, load_tile

MAX_TOKENS = 64
# A layer has too few rows to fill a GPU, so each warp takes its own slice of the columns.
FEW = Tile(rows=16, slices=4, columns=128, tokens=8)
MORE = Tile(rows=32, slices=4, columns=64, tokens=32, stages=2)


def supports(tokens: int, width: int, groups: int) -> bool:
    return 0 < tokens <= MAX_TOKENS


def matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    tokens, rows = x.numel() // weight.columns, weight.words.shape[0]
    out, tile = x.new_empty((*x.shape[:-1], rows)), FEW if tokens <= FEW.tokens else MORE
    launch(_multiply, (-(-rows // tile.rows), -(-tokens // tile.tokens), 1), x.contiguous(), out, weight, tile)
    return out


@triton.jit(do_not_specialize=["tokens", "rows"])
def _multiply(
    x: tl.tensor,
    out: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    zero_words: tl.tensor,
    tokens: int,
    rows: int,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BITS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    read = tl.minimum(row, rows - 1)[None, :, None]
    total = tl.zeros((SLICES, ROWS, TOKENS), tl.float32)
    for first in range(0, K, SLICES * COLUMNS):
        start = first + tl.arange(0, SLICES)[:, None, None] * COLUMNS
        dense = load_tile(words, scale, zero_words, read, start, K, GROUP, SPAN, BITS, SYMMETRIC, COLUMNS)
        column = start + tl.arange(0, COLUMNS)[None, :, None]
        inputs = tl.load(x + token[None, None, :] * K + column, (token[None, None, :] < tokens) & (column < K), 0.0)
        total = tl.dot(dense, inputs, total, input_precision="tf32x3")  # which only float32 heeds
    inside = (token[None, :] < tokens) & (row[:, None] < rows)
    tl.store(out + token[None, :] * rows + row[:, None], tl.sum(total, 0), inside)
