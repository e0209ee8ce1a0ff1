"""What a set of layers learns from calibration, and the factorization that the solver works from."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

STRIP = 192
TOKEN_WEIGHT = 4  # the most that a token counts for, beside the median one
BAND = 4096  # outputs whose products with each other are kept, at most; it bounds the memory


@contextmanager
def fast_float32_products() -> Iterator[None]:
    """Hand float32 products to oneDNN, which may round their operands to bfloat16. The sums stay float32."""
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = backend.fp32_precision
    if torch.cpu._is_avx512_bf16_supported():
        backend.fp32_precision = "bf16"
    try:
        yield
    finally:
        backend.fp32_precision = before


class Moments:
    """Sums over tokens, for layers whose input is `Xq` in the quantized model and `Xf` in the float one."""

    def __init__(self, weight: Tensor, writes_stream: bool = False) -> None:
        rows, columns = weight.shape
        self.weight, self.writes_stream, self.tokens = weight, writes_stream, 0
        self._upper = weight.new_zeros((columns, columns), dtype=torch.float32)
        # The drift can meet the weight before the sum over tokens or after it: take the cheaper.
        self._project_first = writes_stream or 2 * rows <= columns
        self._drift = weight.new_zeros((rows if self._project_first else columns, columns), dtype=torch.float32)

    def add(self, quantized: Tensor, original: Tensor, stream_error: Tensor | None = None) -> None:
        """Add `[tokens, columns]` inputs. `stream_error` is what a writer's outputs should make up for besides."""
        self.tokens += len(quantized)
        _add_squares(self._upper, quantized)
        drift = (original - quantized) @ self.weight.T if self._project_first else original - quantized
        self._drift += _summed(drift if stream_error is None else drift + stream_error, quantized)

    def sums(self) -> list[Tensor]:
        return [self._upper, self._drift]

    def finite(self) -> bool:
        return all(math.isfinite(end) for part in self.sums() if part.numel() for end in part.aminmax())

    def hessian(self) -> Tensor:
        """`Xq' Xq`. It is large, so this is not a copy."""
        return _mirrored(self._upper)

    def drift(self) -> Tensor:
        """`D' Xq`, where `D` is the error that the layers' outputs inherit from the layers before them."""
        return self._drift if self._project_first else self.weight.float() @ self._drift


class OutputMoments:
    """Sums over tokens of `g g'`, for gradients `g` at a layer's output, in square bands down the diagonal."""

    def __init__(self, outputs: int, device: torch.device, sizes: list[int]) -> None:
        """`sizes` are the batches' tokens."""
        widths = map(len, torch.empty(outputs).chunk(math.ceil(outputs / BAND)))
        self._uppers = [torch.zeros((width, width), dtype=torch.float32, device=device) for width in widths]
        # Of each token's gradient. Made later, each would pin the heap among a pass's activations.
        self.norms = torch.zeros(sum(sizes), 1, device=device).split(sizes)

    def add(self, gradients: Tensor, batch: int) -> None:
        # A few tokens would outweigh all the rest, so none counts for more than the median one.
        norms = gradients.norm(dim=1, keepdim=True, dtype=torch.float32)
        if len(norms) == len(self.norms[batch]):
            self.norms[batch].copy_(norms)
        clipped = gradients * (norms.median() / norms).clamp(max=1).nan_to_num(0).to(gradients.dtype)
        with fast_float32_products():
            for upper, part in zip(self._uppers, clipped.chunk(len(self._uppers), dim=1), strict=True):
                _add_squares(upper, part)

    def sums(self) -> list[Tensor]:
        return self._uppers

    @cached_property
    def bands(self) -> list[Tensor]:
        return [_mirrored(upper) for upper in self._uppers]


def token_weights(outputs: list[OutputMoments], batch: int, tokens: int) -> Tensor | None:
    """What to multiply a batch's inputs by, so that a token counts more where the predictions mind its outputs more."""
    norms = [one.norms[batch] for one in outputs if len(one.norms[batch]) == tokens]
    if not norms:
        return None
    joint = torch.cat(norms, 1).norm(dim=1, keepdim=True)
    return (joint / joint.median()).nan_to_num(1).clamp(1 / TOKEN_WEIGHT, TOKEN_WEIGHT).sqrt()


