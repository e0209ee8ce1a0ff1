"""The solver's column loop for a GPU, in one launch: each program keeps a few rows of the weight in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_gptq_qat.core import solver
from hf_gptq_qat.core.grid import Grid

TILE_ROWS = 16
MAX_COLUMNS = 256  # more would not fit in registers


def round_columns(values: Tensor, anchors: Tensor, coupling: Tensor, grid: Grid) -> Tensor:
    """The same result as `core.solver.round_columns`."""
    columns, rows = values.shape
    if columns > MAX_COLUMNS:
        return solver.round_columns(values, anchors, coupling, grid)
    codes = values.new_empty(values.shape, dtype=torch.float32)
    inputs = [tensor.float().contiguous() for tensor in (values, anchors, coupling, grid.scale, grid.zero)]
    with torch.cuda.device_of(values):
        sizes = {"COLUMNS": columns, "PADDED": triton.next_power_of_2(columns), "ROWS": TILE_ROWS}
        _round[(triton.cdiv(rows, TILE_ROWS),)](*inputs, codes, rows, float(grid.top), **sizes)
    return codes


@triton.jit
def _round(
    values: tl.tensor,
    anchors: tl.tensor,
    coupling: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    codes: tl.tensor,
    rows: int,
    top: float,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    inside = row < rows
    tile = tl.load(values + column[:, None] * rows + row[None, :], (column[:, None] < COLUMNS) & inside[None, :], 0.0)
    for j in range(COLUMNS):
        at = j * rows + row
        step, offset = tl.load(scale + at, inside, 1.0), tl.load(zero + at, inside, 0.0)
        steps = tl.div_rn(tl.sum(tl.where(column[:, None] == j, tile, 0.0), 0), step)
        steps = tl.minimum(tl.maximum(steps, -offset), top - offset)
        steps = (steps + 12582912.0) - 12582912.0  # at 1.5 * 2 ** 23 floats are whole, so this rounds to even
        tl.store(codes + at, steps + offset, inside)
        change = tl.load(anchors + at, inside, 0.0) - steps * step
        tile += tl.load(coupling + j * COLUMNS + column, column < COLUMNS, 0.0)[:, None] * change[None, :]
