"""What a set of layers learns from calibration, and the factorization that the solver works from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

STRIP = 256


@contextmanager
def fast_float32_products() -> Iterator[None]:
    """Let a CPU with bfloat16 units use them for float32 products. The sums stay float32."""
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

    def __init__(self, weight: Tensor) -> None:
        rows, columns = weight.shape
        self.weight = weight
        self.tokens = 0
        self._upper = weight.new_zeros((columns, columns), dtype=torch.float32)
        # The drift can meet the weight before the sum over tokens or after it: take the cheaper.
        self._project_first = 2 * rows <= columns
        self._input_drift = None if self._project_first else torch.zeros_like(self._upper)
        self._output_drift = weight.new_zeros((rows, columns), dtype=torch.float32)

    def add(self, quantized: Tensor, original: Tensor, stream_error: Tensor | None = None) -> None:
        """Add `[tokens, columns]` inputs. `stream_error` is what the outputs should make up for besides."""
        self.tokens += len(quantized)
        x = quantized.float()
        for start in range(0, x.shape[1], STRIP):  # the Hessian is symmetric, so half of it is enough
            self._upper[start : start + STRIP, start:] += x[:, start : start + STRIP].T @ x[:, start:]

        difference = original - quantized
        if self._input_drift is None or stream_error is not None:
            drift = difference @ self.weight.T
            self._output_drift += _summed(drift if stream_error is None else drift + stream_error, quantized)
        else:
            self._input_drift += _summed(difference, quantized)

    def finite(self) -> bool:
        return bool(self._upper.isfinite().all() and self.drift().isfinite().all())

    def hessian(self) -> Tensor:
        """`Xq' Xq`."""
        return self._upper.triu() + self._upper.triu(1).T

    def drift(self) -> Tensor:
        """`D' Xq`, where `D` is the error that the layers' outputs inherit from the layers before them."""
        if self._input_drift is None:
            return self._output_drift
        return self._output_drift + self.weight.float() @ self._input_drift


def _summed(left: Tensor, right: Tensor) -> Tensor:
    if right.dtype == torch.float16:  # a sum over tokens would overflow it
        return left.float().T @ right.float()
    return left.to(right.dtype).T @ right


@dataclass(frozen=True)
class Curvature:
    """A damped Hessian with its columns in rounding order, and `factor @ factor.T` equal to it."""

    order: Tensor
    hessian: Tensor
    factor: Tensor
    """Upper triangular: the inverse of the Cholesky factor in the GPTQ paper, found without an inversion."""
    damp: float

    def importance(self) -> Tensor:
        """What a unit of error costs in each column once later ones have made up for it, in the weight's order."""
        return self.factor.diagonal().square()[self.order.argsort()]

    def energy(self, matrix: Tensor) -> Tensor:
        """The squared norm of the outputs that `matrix`, as a weight, gives on the calibration inputs."""
        return (matrix[:, self.order] @ self.factor).square().sum()

    def divide(self, matrix: Tensor) -> Tensor:
        """`matrix @ inverse(hessian)`, in the weight's order."""
        half = torch.linalg.solve_triangular(self.factor.T, matrix[:, self.order], upper=False, left=False)
        return torch.linalg.solve_triangular(self.factor, half, upper=True, left=False)[:, self.order.argsort()]


def factorize(hessian: Tensor, damp: float, act_order: bool) -> Curvature | None:
    """Factorize with the least damping, from `damp` up, that is safe in float32. None if there is none."""
    diagonal = hessian.diagonal()
    order = (
        diagonal.argsort(descending=True, stable=True) if act_order else torch.arange(len(hessian)).to(hessian.device)
    )
    level = diagonal.mean()
    for attempt in [damp, *(higher for higher in (1e-3, 1e-2, 1e-1, 1.0) if higher > damp)]:
        damped = hessian[order][:, order]
        damped.diagonal().add_(attempt * level)
        lower, failed = torch.linalg.cholesky_ex(damped.flip(0, 1))
        if not failed and lower.diagonal().square().min() > 1e-5 * level:
            return Curvature(order, damped, lower.flip(0, 1), attempt)
    return None
