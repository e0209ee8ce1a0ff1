"""The solver's column loop for the CPU, where torch would spend its time dispatching small operations."""

from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from hf_gptq_qat.core.grid import Grid
from hf_gptq_qat.kernels.jit import kernel, launch, pointer

TILE_ROWS = 64  # of the weight: a block of them stays in the first-level cache


def round_columns(values: Tensor, anchors: Tensor, coupling: Tensor, grid: Grid) -> Tensor:
    """The same result as `core.solver.round_columns`."""
    codes = torch.empty(values.shape, dtype=torch.float32, device="cpu")
    inputs = [tensor.float().contiguous() for tensor in (values, anchors, coupling, grid.scale, grid.zero)]
    tiles = -(-values.shape[1] // TILE_ROWS)
    launch(_round, tiles, *(tensor.data_ptr() for tensor in (*inputs, codes)), *values.shape, grid.top)
    return codes


@kernel(fastmath=False)
def _round(begin: int, end: int, arguments: Any) -> None:
    values_at, anchors_at, coupling_at, scale_at, zero_at, codes_at, columns, rows, top = carray(arguments, 9)
    values = carray(pointer(values_at), (columns, rows), np.float32)
    anchors = carray(pointer(anchors_at), (columns, rows), np.float32)
    coupling = carray(pointer(coupling_at), (columns, columns), np.float32)
    scale = carray(pointer(scale_at), (columns, rows), np.float32)
    zero = carray(pointer(zero_at), (columns, rows), np.float32)
    codes = carray(pointer(codes_at), (columns, rows), np.float32)
    changes = np.zeros((columns, TILE_ROWS), np.float32)
    inherited = np.empty(TILE_ROWS, np.float32)
    for first in range(begin * TILE_ROWS, end * TILE_ROWS, TILE_ROWS):
        for j in range(columns):
            inherited[:] = 0
            for i in range(j):
                share = coupling[i, j]
                for r in range(TILE_ROWS):
                    inherited[r] += share * changes[i, r]
            for r in range(min(TILE_ROWS, rows - first)):
                at = j, first + r
                code = np.rint((values[at] + inherited[r]) / scale[at]) + zero[at]
                codes[at] = min(max(code, np.float32(0)), np.float32(top))
                changes[j, r] = anchors[at] - (codes[at] - zero[at]) * scale[at]
