"""Many rows of input on the CPU: expand a tile of the weight at a time, and call the dense product."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels.cpu_dense import product_dtype
from hf_gptq_qat.kernels.jit import STORAGE, kernel, launch, narrow, pointer, widen

TILE_ELEMENTS = 2**22  # stays in the last-level cache, and small enough that malloc reuses its pages


def supports(tokens: int, width: int, groups: int) -> bool:
    return True


def matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    words, scale, zero_words, bits, columns = weight
    rows, groups = scale.shape
    tokens = x.reshape(-1, columns).to(product_dtype(x.dtype))
    expand = _compile(x.dtype, tokens.dtype, bits, columns // groups)
    out = tokens.new_empty((*x.shape[:-1], rows))
    tile = tokens.new_empty((min(rows, max(64, TILE_ELEMENTS // columns // 64 * 64)), columns))
    zeros_at = 0 if zero_words is None else zero_words.data_ptr()
    for first in range(0, rows, len(tile)):
        count = min(len(tile), rows - first)
        launch(expand, count, words.data_ptr(), scale.data_ptr(), zeros_at, tile.data_ptr(), rows, groups, first)
        torch.mm(tokens, tile[:count].T, out=out.view(-1, rows)[:, first : first + count])
    return out.to(x.dtype)


@cache
def _compile(dtype: torch.dtype, tile_dtype: torch.dtype, bits: int, group_size: int) -> Any:
    storage, top, per_word, per_byte = STORAGE[dtype], 2**bits - 1, 32 // bits, 8 // bits
    tile_storage, group_bytes = STORAGE[tile_dtype], group_size // per_byte

    @kernel(fastmath=False)
    def expand(begin: int, end: int, arguments: Any) -> None:
        words_at, scale_at, zeros_at, tile_at, rows, groups, first = carray(arguments, 7)
        packed = carray(pointer(words_at), (rows, groups, group_bytes), np.uint8)
        scale = carray(pointer(scale_at), (rows, groups), storage)
        zeros = carray(pointer(zeros_at), (rows, groups), np.int32)
        tile = carray(pointer(tile_at), (end, groups, group_size), tile_storage)
        for row in range(first + begin, first + end):
            shift = row % per_word * bits
            for g in range(groups):
                step = widen(scale[row, g])
                zero = (zeros[row // per_word, g] >> shift) & top if zeros_at else (top + 1) // 2
                for b in range(group_bytes):
                    byte = packed[row, g, b]
                    for i in range(per_byte):
                        code = (byte >> bits * i) & top
                        value = narrow(np.float32(np.int32(code - zero)) * step, scale)  # as in a dense weight
                        tile[row - first, g, b * per_byte + i] = narrow(widen(value), tile)

    return expand
