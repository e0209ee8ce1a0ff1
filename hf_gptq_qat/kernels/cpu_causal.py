"""Causal attention in bfloat16, a band of queries at a time, whose float32 scores never leave the cache."""

import math
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from hf_gptq_qat.kernels.jit import keep, kernel, launch, narrow, pointer
from hf_gptq_qat.kernels.lanes import BAND, PANEL, add_band, multiplies_pairs

FRACTION = 2**32  # the scale travels as an integer
POWERS = (1.0, 0.69312, 0.24024, 0.05592, 0.0096)  # of x in 2 ** x: a least-squares fit for |x| up to a half


def supports(width: int, outputs: int) -> bool:
    return width % 2 == outputs % PANEL == 0 and multiplies_pairs()


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """As `scaled_dot_product_attention`, for a positive scale."""
    (batch, heads, length, width), groups, padding = query.shape, key.shape[1], -query.shape[2] % PANEL
    if padding:
        query, key, value = (torch.nn.functional.pad(part, (0, 0, 0, padding)) for part in (query, key, value))
    operands = [part.transpose(1, 2).contiguous() for part in (query, key, value)]
    out = query.new_empty((batch, length + padding, heads, value.shape[3]))
    sizes = batch, length + padding, heads, groups, width, value.shape[3], round(scale / math.log(2) * FRACTION)
    launch(_attend, batch * heads, *(part.data_ptr() for part in (*operands, out)), *sizes)
    return out[:, :length].transpose(1, 2)


@kernel(fastmath=True)
def _attend(begin: int, end: int, arguments: Any) -> None:
    query_at, key_at, value_at, out_at, batch, length, heads, groups, width, outputs, scaled = carray(arguments, 11)
    key = carray(pointer(key_at), (batch, length, groups, width // 2), np.uint32)
    value = carray(pointer(value_at), (batch, length // 2, 2, groups, outputs // PANEL, PANEL), np.uint16)
    out = carray(pointer(out_at), (batch, length, heads, outputs), np.uint16)
    sizes = np.cumsum(np.array([width // 2, outputs // 2, BAND, BAND // 2])) * length
    memory = np.empty(sizes[3] + BAND * outputs + 16, np.uint32)
    keys_at = (memory.ctypes.data + 63) // 64 * 64  # a load across two cache lines costs double
    values_at, scores_at, weights_at, sums_at = keys_at + 4 * sizes
    keys = carray(pointer(keys_at), (length // PANEL, width // 2, PANEL), np.uint32)
    values = carray(pointer(values_at), (outputs // PANEL, length // 2, PANEL), np.uint32)
    scores = carray(pointer(scores_at), (BAND, length), np.float32)
    weights = carray(pointer(weights_at), (BAND, length), np.uint16)
    sums, shares = carray(pointer(sums_at), (BAND, outputs), np.float32), np.empty(BAND, np.float32)
    scale = np.float32(scaled / FRACTION)

    def lay_out(row: int, group: int) -> None:
        for token in range(length):
            for step in range(width // 2):
                keys[token // PANEL, step, token % PANEL] = key[row, token, group, step]
        for step in range(length // 2):
            for panel in range(outputs // PANEL):
                even, odd, words = (
                    value[row, step, 0, group, panel],
                    value[row, step, 1, group, panel],
                    values[panel, step],
                )
                for lane in range(len(words)):
                    words[lane] = np.uint32(even[lane]) | np.uint32(odd[lane]) << np.uint32(16)

    def ordered(bits: Any) -> Any:
        """From a float's bits to an integer that sorts as it does, or back. LLVM vectorizes their maximum."""
        return np.int32(bits ^ np.int32(bits >> np.int32(31)) & np.int32(0x7FFFFFFF))

    def soften(line: Any, into: Any) -> Any:
        highest, total = np.int32(-(2**31)), np.float32(0)
        for i in range(len(line)):
            highest = max(highest, ordered(np.float32(line[i]).view(np.int32)))
        top = np.int32(ordered(highest)).view(np.float32)
        for i in range(len(line)):
            power = (line[i] - top) * scale
            whole = np.rint(power)
            rest, weight = power - whole, np.float32(POWERS[4])
            for coefficient in (POWERS[3], POWERS[2], POWERS[1], POWERS[0]):
                weight = weight * rest + np.float32(coefficient)
            weight *= np.int32(np.int32(np.int32(whole) + np.int32(127)) << np.int32(23)).view(np.float32)
            weight = np.float32(0) if power < np.float32(-126) else weight
            total += weight
            into[i] = narrow(weight, into)
        return total

    for index in range(begin, end):
        row, head = divmod(index, heads)
        if index == begin or head % (heads // groups) == 0:
            lay_out(row, head // (heads // groups))
        for first in range(0, length, BAND):
            seen, band_at = (first // PANEL + 1) * PANEL, query_at + 2 * ((row * length + first) * heads + head) * width
            scores[:, :seen], sums[:] = 0, 0
            for start in range(0, seen, PANEL):
                add_band(
                    scores_at + 4 * start,
                    length,
                    band_at,
                    (heads * width // 2, 1),
                    keys_at + 2 * start * width,
                    width // 2,
                )
            for i in range(BAND):
                scores[i, first + i + 1 : seen] = -np.inf
                shares[i] = np.float32(1) / soften(scores[i, :seen], weights[i])
            for start in range(0, outputs, PANEL):
                add_band(
                    sums_at + 4 * start,
                    outputs,
                    weights_at,
                    (length // 2, 1),
                    values_at + 2 * start * length,
                    (first + BAND) // 2,
                )
            for i in range(BAND):
                for j in range(outputs):
                    out[row, first + i, head, j] = narrow(sums[i, j] * shares[i], out)
    keep(memory)
