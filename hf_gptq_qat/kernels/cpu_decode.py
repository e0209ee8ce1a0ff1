"""A few rows of input on the CPU: multiply straight from the packed words, which is bound by memory alone."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels.jit import STORAGE, keep, kernel, launch, narrow, pointer, prefetch, widen
from hf_gptq_qat.kernels.lanes import (
    LANES,
    PAIR_OFFSET,
    add_up,
    field,
    load,
    multiplies_pairs,
    multiply_add,
    multiply_add_pairs,
    pair_field,
    zeros,
)

MAX_TOKENS = 32  # from here on, expanding the weight once is cheaper
TILE_ROWS, STRETCH = 16, 16


def supports(tokens: int, width: int, groups: int) -> bool:
    """Whether the input is short, and each vector of words lies within one group or holds whole groups."""
    group_words = width // groups
    aligned = groups == 1 or LANES % group_words == 0 or group_words % LANES == 0
    return aligned and width >= LANES and tokens <= MAX_TOKENS


def matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    words, scale, zero_words, bits, columns = weight
    rows, groups = scale.shape
    x, tokens = x.contiguous(), x.numel() // columns
    out = x.new_empty((*x.shape[:-1], rows))
    zeros_at = 0 if zero_words is None else zero_words.data_ptr()
    multiply = _compile(x.dtype, bits, columns // groups, zero_words is None, tokens > 2)
    launch(
        multiply, rows, words.data_ptr(), scale.data_ptr(), zeros_at, x.data_ptr(), out.data_ptr(), rows, groups, tokens
    )
    return out


@cache
def _compile(dtype: torch.dtype, bits: int, group_size: int, symmetric: bool, batched: bool) -> Any:
    # As constants of the closure, these let LLVM unroll the short loops and fold the masks.
    storage, top, per_word = STORAGE[dtype], 2**bits - 1, 32 // bits
    group_words = group_size // per_word
    vector_groups = max(1, LANES // group_words)
    paired = dtype == torch.bfloat16 and bits == 4 and multiplies_pairs()
    depth, offset = (per_word // 2, PAIR_OFFSET) if paired else (per_word, 0)
    # Four sums run at once: of four rows, which share their inputs, or of four tokens, which share their codes.
    row_step, token_step, ahead = (0, 1, TILE_ROWS) if batched else (1, 0, 4)

    @kernel(fastmath=True)
    def multiply(begin: int, end: int, arguments: Any) -> None:
        words_at, scale_at, zeros_at, x_at, out_at, rows, groups, tokens = carray(arguments, 8)
        width = groups * group_words
        steps = (width + LANES - 1) // LANES
        words = carray(pointer(words_at), (rows, width), np.int32)
        scale = carray(pointer(scale_at), (rows, groups), storage)
        zero_words = carray(pointer(zeros_at), ((rows + per_word - 1) // per_word, groups), np.int32)
        x = carray(pointer(x_at), (tokens, width, per_word), storage)
        out = carray(pointer(out_at), (tokens, rows), storage)

        # Plane i holds the inputs that meet code i of each word, and if paired code i + 4 as well. Unpaired codes
        # are masked but not shifted (except the last, which holds the sign bit), so their plane is divided to
        # match. One more plane, minus the sum of the inputs, meets the zero points. A ragged last step backs up
        # to stay inside the row, and the lanes that it repeats keep inputs of zero.
        memory = np.zeros((tokens * steps * (depth + 1) + 1) * LANES, np.float32)
        planes_at = (memory.ctypes.data + 63) // 64 * 64  # a load across two cache lines costs double
        planes = carray(pointer(planes_at), (tokens, steps, depth + 1, LANES), np.float32)
        pairs = carray(pointer(planes_at), (tokens, steps, depth + 1, LANES), np.int32)
        halves = carray(pointer(planes_at), (tokens, steps, depth + 1, LANES, 2), storage)
        for token in range(tokens):
            for step in range(steps):
                start = min(step * LANES, width - LANES)
                for lane in range(step * LANES - start, LANES):
                    total = np.float32(0)
                    for i in range(per_word):
                        stored = x[token, start + lane, i]
                        total -= widen(stored)
                        if paired:
                            halves[token, step, i % depth, lane, i // depth] = stored
                        else:
                            share = np.float32(1 / (1 << bits * (i % (per_word - 1))))
                            planes[token, step, i, lane] = widen(stored) * share
                    planes[token, step, depth, lane] = total * np.float32(offset + (top + 1) // 2 if symmetric else 1)

        def accumulate(total: Any, row: int, token: int, step: int) -> Any:
            start, at = min(step * LANES, width - LANES), (token * steps + step) * (depth + 1) * LANES
            codes, group = load(words, row * width + start, LANES), start // group_words
            part = load(planes, at + depth * LANES, LANES)
            if not symmetric:
                zero = load(zero_words, row // per_word * groups + group, vector_groups)
                part = multiply_add(field(zero, row % per_word * bits, top, offset), part, zeros())
            for i in range(depth):
                if paired:
                    part = multiply_add_pairs(pair_field(codes, 4 * i), load(pairs, at + i * LANES, LANES), part)
                else:
                    code = field(codes, 0, top << bits * i, 0) if i < depth - 1 else field(codes, bits * i, top, 0)
                    part = multiply_add(code, load(planes, at + i * LANES, LANES), part)
            return multiply_add(part, load(scale, row * groups + group, vector_groups), total)

        def cell(row: int, token: int, index: int) -> tuple[int, int]:
            return (row, min(token + index, tokens - 1)) if batched else (min(row + index, end - 1), token)

        # A tile of rows, and a stretch of four tokens' planes, stay in the first-level cache together.
        stretch, totals = STRETCH if batched else steps, np.empty((TILE_ROWS + 3, tokens + 3), np.float32)
        for first in range(begin, end, TILE_ROWS):
            last, totals[:] = min(first + TILE_ROWS, end), 0
            for token in range(0, tokens, 1 + 3 * token_step):
                for start in range(0, steps, stretch):
                    for row in range(first, last, 1 + 3 * row_step):
                        b, c, d = cell(row, token, 1), cell(row, token, 2), cell(row, token, 3)
                        sum_a = sum_b = sum_c = sum_d = zeros()
                        for step in range(start, min(start + stretch, steps)):
                            for line in range(1 + 3 * row_step):
                                prefetch(words_at + 4 * ((row + ahead + line) * width + step * LANES))
                            sum_a, sum_b = accumulate(sum_a, row, token, step), accumulate(sum_b, b[0], b[1], step)
                            sum_c, sum_d = accumulate(sum_c, c[0], c[1], step), accumulate(sum_d, d[0], d[1], step)
                        for index, total in enumerate((add_up(sum_a), add_up(sum_b), add_up(sum_c), add_up(sum_d))):
                            totals[row - first + index * row_step, token + index * token_step] += total
            for token in range(tokens):
                for row in range(first, last):
                    out[token, row] = narrow(totals[row - first, token], out)
        keep(memory)

    return multiply
