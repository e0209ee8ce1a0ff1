"""GPTQ that also cancels the error made by earlier layers. docs/method.md gives the steps."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor

from hf_gptq_qat import crew
from hf_gptq_qat.core.grid import Grid, QuantizedWeight, Scheme, search_grid
from hf_gptq_qat.core.hessian import Curvature, Moments, OutputMoments, divide_inputs, factorize, fast_float32_products
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.core.solver import Solved, refit_scales, solve, solve_by_rows, stack_rows
from hf_gptq_qat.kernels import column_rounder
from hf_gptq_qat.model.heap import Heap

CORRECTION = 0.8  # the most of the inherited error that a layer cancels
# Each column is also damped by this many times `damp` of its own diagonal, which helps on other text.
# QAT needs less, as it calibrates on some other text.
OWN_DAMP = {"gptq": 15, "qat": 5}
SWEEPS = 2
OUTPUT_DAMP = 0.3  # of each output's own diagonal
ROW_PARTS = 16
CPU_PART = 2**21  # weights solved at once
ERROR_ROWS = 256
BALANCE = 0.18  # a quarter would be best if a group's step followed its mean size, but it follows the extremes


def gptq(
    weights: dict[str, Tensor],
    moments: Moments,
    scheme: Scheme,
    recipe: Recipe,
    sensitivity: dict[str, OutputMoments],
    balance: bool,
    heap: Heap,
) -> Iterator[Solved]:
    """Solve layers that share an input, and report on each. Yields nothing if that input was all zeros."""
    drift, columns = moments.drift(), moments.weight.shape[1]
    if (curvature := _curvature(moments, recipe)) is None:
        return
    drift.mul_(_share_to_cancel(moments.tokens / columns, moments.writes_stream))
    corrections = curvature.divide(drift).split([len(weight) for weight in weights.values()])
    for (name, weight), correction in zip(weights.items(), corrections, strict=True):
        target, outputs, factors = correction.add_(weight), sensitivity.pop(name, None), None
        cause = ", as it had fewer tokens than columns" if moments.tokens < columns else f" to {curvature.damp:g}"
        fallbacks = [f"damping raised{cause}"] if curvature.damp != recipe.damp else []
        if outputs is not None and not all(0 < band.trace() < math.inf for band in outputs.bands):
            outputs = None
            fallbacks.append("outputs weighed alike, as their gradients were zero or not finite")
        if outputs is not None and balance:
            factors, hessian = _balancing_factors(target, curvature, outputs), curvature.hessian
            del curvature  # it is large, and a layer that is balanced shares it with no other
            curvature = cast(Curvature, factorize(divide_inputs(hessian, factors), 0, recipe.act_order))
            target.mul_(factors)
        solve_rows = partial(_solve_rows, curvature, scheme, weight.dtype, recipe.block_size, heap=heap)
        with fast_float32_products():
            quantized = solve_rows(target) if outputs is None else _solve_weighted(target, outputs, solve_rows)
            report = {"error": _error(target, quantized, curvature), "tokens": moments.tokens, "fallbacks": fallbacks}
        yield Solved(name, quantized, report, factors)


def solve_table(name: str, table: Tensor, moments: Moments, scheme: Scheme, recipe: Recipe) -> Iterator[Solved]:
    """A head, from the float model's inputs: no error has been made before it."""
    if curvature := _curvature(moments, recipe):
        with fast_float32_products():
            quantized = _solve_rows(curvature, scheme, table.dtype, recipe.block_size, table, Heap())
            report = {"error": _error(table, quantized, curvature), "tokens": moments.tokens, "fallbacks": []}
        yield Solved(name, quantized, report)


def _curvature(moments: Moments, recipe: Recipe) -> Curvature | None:
    if not moments.tokens:
        return None
    hessian = moments.hessian()
    hessian.diagonal().mul_(1 + OWN_DAMP[recipe.method] * recipe.damp)
    # With fewer tokens than columns, the solver would take the directions that none of them shows to be free.
    return factorize(hessian, max(recipe.damp, 1 - moments.tokens / len(hessian)), recipe.act_order)


def _error(target: Tensor, quantized: QuantizedWeight, curvature: Curvature) -> float:
    """The squared error of the outputs over their squared norm, on some of the rows."""
    rows = slice(None, None, math.ceil(len(target) / ERROR_ROWS))
    grid, wanted = quantized.grid, target[rows].float()
    found = Grid(grid.scale[rows], grid.zero[rows], grid.bits).decode(quantized.codes[rows])
    return float((curvature.energy(wanted - found) / curvature.energy(wanted)).nan_to_num(0))


def _balancing_factors(target: Tensor, curvature: Curvature, outputs: OutputMoments) -> Tensor:
    """Enlarge the columns where error costs most, so that they get finer steps, and shrink those that set the range."""
    minded = torch.cat([band.diagonal() for band in outputs.bands])
    sizes = (minded / minded.max()) @ target.square()
    factors = (curvature.importance() / sizes.clamp(min=1e-12)) ** BALANCE
    return (factors / factors.median()).nan_to_num(1).clamp(1 / 4, 8)


def _solve_rows(
    curvature: Curvature, scheme: Scheme, dtype: torch.dtype, block_size: int, target: Tensor, heap: Heap
) -> QuantizedWeight:
    """Rows are independent, so they are shared between the processes, and taken a few at a time."""

    def solve_part(rows: Tensor) -> QuantizedWeight:
        grid = search_grid(rows, scheme, dtype, curvature.importance())
        rounder = column_rounder(rows.device)
        quantized = solve(rows, grid, curvature, block_size=block_size, sweeps=SWEEPS, rounder=rounder)
        return quantized if scheme.per_tensor else refit_scales(rows, quantized, curvature)

    heap.make_room()
    if scheme.per_tensor or len(target) < crew.size():
        return solve_part(target.float())
    own = target.tensor_split(crew.size())[crew.rank()]
    parts = math.ceil(own.numel() / (CPU_PART if own.is_cpu else 32 * CPU_PART))
    solved = stack_rows([solve_part(rows.float()) for rows in own.chunk(parts)])
    return solved if crew.size() == 1 else stack_rows(crew.gathered(solved.to("cpu"))).to(target.device)


def _solve_weighted(
    target: Tensor, outputs: OutputMoments, solve_rows: Callable[[Tensor], QuantizedWeight]
) -> QuantizedWeight:
    """Steer the error into the directions of the output that the predictions mind least."""
    solved = []
    for rows, band in zip(target.chunk(len(outputs.bands)), outputs.bands, strict=True):
        damped = band / band.diagonal().mean()
        damped.diagonal().mul_(1 + OUTPUT_DAMP).add_(1e-3)
        solved.append(solve_by_rows(rows, damped, solve_rows, ROW_PARTS))
    return stack_rows(solved)


def _share_to_cancel(tokens_a_column: float, writes_stream: bool) -> float:
    """The correction is a regression, and with few tokens it fits noise.

    That sets in sooner for the residual stream's error, most of which a layer's input does not predict.
    """
    return CORRECTION * tokens_a_column / (tokens_a_column + (16 if writes_stream else 2))
