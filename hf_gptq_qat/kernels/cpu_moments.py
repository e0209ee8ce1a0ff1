"""Sums of products over tokens, from bfloat16 into float32, which torch has no fast way to do on a CPU."""

from typing import Any

import torch
from numba import carray
from torch import Tensor

from hf_gptq_qat.kernels.jit import kernel, launch
from hf_gptq_qat.kernels.lanes import BAND, PANEL, add_band, multiplies_pairs
from hf_gptq_qat.kernels.panels import token_panels

TOKENS = 2048  # at a time: a few panels of them stay in the second-level cache
SHARED = 4  # panels of the right operand that meet each panel of the left while it is in that cache


def supports() -> bool:
    """Where there are matrix units, oneDNN uses them, and is faster."""
    return multiplies_pairs() and not torch.cpu._is_amx_tile_supported()


def add_products(right: Tensor, sums: list[tuple[Tensor, Tensor]]) -> None:
    """As in `core.hessian`."""
    for start in range(0, len(right), TOKENS):
        rights = token_panels(right[start : start + TOKENS])
        for total, left in sums:
            _add_panels(total, rights if left is right else token_panels(left[start : start + TOKENS]), rights)


def _add_panels(total: Tensor, lefts: Tensor, rights: Tensor) -> None:
    rows, columns = total.shape
    whole = total.is_contiguous() and rows % BAND == columns % PANEL == 0
    out = total if whole else total.new_zeros((rows + -rows % BAND, columns + -columns % PANEL))
    launch(_add, len(rights), out.data_ptr(), lefts.data_ptr(), rights.data_ptr(), *out.shape, rights.shape[1])
    if not whole:
        total += out[:rows, :columns]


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
