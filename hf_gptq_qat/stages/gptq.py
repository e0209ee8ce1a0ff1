"""GPTQ that also cancels the error made by earlier layers. docs/method.md gives the steps."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_gptq_qat.core.grid import QuantizedWeight, Scheme, search_grid
from hf_gptq_qat.core.hessian import Curvature, Moments, OutputMoments, factorize, fast_float32_products
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.core.solver import refit_scales, solve, solve_by_rows, stack_rows
from hf_gptq_qat.kernels import column_rounder

CORRECTION = 0.8  # the most of the inherited error that a layer cancels
# Each column is also damped by this many times `damp` of its own diagonal, which helps on other text.
# QAT needs less, as it calibrates on some other text.
OWN_DAMP = {"gptq": 15, "qat": 5}
SWEEPS = 2
OUTPUT_DAMP = 0.3  # of each output's own diagonal
ROW_PARTS = 16
BALANCE = 0.18  # a quarter would be best if a group's step followed its mean size, but it follows the extremes


def gptq(
    weights: dict[str, Tensor],
    moments: Moments,
    scheme: Scheme,
    recipe: Recipe,
    writes_stream: bool,
    sensitivity: dict[str, OutputMoments],
    shrink_inputs: Callable[[Tensor], None] | None = None,
) -> Iterator[tuple[str, QuantizedWeight, dict[str, Any]]]:
    """Solve layers that share an input, and report on each. Yields nothing if that input was all zeros.

    Given `shrink_inputs`, which must divide each input channel by a factor, a lone layer's columns are balanced.
    """
    hessian, starved = moments.hessian(), moments.tokens < moments.weight.shape[1]
    hessian.diagonal().mul_(1 + OWN_DAMP[recipe.method] * recipe.damp)
    # With fewer tokens than columns, the solver would take the directions that none of them shows to be free.
    damp = max(recipe.damp, 1 - moments.tokens / len(hessian))
    curvature = factorize(hessian, damp, recipe.act_order)
    if curvature is None:
        return
    share = _share_to_cancel(moments.tokens / len(hessian), writes_stream)
    corrections = curvature.divide(share * moments.drift()).split([len(weight) for weight in weights.values()])
    for (name, weight), correction in zip(weights.items(), corrections, strict=True):
        target, outputs = weight.float() + correction, sensitivity.pop(name, None)
        cause = ", as it had fewer tokens than columns" if starved else f" to {curvature.damp:g}"
        fallbacks = [f"damping raised{cause}"] if curvature.damp != recipe.damp else []
        if outputs is not None and not all(0 < band.trace() < math.inf for band in outputs.bands):
            outputs = None
            fallbacks.append("outputs weighed alike, as their gradients were zero or not finite")
        if outputs is not None and shrink_inputs is not None:
            factors = _balancing_factors(target, curvature, outputs)
            if balanced := factorize(curvature.unordered / factors.outer(factors), 0, recipe.act_order):
                target, curvature = target * factors, balanced
                shrink_inputs(factors)
        solve_rows = partial(_solve_rows, curvature, scheme, weight.dtype, recipe.block_size)
        with fast_float32_products():
            quantized = solve_rows(target) if outputs is None else _solve_weighted(target, outputs, solve_rows)
            error = curvature.energy(target - quantized.grid.decode(quantized.codes)) / curvature.energy(target)
        yield name, quantized, {"error": float(error.nan_to_num(0)), "tokens": moments.tokens, "fallbacks": fallbacks}


def _balancing_factors(target: Tensor, curvature: Curvature, outputs: OutputMoments) -> Tensor:
    """Enlarge the columns where error costs most, so that they get finer steps, and shrink those that set the range."""
    minded = torch.cat([band.diagonal() for band in outputs.bands])
    sizes = (minded / minded.max()) @ target.square()
    factors = (curvature.importance() / sizes.clamp(min=1e-12)) ** BALANCE
    return (factors / factors.median()).nan_to_num(1).clamp(1 / 4, 8)


def _solve_rows(
    curvature: Curvature, scheme: Scheme, dtype: torch.dtype, block_size: int, target: Tensor
) -> QuantizedWeight:
    grid = search_grid(target, scheme, dtype, curvature.importance())
    rounder = column_rounder(target.device)
    quantized = solve(target, grid, curvature, block_size=block_size, sweeps=SWEEPS, rounder=rounder)
    return quantized if scheme.per_tensor else refit_scales(target, quantized, curvature)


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
