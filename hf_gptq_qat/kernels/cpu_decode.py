"""A few rows of input on the CPU: multiply straight from the packed words, which is bound by memory alone."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.kernels.jit import STORAGE, kernel, launch, narrow, pointer, prefetch, widen
from hf_gptq_qat.kernels.lanes import LANES, add_up, field, load, multiply_add, zeros

MAX_TOKENS = 8  # from here on, expanding the weight once is cheaper than unpacking it for each token


def supports(x: Tensor, weight: PackedWeight) -> bool:
    """Whether the input is short, and each vector of words lies within one group or holds whole groups."""
    width, groups = weight.words.shape[1], weight.scale.shape[1]
    group_words = width // groups
    aligned = groups == 1 or LANES % group_words == 0 or group_words % LANES == 0
    return aligned and width >= LANES and x.numel() <= MAX_TOKENS * weight.columns


def matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    words, scale, zero_words, bits, columns = weight
    rows, groups = scale.shape
    x = x.contiguous()
    out = x.new_empty((*x.shape[:-1], rows))
    zeros_at = 0 if zero_words is None else zero_words.data_ptr()
    addresses = words.data_ptr(), scale.data_ptr(), zeros_at, x.data_ptr(), out.data_ptr()
    multiply = _compile(x.dtype, bits, columns // groups, zero_words is None)
    launch(multiply, rows, *addresses, rows, groups, x.numel() // columns)
    return out


@cache
def _compile(dtype: torch.dtype, bits: int, group_size: int, symmetric: bool) -> Any:
    # As constants of the closure, these let LLVM unroll the short loops and fold the masks.
    storage, top, per_word = STORAGE[dtype], 2**bits - 1, 32 // bits
    group_words = group_size // per_word
    vector_groups = max(1, LANES // group_words)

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

        # Plane i holds the inputs that meet code i of each word. Codes are masked but not shifted (except
        # the last, which holds the sign bit), so their plane is divided to match. One more plane, minus the
        # sum of the others, meets the zero points. A ragged last step backs up to stay inside the row, and
        # the lanes that it repeats keep inputs of zero.
        planes = np.zeros((tokens, steps, per_word + 1, LANES), np.float32)
        for token in range(tokens):
            for step in range(steps):
                start = min(step * LANES, width - LANES)
                for lane in range(step * LANES - start, LANES):
                    for i in range(per_word):
                        value = widen(x[token, start + lane, i])
                        planes[token, step, i, lane] = value * np.float32(1 / (1 << bits * (i % (per_word - 1))))
                        planes[token, step, per_word, lane] -= value * np.float32((top + 1) // 2 if symmetric else 1)

        def accumulate(total: Any, row: int, start: int, at: int) -> Any:
            prefetch(words_at + 4 * ((row + 4) * width + start))
            codes, group = load(words, row * width + start, LANES), start // group_words
            part = load(planes, at + per_word * LANES, LANES)
            if not symmetric:
                zero = load(zero_words, row // per_word * groups + group, vector_groups)
                part = multiply_add(field(zero, row % per_word * bits, top), part, zeros())
            for i in range(per_word):
                code = field(codes, 0, top << bits * i) if i < per_word - 1 else field(codes, bits * i, top)
                part = multiply_add(code, load(planes, at + i * LANES, LANES), part)
            return multiply_add(part, load(scale, row * groups + group, vector_groups), total)

        # Four rows at a time share each load of the planes.
        for a in range(begin, end, 4):
            b, c, d = min(a + 1, end - 1), min(a + 2, end - 1), min(a + 3, end - 1)
            for token in range(tokens):
                sum_a = sum_b = sum_c = sum_d = zeros()
                for step in range(steps):
                    start, at = min(step * LANES, width - LANES), (token * steps + step) * (per_word + 1) * LANES
                    sum_a, sum_b = accumulate(sum_a, a, start, at), accumulate(sum_b, b, start, at)
                    sum_c, sum_d = accumulate(sum_c, c, start, at), accumulate(sum_d, d, start, at)
                out[token, a], out[token, b] = narrow(add_up(sum_a), out), narrow(add_up(sum_b), out)
                out[token, c], out[token, d] = narrow(add_up(sum_c), out), narrow(add_up(sum_d), out)

    return multiply
