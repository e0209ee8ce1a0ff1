"""Many rows of input on a GPU: expand the weight in one pass, and call the dense product."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels.cuda_layout import Tile, launch, load_tile

TILE = Tile(rows=16, slices=1, columns=256)


def supports(tokens: int, width: int, groups: int) -> bool:
    return True


def matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    rows, columns = weight.words.shape[0], weight.columns
    dense = x.new_empty((rows, columns))
    launch(_expand, (-(-rows // TILE.rows), -(-columns // TILE.columns), 1), x, dense, weight, TILE)
    return F.linear(x, dense)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _expand(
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
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[None, :, None]
    start = tl.full((1, 1, 1), tl.program_id(1) * COLUMNS, tl.int32)
    read = tl.minimum(row, rows - 1)
    dense = load_tile(words, scale, zero_words, read, start, K, GROUP, SPAN, BITS, SYMMETRIC, COLUMNS)
    column = start + tl.arange(0, COLUMNS)[None, None, :]
    tl.store(out + row.to(tl.int64) * K + column, dense, (row < rows) & (column < K))