def _add_squares(upper: Tensor, rows: Tensor) -> None:
    """Add `rows' rows`. It is symmetric, so the upper half is enough."""
    x = _multipliable(rows)
    for start in range(0, x.shape[1], STRIP):
        upper[start : start + STRIP, start:] += x[:, start : start + STRIP].T @ x[:, start:]


def _multipliable(x: Tensor) -> Tensor:
    """Each batch's sums may be rounded to bfloat16, which is far below the damping. They would overflow float16."""
    return x if x.dtype == torch.bfloat16 and x.is_cpu and torch.cpu._is_avx512_bf16_supported() else x.float()


def _mirrored(upper: Tensor) -> Tensor:
    """In place."""
    for start in range(0, len(upper), STRIP):
        strip, below = slice(start, start + STRIP), slice(start + STRIP, None)
        upper[strip, strip] = upper[strip, strip].triu() + upper[strip, strip].triu(1).T
        upper[below, strip] = upper[strip, below].T
    return upper


def _summed(left: Tensor, right: Tensor) -> Tensor:
    return left.float().T @ right.float() if right.dtype == torch.float16 else left.to(right.dtype).T @ right


@dataclass(frozen=True)
class Curvature:
    """A damped Hessian. With its columns in `order`, it equals `feedback @ diag(pivots) @ feedback.T`."""

    hessian: Tensor
    order: Tensor
    feedback: Tensor
    """Upper triangular: the share of each column's error that GPTQ passes to each later one."""
    pivots: Tensor
    damp: float

    @cached_property
    def coupling(self) -> Tensor:
        """As `feedback`, for coordinate descent, in which no other column is free to respond."""
        return _reordered(self.hessian, self.order).div_(self.hessian.diagonal()[self.order])

    def importance(self) -> Tensor:
        """What a unit of error costs in each column once later ones have made up for it, in the weight's order."""
        return self.pivots[self.order.argsort()]

    def energy(self, matrix: Tensor) -> Tensor:
        """The squared norm of the outputs that `matrix`, as a weight, gives on the calibration inputs."""
        return (matrix @ self.hessian).mul_(matrix).sum()

    def divide(self, matrix: Tensor) -> Tensor:
        """`matrix @ inverse(hessian)`, in the weight's order."""
        solve = partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
        half = solve(self.feedback.T, matrix[:, self.order], upper=False).div_(self.pivots)
        return solve(self.feedback, half, upper=True)[:, self.order.argsort()]


def _reordered(square: Tensor, order: Tensor) -> Tensor:
    result = torch.empty_like(square)
    for rows, target in zip(order.split(STRIP), result.split(STRIP), strict=True):
        torch.gather(square[rows], 1, order.expand(len(rows), -1), out=target)
    return result


def factorize(hessian: Tensor, damp: float, act_order: bool) -> Curvature | None:
    """Damp `hessian` in place, as little from `damp` up as is safe in float32, and factorize it. None if nothing is."""
    diagonal = hessian.diagonal().clone()
    order = diagonal.argsort(descending=True, stable=True) if act_order else torch.arange(len(hessian))
    order, level = order.to(hessian.device), diagonal.mean()
    for attempt in [damp, *(higher for higher in (1e-3, 1e-2, 1e-1, 1.0) if higher > damp)]:
        hessian.diagonal().copy_(diagonal + attempt * level)
        # Reversed, its Cholesky factor is the inverse of the one in the GPTQ paper, so nothing is inverted.
        lower, failed = torch.linalg.cholesky_ex(_reordered(hessian, order.flip(0)))
        roots = lower.diagonal().flip(0)
        if not failed and roots.square().min() > 1e-5 * level:
            return Curvature(hessian, order, lower.flip(0, 1).div_(roots), roots.square(), attempt)
    return None
