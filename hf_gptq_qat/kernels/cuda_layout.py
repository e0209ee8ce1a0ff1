"""What the Triton kernels share: reading a tile of a packed weight."""

from typing import Any

import triton
import triton.language as tl

from hf_gptq_qat.core.packing import PackedWeight


def arguments(weight: PackedWeight) -> dict[str, Any]:
    words, scale, zero_words, bits, _ = weight
    return {
        "words": words,
        "scale": scale,
        "zero_words": words if zero_words is None else zero_words,
        "rows": len(words),
        "WIDTH": words.shape[1],
        "GROUPS": scale.shape[1],
        "BITS": bits,
        "SYMMETRIC": zero_words is None,
    }


@triton.jit
def load_tile(
    words: tl.tensor,
    scale: tl.tensor,
    zero_words: tl.tensor,
    row: tl.tensor,
    word: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In float32: codes as `[rows, words, codes of a word]`, and the zero point and scale of each word."""
    group = word // (WIDTH // GROUPS)
    step = tl.load(scale + row * GROUPS + group, inside, 0.0).to(tl.float32)
    if SYMMETRIC:
        zero = tl.full(step.shape, 1 << (BITS - 1), tl.float32)
    else:
        zero_word = tl.load(zero_words + row // (32 // BITS) * GROUPS + group, inside, 0)
        zero = ((zero_word >> (row % (32 // BITS) * BITS)) & ((1 << BITS) - 1)).to(tl.float32)
    packed = tl.load(words + row * WIDTH + word, inside, 0)
    codes = (packed[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    # As the low bits of 2 ** 23, which spares the slow unit that converts integers.
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0, zero, step
