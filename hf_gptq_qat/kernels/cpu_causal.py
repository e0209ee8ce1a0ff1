"""Causal attention in bfloat16, a band of queries at a time, whose float32 scores never leave the cache."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray
from torch import Tensor

from hf_gptq_qat.kernels.jit import keep, kernel, launch, narrow, pointer
from hf_gptq_qat.kernels.lanes import BAND, PANEL, add_band, multiplies_pairs
from hf_gptq_qat.kernels.panels import token_panels

FRACTION = 2**32  # the scale travels as an integer
POWERS = (1.0, 0.69312, 0.24024, 0.05592, 0.0096)  # of x in 2 ** x: a least-squares fit for |x| up to a half


def supports(width: int, outputs: int) -> bool:
    return width % 2 == outputs % PANEL == 0 and multiplies_pairs()


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """As `scaled_dot_product_attention`, for a positive scale."""
    (batch, heads, length, width), groups, outputs = query.shape, key.shape[1], value.shape[3]
    padding = -length % PANEL
    query, key, value = (F.pad(part.transpose(1, 2), (0, 0, 0, 0, 0, padding)) for part in (query, key, value))
    keys = key.contiguous().view(torch.int32).unflatten(1, (-1, PANEL)).permute(0, 3, 1, 4, 2).contiguous()
    out = query.new_empty((batch, length + padding, heads, outputs))
    operands = query.contiguous(), keys, token_panels(value.reshape(-1, groups * outputs)), out
    sizes = batch, length + padding, heads, groups, width // 2, outputs, round(scale / math.log(2) * FRACTION)
    launch(_attend, batch * heads, *(part.data_ptr() for part in operands), *sizes)
    return out[:, :length].transpose(1, 2)


@kernel(fastmath=True)
def _attend(begin: int, end: int, arguments: Any) -> None:
    query_at, keys_at, values_at, out_at, batch, length, heads, groups, steps, outputs, scaled = carray(arguments, 11)
    out, scale = carray(pointer(out_at), (batch, length, heads, outputs), np.uint16), np.float32(scaled / FRACTION)
    scores, weights = np.empty((BAND, length), np.float32), np.empty((BAND, length), np.uint16)
    sums, shares = np.empty((BAND, outputs), np.float32), np.empty(BAND, np.float32)
    scores_at, weights_at = np.int64(scores.ctypes.data), np.int64(weights.ctypes.data)
    sums_at = np.int64(sums.ctypes.data)

    def ordered(bits: Any) -> Any:
        """From a float's bits to an integer that sorts as it does, or back. LLVM vectorizes their maximum."""
        return np.int32(bits ^ np.int32(bits >> np.int32(31)) & np.int32(0x7FFFFFFF))

    def soften(line: Any, into: Any) -> Any:
        """The numerators of a softmax, and their sum."""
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
        group = head // (heads // groups)
        for first in range(0, length, BAND):
            seen = (first // PANEL + 1) * PANEL
            scores[:, :seen], sums[:] = 0, 0
            band_at = query_at + 4 * ((row * length + first) * heads + head) * steps
            for start in range(0, seen, PANEL):
                panel_at = keys_at + 4 * ((row * groups + group) * length + start) * steps
                add_band(scores_at + 4 * start, length, band_at, (heads * steps, 1), panel_at, steps)
            for i in range(BAND):
                scores[i, first + i + 1 : seen] = -np.inf
                shares[i] = np.float32(1) / soften(scores[i, :seen], weights[i])
            for start in range(0, outputs, PANEL):
                panel_at = values_at + 2 * ((group * outputs + start) * batch + row * PANEL) * length
                add_band(sums_at + 4 * start, outputs, weights_at, (length // 2, 1), panel_at, (first + BAND) // 2)
            for i in range(BAND):
                for j in range(outputs):
                    out[row, first + i, head, j] = narrow(sums[i, j] * shares[i], out)
    keep(weights)
