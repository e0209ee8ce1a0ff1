"""Choose codes on a given grid to minimize `(W - Q) H (W - Q)'`.

GPTQ and coordinate descent are the same sweep: round a column, and pass what that changed on to the
columns after it. Matrices are transposed here, so that a column of the weight is contiguous.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_gptq_qat.core.grid import Grid, QuantizedWeight, storable_scale
from hf_gptq_qat.core.hessian import Curvature

ColumnRounder = Callable[[Tensor, Tensor, Tensor, Grid], Tensor]


class Solved(NamedTuple):
    name: str
    weight: QuantizedWeight
    report: dict[str, Any]
    factors: Tensor | None = None
    """If its columns were balanced: what each input channel must now be divided by."""


def round_columns(values: Tensor, anchors: Tensor, coupling: Tensor, grid: Grid) -> Tensor:
    """Round `values[j]` in turn, adding `coupling[j, k] * (anchors[j] - rounded)` to each later `values[k]`."""
    codes = torch.empty_like(values)
    for j in range(len(values)):
        here = slice(j, j + 1)
        column = Grid(grid.scale[here], grid.zero[here], grid.bits)
        codes[here] = column.encode(values[here])
        values[j + 1 :].addr_(coupling[j, j + 1 :], anchors[j] - column.decode(codes[here])[0])
    return codes


def solve(
    weight: Tensor,
    grid: Grid,
    curvature: Curvature,
    *,
    block_size: int,
    sweeps: int,
    rounder: ColumnRounder = round_columns,
) -> QuantizedWeight:
    """One sweep of GPTQ, then `sweeps` of coordinate descent."""
    order = curvature.order
    groups = order // (weight.shape[1] // grid.scale.shape[1])
    each = Grid(grid.scale.T.float().contiguous()[groups], grid.zero.T.contiguous()[groups], grid.bits)
    target = weight.T.float().contiguous()[order]

    def sweep(values: Tensor, anchors: Tensor, coupling: Tensor) -> Tensor:
        codes = torch.empty_like(values)
        for start in range(0, len(values), block_size):
            block, rest = slice(start, start + block_size), slice(start + block_size, None)
            local = Grid(each.scale[block], each.zero[block], each.bits)
            codes[block] = rounder(values[block], anchors[block], coupling[block, block], local)
            values[rest].addmm_(coupling[block, rest].T, anchors[block] - local.decode(codes[block]))
        return codes

    codes = sweep(target.clone(), target, curvature.feedback)
    coupling = curvature.coupling
    for _ in range(sweeps):
        current = each.decode(codes)
        codes = sweep(current.addmm(coupling.T, target - current), current, coupling)
    return QuantizedWeight(codes.to(torch.uint8)[order.argsort()].T.contiguous(), grid)


def solve_by_rows(
    weight: Tensor, output_hessian: Tensor, solve_rows: Callable[[Tensor], QuantizedWeight], parts: int
) -> QuantizedWeight:
    """GPTQ down the rows as well: solve them a part at a time, each making up for the errors of those before.

    This minimizes `trace(G (W - Q) H (W - Q)')`, for the `H` of `solve_rows` and `output_hessian` as `G`.
    """
    order = (output_hessian.diagonal() * weight.square().mean(1)).argsort(descending=True, stable=True)
    factor = torch.linalg.cholesky(output_hessian[order][:, order].flip(0, 1)).flip(0, 1)
    target, size = weight[order], math.ceil(len(weight) / parts)
    errors, solved = torch.empty_like(target), []
    for start in range(0, len(target), size):
        rows = slice(start, start + size)
        owed = torch.linalg.solve_triangular(factor[rows, rows].T, factor[:start, rows].T @ errors[:start], upper=False)
        solved.append(solve_rows(target[rows] + owed))
        errors[rows] = target[rows] - solved[-1].grid.decode(solved[-1].codes)
    return stack_rows(solved, order.argsort())


def stack_rows(parts: list[QuantizedWeight], order: Tensor | slice = slice(None)) -> QuantizedWeight:
    columns = zip(*((part.codes, part.grid.scale, part.grid.zero) for part in parts), strict=True)
    codes, scale, zero = (torch.cat(tensors)[order] for tensors in columns)
    return QuantizedWeight(codes, Grid(scale, zero, parts[0].grid.bits))


def refit_scales(weight: Tensor, quantized: QuantizedWeight, curvature: Curvature) -> QuantizedWeight:
    """With the codes fixed, move each group's scale in turn to its least-squares value."""
    grid, hessian = quantized.grid, curvature.hessian
    steps = Grid(torch.ones_like(grid.scale), grid.zero, grid.bits).decode(quantized.codes)
    pull = (weight - grid.decode(quantized.codes)) @ hessian
    scale = grid.scale.clone()
    size = weight.shape[1] // scale.shape[1]
    for group in range(scale.shape[1]):
        own, later = slice(group * size, (group + 1) * size), slice((group + 1) * size, None)
        part, before = steps[:, own], scale[:, group].float().clone()
        stiffness = (part @ hessian[own, own] * part).sum(1)
        move = ((pull[:, own] * part).sum(1) / stiffness).nan_to_num(0, 0, 0)
        scale[:, group] = storable_scale(before + move, scale.dtype)
        pull[:, later].addmm_(part * (scale[:, group] - before)[:, None], hessian[own, later], alpha=-1)
    return QuantizedWeight(quantized.codes, Grid(scale, grid.zero, grid.bits))
