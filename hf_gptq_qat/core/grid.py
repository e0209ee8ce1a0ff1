"""The one definition of rounding: `weight = (code - zero) * scale`."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scheme:
    """What kind of grid a layer gets."""

    bits: int
    group_size: int
    """Columns that share a scale."""
    symmetric: bool
    per_tensor: bool = False
    """All rows share one scale too."""


@dataclass(frozen=True)
class Grid:
    """The values that a `[rows, columns]` weight may take."""

    scale: Tensor
    """`[rows, groups]` in the model's dtype, so codes are chosen for the very scales that are saved."""
    zero: Tensor
    """`[rows, groups]`, uint8."""
    bits: int

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    def encode(self, weight: Tensor) -> Tensor:
        """The nearest codes, as float32."""
        return self.unclamped(weight).clamp_(0, self.top)

    def unclamped(self, weight: Tensor) -> Tensor:
        """What the nearest codes would be if the grid had no ends."""
        steps = self._grouped(weight).float() / self.scale.float()[..., None]
        return steps.round_().add_(self.zero.float()[..., None]).flatten(1)

    def decode(self, codes: Tensor) -> Tensor:
        """The values of `codes`, as float32."""
        steps = self._grouped(codes).float() - self.zero.float()[..., None]
        return steps.mul_(self.scale.float()[..., None]).flatten(1)

    def _grouped(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, (self.scale.shape[1], -1))


@dataclass(frozen=True)
class QuantizedWeight:
    """Codes on a grid: what every method ends in."""

    codes: Tensor
    """`[rows, columns]`, uint8."""
    grid: Grid

    def dequantize(self) -> Tensor:
        return self.grid.decode(self.codes).to(self.grid.scale.dtype)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        grid = self.grid
        return QuantizedWeight(self.codes.to(device), Grid(grid.scale.to(device), grid.zero.to(device), grid.bits))

    def regrouped(self, group_size: int) -> "QuantizedWeight":
        """The same values in smaller groups, whose size must divide the present one."""
        copies = self.codes.shape[1] // self.grid.scale.shape[1] // group_size
        scale, zero = (part.repeat_interleave(copies, 1) for part in (self.grid.scale, self.grid.zero))
        return QuantizedWeight(self.codes, Grid(scale, zero, self.grid.bits))


def range_grid(weight: Tensor, scheme: Scheme, dtype: torch.dtype, shrink: float = 1.0) -> Grid:
    """The grid that spans each group's range (zero included), shrunk about its midpoint."""
    groups = weight.float().unflatten(1, (-1, scheme.group_size))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if scheme.per_tensor:
        low, high = low.min().expand_as(low), high.max().expand_as(high)
    top = 2**scheme.bits - 1
    span = 2 * torch.maximum(-low, high) if scheme.symmetric else high - low
    scale = storable_scale(span * shrink / top, dtype)
    if scheme.symmetric:
        zero = torch.full_like(low, 2 ** (scheme.bits - 1))
    else:
        zero = (top / 2 - (high + low) / (2 * scale.float())).round().clamp(0, top)
    return Grid(scale, zero.to(torch.uint8), scheme.bits)


def search_grid(weight: Tensor, scheme: Scheme, dtype: torch.dtype, importance: Tensor) -> Grid:
    """For each group, the shrunk range with the least rounding error, weighting columns by `importance`."""
    grids = [range_grid(weight, scheme, dtype, shrink) for shrink in torch.linspace(1, 0.7, 8).tolist()]
    errors = []
    for grid in grids:
        squares = grid.decode(grid.encode(weight)).sub_(weight).square_().mul_(importance)
        error = squares.unflatten(1, (-1, scheme.group_size)).sum(-1)
        errors.append(error.sum().expand_as(error) if scheme.per_tensor else error)
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    scale = torch.stack([grid.scale for grid in grids], -1).gather(-1, best)
    zero = torch.stack([grid.zero for grid in grids], -1).gather(-1, best)
    return Grid(scale[..., 0], zero[..., 0], scheme.bits)


def storable_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`scale` in `dtype`, kept above zero so that a group of zeros can be divided by it."""
    smallest_half = 2.0**-24  # survives a later cast to float16
    return scale.clamp(min=smallest_half).to(dtype)
