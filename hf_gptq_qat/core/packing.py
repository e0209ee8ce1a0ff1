"""Codes packed into int32 words, as compressed-tensors lays them out."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_gptq_qat.core.grid import Grid, QuantizedWeight


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack each row, first code in the lowest bits, padding the last word with zeros."""
    codes = F.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        codes = codes[:, ::2] | (codes[:, 1::2] << 4)
    return codes.flatten().view(torch.int32).view(len(codes), -1)


def unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    codes = words.flatten().view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    return codes.view(len(words), -1)[:, :columns]


class PackedWeight(NamedTuple):
    """A `QuantizedWeight` in the form that stays in memory and that kernels read."""

    words: Tensor
    """int32 `[rows, ceil(columns * bits / 32)]`."""
    scale: Tensor
    """`[rows, groups]`."""
    zero_words: Tensor | None
    """int32 `[ceil(rows * bits / 32), groups]`, packed down the rows; None when symmetric."""
    bits: int
    columns: int

    @classmethod
    def of(cls, weight: QuantizedWeight, symmetric: bool) -> "PackedWeight":
        grid = weight.grid
        zero_words = None if symmetric else pack(grid.zero.T, grid.bits).T.contiguous()
        words = pack(weight.codes, grid.bits)
        return cls(words, grid.scale.contiguous(), zero_words, grid.bits, weight.codes.shape[1])

    @classmethod
    def empty(cls, like: Tensor, bits: int, group_size: int, symmetric: bool) -> "PackedWeight":
        """Uninitialized tensors of the shapes that the float weight `like` packs to."""
        rows, columns = like.shape
        groups, per_word = columns // group_size, 32 // bits
        words = like.new_empty((rows, math.ceil(columns / per_word)), dtype=torch.int32)
        zero_words = None if symmetric else words.new_empty((math.ceil(rows / per_word), groups))
        return cls(words, like.new_empty((rows, groups)), zero_words, bits, columns)

    def to(self, device: torch.device | str) -> "PackedWeight":
        zero_words = None if self.zero_words is None else self.zero_words.to(device)
        return PackedWeight(self.words.to(device), self.scale.to(device), zero_words, self.bits, self.columns)

    def unpack(self) -> QuantizedWeight:
        if self.zero_words is None:
            zero = torch.full_like(self.scale, 2 ** (self.bits - 1), dtype=torch.uint8)
        else:
            zero = unpack(self.zero_words.T.contiguous(), self.bits, len(self.words)).T
        return QuantizedWeight(unpack(self.words, self.bits, self.columns), Grid(self.scale, zero, self.bits))
