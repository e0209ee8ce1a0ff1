"""Sums of products over tokens, from bfloat16 into float32, which torch has no fast way to do on a CPU."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray
from torch import Tensor

from hf_gptq_qat.kernels.jit import kernel, launch, pointer
from hf_gptq_qat.kernels.lanes import BAND, PANEL, add_band, multiplies_pairs

TOKENS = 2048  # at a time: a few panels of them stay in the second-level cache
SHARED = 4  # panels of the right operand that meet each panel of the left while it is in that cache


def supports() -> bool:
    """Where there are matrix units, oneDNN uses them, and is faster."""
    return multiplies_pairs() and not torch.cpu._is_amx_tile_supported()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """As `core.hessian.add_product`."""
    rows, columns = total.shape
    whole = total.is_contiguous() and rows % BAND == columns % PANEL == 0
    out = total if whole else total.new_zeros((rows + -rows % BAND, columns + -columns % PANEL))
    for start in range(0, len(right), TOKENS):
        rights = _panels(right[start : start + TOKENS])
        lefts = rights if left is right else _panels(left[start : start + TOKENS])
        addresses = out.data_ptr(), lefts.data_ptr(), rights.data_ptr()
        launch(_add, len(rights), *addresses, *out.shape, rights.shape[1])
    if not whole:
        total += out[:rows, :columns]


def _panels(x: Tensor) -> Tensor:
    """`[panels, steps, PANEL]` words, each of which holds a column's values for two tokens."""
    padding = (0, -x.shape[1] % PANEL, 0, len(x) % 2)
    x = (F.pad(x, padding) if any(padding) else x).bfloat16().contiguous()
    out = x.new_empty((x.shape[1] // PANEL, len(x) // 2, PANEL), dtype=torch.int32)
    launch(_pair, out.shape[1], x.data_ptr(), out.data_ptr(), *out.shape[:2])
    return out


@kernel(fastmath=False)
def _pair(begin: int, end: int, arguments: Any) -> None:
    x_at, out_at, panels, steps = carray(arguments, 4)
    x = carray(pointer(x_at), (steps, 2, panels, PANEL), np.uint16)
    out = carray(pointer(out_at), (panels, steps, PANEL), np.uint32)
    for first in range(begin, end, 8):
        for panel in range(panels):
            for step in range(first, min(first + 8, end)):
                even, odd, words = x[step, 0, panel], x[step, 1, panel], out[panel, step]
                for lane in range(len(words)):
                    words[lane] = np.uint32(even[lane]) | np.uint32(odd[lane]) << np.uint32(16)


@kernel(fastmath=False)
def _add(begin: int, end: int, arguments: Any) -> None:
    total_at, left_at, right_at, rows, columns, steps = carray(arguments, 6)
    for first in range(begin, end, SHARED):
        for row in range(0, rows, BAND):
            band_at = left_at + 4 * (row // PANEL * steps * PANEL + row % PANEL)
            for index in range(first, min(first + SHARED, end)):
                # From both ends by turns, so that threads get equal shares of a triangle.
                column = index // 2 * PANEL if index % 2 else columns - (index // 2 + 1) * PANEL
                if row < column + PANEL or left_at != right_at:
                    out_at = total_at + 4 * (row * columns + column)
                    add_band(out_at, columns, band_at, (1, PANEL), right_at + 4 * column * steps, steps)
