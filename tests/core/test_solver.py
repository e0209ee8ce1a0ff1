import pytest
import torch

from hf_gptq_qat.core import solver
from hf_gptq_qat.core.grid import Scheme, range_grid
from hf_gptq_qat.core.hessian import Moments, add_products, factorize
from hf_gptq_qat.kernels import cpu_rounding, product_adder
from hf_gptq_qat.stages.rtn import round_to_nearest

ROUNDERS = pytest.mark.parametrize(
    "rounder", [solver.round_columns, cpu_rounding.round_columns], ids=["torch", "numba"]
)


def problem(seed, rows=16):
    torch.manual_seed(seed)
    weight = torch.randn(rows, 96)
    inputs = torch.randn(400, 96) @ (torch.eye(96) + 0.2 * torch.randn(96, 96)) * (0.5 + torch.rand(96))
    return weight, inputs.T @ inputs, range_grid(weight, Scheme(4, 32, False), torch.float32)


def naive_solver(weight, hessian, grid, act_order, sweeps):
    """Optimal brain surgery in float64, one column at a time, then plain coordinate descent."""
    order = hessian.diag().argsort(descending=True).tolist() if act_order else list(range(96))
    hessian = hessian.double() + 0.01 * hessian.diag().mean() * torch.eye(96)
    target, moving, inverse = weight.double(), weight.double(), hessian.inverse()
    codes, rounded = torch.zeros_like(moving), torch.zeros_like(moving)

    def settle(j, values):
        scale, zero = grid.scale[:, j // 32].double(), grid.zero[:, j // 32].double()
        codes[:, j] = ((values / scale).round() + zero).clamp(0, 15)
        rounded[:, j] = (codes[:, j] - zero) * scale

    for j in order:
        settle(j, moving[:, j])
        moving = moving - torch.outer(moving[:, j] - rounded[:, j], inverse[j]) / inverse[j, j]
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    for j in order * sweeps:
        settle(j, rounded[:, j] + (target - rounded) @ hessian[:, j] / hessian[j, j])
    return codes.byte()


@ROUNDERS
@pytest.mark.parametrize("block_size", [1, 7, 32, 128])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("sweeps", [0, 2])
def test_codes_are_those_of_a_naive_float64_solver(rounder, block_size, act_order, sweeps):
    weight, hessian, grid = problem(block_size)
    curvature = factorize(hessian.clone(), 0.01, act_order)
    result = solver.solve(weight, grid, curvature, block_size=block_size, sweeps=sweeps, rounder=rounder)
    assert torch.equal(result.codes, naive_solver(weight, hessian, grid, act_order, sweeps))


@ROUNDERS
@pytest.mark.parametrize("rows", [1, 65, 200])
def test_an_identity_hessian_gives_round_to_nearest(rounder, rows):
    weight, _, grid = problem(0, rows)
    result = solver.solve(weight, grid, factorize(torch.eye(96), 0.01, True), block_size=40, sweeps=2, rounder=rounder)
    assert torch.equal(result.codes, grid.encode(weight).byte())


@pytest.mark.parametrize("seed", range(3))
def test_each_step_lowers_the_error(seed):
    weight, hessian, grid = problem(seed)
    curvature = factorize(hessian.clone(), 0.01, True)
    plain, swept = (solver.solve(weight, grid, curvature, block_size=32, sweeps=sweeps) for sweeps in (0, 2))
    refitted = solver.refit_scales(weight, swept, curvature)
    steps = [grid.decode(grid.encode(weight)), plain.dequantize(), swept.dequantize(), refitted.dequantize()]
    errors = torch.stack([curvature.energy(weight - step) for step in steps])
    assert (errors.diff() < 0).all()


def test_damping_rises_until_the_hessian_factorizes():
    assert factorize(torch.ones(8, 8), 0, True).damp > 0
    assert factorize(torch.eye(8), 0, True).damp == 0
    assert factorize(torch.zeros(8, 8), 0.01, True) is None


@pytest.mark.parametrize("adder", [add_products, product_adder(torch.device("cpu"))], ids=["torch", "fastest"])
@pytest.mark.parametrize(("rows", "columns", "tokens"), [(20, 300, 501), (400, 300, 500), (64, 96, 2100)])
@pytest.mark.parametrize("writes_stream", [False, True])
def test_moments_match_their_definitions(rows, columns, tokens, writes_stream, adder):
    torch.manual_seed(0)
    # Small whole numbers, which no back end rounds.
    weight = torch.randint(-1, 2, (rows, columns)).float()
    quantized, original = torch.randint(-1, 2, (2, 2, tokens, columns)).float()
    stream_error = torch.randint(-1, 2, (2, tokens, rows)) * writes_stream
    moments = Moments(weight, writes_stream, adder)
    for batch in range(2):
        wanted = original[batch] @ weight.T + stream_error[batch] if writes_stream else original[batch]
        moments.add(quantized[batch], wanted)
    x, drift = quantized.flatten(0, 1), ((original - quantized) @ weight.T + stream_error).flatten(0, 1)
    assert torch.equal(moments.hessian(), x.T @ x)
    assert (moments.drift() - drift.T @ x).norm() < 0.005 * (drift.T @ x).norm()
    curvature = factorize(moments.hessian(), 0, True)
    torch.testing.assert_close(curvature.divide(weight) @ moments.hessian(), weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_solving_by_rows_lowers_the_error_that_the_outputs_mind(seed):
    torch.manual_seed(seed)
    weight, directions = torch.randn(48, 64), torch.randn(48, 8)
    minded = directions @ directions.T + torch.eye(48)

    def nearest(rows):
        return round_to_nearest(rows, Scheme(4, 32, False))[0]

    def cost(quantized):
        error = weight - quantized.dequantize()
        return (minded @ error * error).sum()

    assert cost(solver.solve_by_rows(weight, minded, nearest, 16)) < 0.5 * cost(nearest(weight))
    assert torch.equal(solver.solve_by_rows(weight, torch.eye(48), nearest, 5).codes, nearest(weight).codes)
