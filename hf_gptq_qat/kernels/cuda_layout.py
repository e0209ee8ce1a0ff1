"""What the Triton products share: reading a tile of a packed weight, and a quick launch."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_gptq_qat.core.packing import PackedWeight

_compiled: dict[Any, Any] = {}


class Tile(NamedTuple):
    """What one program takes at a time: `slices` of `columns` each, side by side."""

    rows: int
    slices: int
    columns: int
    tokens: int = 1
    warps: int = 4
    stages: int = 3


def launch(kernel: Any, grid: tuple[int, int, int], x: Tensor, out: Tensor, weight: PackedWeight, tile: Tile) -> None:
    """Decoding waits on Python, so each compiled kernel is kept, by all that Triton may have specialized it for."""
    words, scale, zero_words, bits, columns = weight
    group, device = columns // scale.shape[1], x.get_device()
    tensors = x, out, words, scale, words if zero_words is None else zero_words
    constants = (columns, group, math.gcd(group, tile.columns), bits, zero_words is None, *tile[:4])
    arguments = (*tensors, x.numel() // columns, words.shape[0], *constants)
    key = kernel.fn, device, x.dtype, words.shape, constants, *[tensor.data_ptr() % 16 for tensor in tensors]
    with torch.cuda.device(device):
        if (compiled := _compiled.get(key)) is not None:
            compiled[grid](*arguments)
        else:
            _compiled[key] = kernel[grid](*arguments, num_warps=tile.warps, num_stages=tile.stages)


@triton.jit
def load_tile(
    words: tl.tensor,
    scale: tl.tensor,
    zero_words: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BITS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The weight as `[slices, rows, COLUMNS]`, from each slice's `start`. Each `SPAN` columns share a scale."""
    dtype: tl.constexpr = scale.dtype.element_ty
    exact: tl.constexpr = dtype if BITS == 4 else tl.float32  # a type in which `_raised` codes are whole
    PER_WORD: tl.constexpr = 32 // BITS
    BYTES: tl.constexpr = K * BITS // 8
    SLICES: tl.constexpr = start.shape[0]
    ROWS: tl.constexpr = row.shape[1]

    group = tl.minimum(start + tl.arange(0, COLUMNS // SPAN)[None, None, :] * SPAN, K - 1) // GROUP
    step = tl.load(scale + row * (K // GROUP) + group).to(exact)
    if SYMMETRIC:
        zero = tl.full(step.shape, 1 << (BITS - 1), tl.int32)
    else:
        zero_word = tl.load(zero_words + row // PER_WORD * (K // GROUP) + group)
        zero = (zero_word >> (row % PER_WORD * BITS)) & ((1 << BITS) - 1)

    byte = start // (8 // BITS) + tl.arange(0, COLUMNS * BITS // 8)[None, None, :]
    byte = tl.multiple_of(byte, (1, 1, 16))
    packed = tl.load(words.to(tl.pointer_type(tl.uint8)) + row.to(tl.int64) * BYTES + byte, byte < BYTES, 0)
    codes = tl.join(_raised(packed & 15, exact), _raised(packed >> 4, exact)) if BITS == 4 else _raised(packed, exact)
    steps = tl.reshape(codes, (SLICES, ROWS, COLUMNS // SPAN, SPAN)) - _raised(zero, exact)[:, :, :, None]
    return tl.reshape(steps * step[:, :, :, None], (SLICES, ROWS, COLUMNS)).to(dtype)


@triton.jit
def _raised(code: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Plus the power of two at which floats are one apart. That is one `or`, where a conversion would be slow."""
    if dtype == tl.float32:
        return (code.to(tl.int32) | 0x4B000000).to(dtype, bitcast=True)
    else:
        return (code.to(tl.int16) | (0x6400 if dtype == tl.float16 else 0x4300)).to(dtype, bitcast=True)
