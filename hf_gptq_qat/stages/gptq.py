"""GPTQ that also cancels the error made by earlier layers. docs/method.md gives the steps."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hf_gptq_qat.core.grid import QuantizedWeight, Scheme, search_grid
from hf_gptq_qat.core.hessian import Moments, factorize
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.core.solver import refit_scales, solve
from hf_gptq_qat.kernels import column_rounder

# The share of inherited error that a layer cancels. All of it would fit the calibration text too closely, and
# error in the residual stream can be taken in small steps, as every later block gets a turn at it.
CORRECTION = 0.8
STREAM_CORRECTION = 0.3
SWEEPS = 2


def gptq(
    weights: dict[str, Tensor], moments: Moments, scheme: Scheme, recipe: Recipe, writes_stream: bool
) -> Iterator[tuple[str, QuantizedWeight, dict[str, Any]]]:
    """Solve layers that share an input, and report on each. Yields nothing if that input was all zeros."""
    curvature = factorize(moments.hessian(), recipe.damp, recipe.act_order)
    if curvature is None:
        return
    corrections = curvature.divide(moments.drift()).split([len(weight) for weight in weights.values()])
    for (name, weight), correction in zip(weights.items(), corrections, strict=True):
        target = weight.float() + (STREAM_CORRECTION if writes_stream else CORRECTION) * correction
        grid = search_grid(target, scheme, weight.dtype, curvature.importance())
        rounder = column_rounder(weight.device)
        quantized = solve(target, grid, curvature, block_size=recipe.block_size, sweeps=SWEEPS, rounder=rounder)
        if not scheme.per_tensor:
            quantized = refit_scales(target, quantized, curvature)
        error = curvature.energy(target - quantized.grid.decode(quantized.codes)) / curvature.energy(target)
        fallbacks = [f"damping raised to {curvature.damp:g}"] if curvature.damp != recipe.damp else []
        yield name, quantized, {"error": float(error.nan_to_num(0)), "fallbacks": fallbacks}
