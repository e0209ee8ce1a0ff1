"""GPTQ that also cancels the error made by earlier layers. docs/method.md gives the steps."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hf_gptq_qat.core.grid import QuantizedWeight, Scheme, search_grid
from hf_gptq_qat.core.hessian import Moments, factorize
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.core.solver import refit_scales, solve
from hf_gptq_qat.kernels import column_rounder

CORRECTION = 0.8  # the most of the inherited error that a layer cancels
OWN_DAMP = 15  # each column is also damped by this many times `damp` of its own diagonal, which helps on other text
SWEEPS = 2


def gptq(
    weights: dict[str, Tensor], moments: Moments, scheme: Scheme, recipe: Recipe, writes_stream: bool
) -> Iterator[tuple[str, QuantizedWeight, dict[str, Any]]]:
    """Solve layers that share an input, and report on each. Yields nothing if that input was all zeros."""
    hessian = moments.hessian()
    hessian.diagonal().mul_(1 + OWN_DAMP * recipe.damp)
    curvature = factorize(hessian, recipe.damp, recipe.act_order)
    if curvature is None:
        return
    share = _share_to_cancel(moments.tokens / len(hessian), writes_stream)
    corrections = curvature.divide(share * moments.drift()).split([len(weight) for weight in weights.values()])
    for (name, weight), correction in zip(weights.items(), corrections, strict=True):
        target = weight.float() + correction
        grid = search_grid(target, scheme, weight.dtype, curvature.importance())
        rounder = column_rounder(weight.device)
        quantized = solve(target, grid, curvature, block_size=recipe.block_size, sweeps=SWEEPS, rounder=rounder)
        if not scheme.per_tensor:
            quantized = refit_scales(target, quantized, curvature)
        error = curvature.energy(target - quantized.grid.decode(quantized.codes)) / curvature.energy(target)
        fallbacks = [f"damping raised to {curvature.damp:g}"] if curvature.damp != recipe.damp else []
        yield name, quantized, {"error": float(error.nan_to_num(0)), "fallbacks": fallbacks}


def _share_to_cancel(tokens_a_column: float, writes_stream: bool) -> float:
    """The correction is a regression, and with few tokens it fits noise.

    That sets in sooner for the residual stream's error, most of which a layer's input does not predict.
    """
    return CORRECTION * tokens_a_column / (tokens_a_column + (16 if writes_stream else 2))
