"""Rounding that gradients pass through."""

from typing import Any

import torch
from torch import Tensor

from hf_gptq_qat.core.grid import Grid, QuantizedWeight, storable_scale

INPUT_BITS, INPUT_ZERO = 8, 128


def fake_quantize(values: Tensor, grid: Grid, log_gain: Tensor | None = None) -> Tensor:
    """A matrix rounded to `grid`, in the grid's dtype. Its gradient is 1 inside the range and 0 where clamped.

    `log_gain` stretches each group after rounding. So a scale is learnt from its exact gradient, and moves no code.
    """
    return _StraightThrough.apply(values, grid, log_gain)


def stretched(grid: Grid, log_gain: Tensor | None) -> Grid:
    if log_gain is None:
        return grid
    return Grid(storable_scale(grid.scale * log_gain.float().exp(), grid.scale.dtype), grid.zero, grid.bits)


def input_scale(absolute_maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """The step of a symmetric grid over this range, shaped as compressed-tensors stores it."""
    return storable_scale(absolute_maximum / INPUT_ZERO, dtype).reshape(1)


def input_range(scale: Tensor) -> Tensor:
    """Undo `input_scale`, exactly."""
    return scale.float() * INPUT_ZERO


def quantize_inputs(x: Tensor, scale: Tensor) -> Tensor:
    """A layer's inputs, rounded to one symmetric grid."""
    zero = torch.full_like(scale, INPUT_ZERO, dtype=torch.uint8)
    return fake_quantize(x.reshape(1, -1), Grid(scale[None], zero[None], INPUT_BITS)).view(x.shape).to(x.dtype)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, grid: Grid, log_gain: Tensor | None) -> Tensor:
        nearest = grid.unclamped(values)
        codes = nearest.clamp(0, grid.top)
        rounded = QuantizedWeight(codes, stretched(grid, log_gain)).dequantize()
        wants_values, _, wants_gain = ctx.needs_input_grad
        ctx.save_for_backward(codes == nearest if wants_values else None, rounded if wants_gain else None)
        ctx.groups = grid.scale.shape[1]
        return rounded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        inside, rounded = ctx.saved_tensors
        to_values = None if inside is None else gradient * inside
        to_gain = None if rounded is None else (gradient.float() * rounded).unflatten(1, (ctx.groups, -1)).sum(-1)
        return to_values, None, to_gain
