"""What a set of layers learns from calibration, and the factorization that the solver works from."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

STRIP = 192
TOKEN_WEIGHT = 4  # the most that a token counts for, beside the median one
BAND = 4096  # outputs whose products with each other are kept, at most; it bounds the memory

ProductAdder = Callable[[Tensor, list[tuple[Tensor, Tensor]]], None]


@contextmanager
def fast_float32_products() -> Iterator[None]:
    """Let float32 products round their operands: to bfloat16 on a CPU, and TF32 on a GPU. The sums stay float32."""
    cpu, gpu = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    before = cpu.fp32_precision, gpu.fp32_precision
    if torch.cpu._is_avx512_bf16_supported():
        cpu.fp32_precision = "bf16"
    gpu.fp32_precision = "tf32"
    try:
        yield
    finally:
        cpu.fp32_precision, gpu.fp32_precision = before


def add_products(right: Tensor, sums: list[tuple[Tensor, Tensor]]) -> None:
    """For each `(total, left)`, add `left' right` in float32; if `left` is `right`, perhaps only the upper triangle."""
    narrow = right.is_cuda and right.itemsize == 2
    factor, options = (right, {"out_dtype": torch.float32}) if narrow else (right.float(), dict[str, Any]())
    for total, left in sums:
        strip = STRIP if right.is_cpu else 8 * STRIP
        rows, step = (factor.T, strip) if left is right else (left.to(factor.dtype).T, max(1, len(total)))
        with fast_float32_products():
            for start in range(0, len(total), step):
                part = slice(start, start + step)
                total[part, start:] += torch.mm(rows[part], factor[:, start:], **options)


class Moments:
    """Sums over tokens, for layers whose input is `Xq` in the quantized model and `Xf` in the float one."""

    def __init__(self, weight: Tensor, writes_stream: bool = False, adder: ProductAdder = add_products) -> None:
        rows, columns = weight.shape
        self.weight, self.writes_stream, self.tokens, self._add = weight, writes_stream, 0, adder
        self._upper = weight.new_zeros((columns, columns), dtype=torch.float32)
        # The drift can meet the weight before the sum over tokens or after it: take the cheaper.
        self._project_first = writes_stream or 2 * rows <= columns
        self._drift = weight.new_zeros((rows if self._project_first else columns, columns), dtype=torch.float32)

    def add(self, quantized: Tensor, original: Tensor) -> None:
        """Add `[tokens, columns]` inputs.

        For a writer, `original` is the output that would make the quantized model's stream the float one's.
        """
        self.tokens += len(quantized)
        drift = original if self.writes_stream else original - quantized
        if self._project_first and not self.writes_stream:
            with fast_float32_products():
                drift = drift @ self.weight.T
        self._add(quantized, [(self._upper, quantized), (self._drift, drift)])

    def sums(self) -> list[Tensor]:
        return [self._upper, self._drift]

    def finite(self) -> bool:
        return all(math.isfinite(end) for part in self.sums() if part.numel() for end in part.aminmax())

    def hessian(self) -> Tensor:
        """`Xq' Xq`. It is large, so this is not a copy."""
        return _mirrored(self._upper)

    def drift(self) -> Tensor:
        """`D' Xq`, where `D` is the error that the layers' outputs inherit. Ask before the Hessian is damped."""
        if self.writes_stream:  # a small difference of large sums, so in full precision
            return self._drift.addmm(self.weight.float(), self.hessian(), alpha=-1)
        with fast_float32_products():
            return self._drift if self._project_first else self.weight.float() @ self._drift


class OutputMoments:
    """Sums over tokens of `g g'`, for gradients `g` at a layer's output, in square bands down the diagonal."""

    def __init__(self, outputs: int, device: torch.device, sizes: list[int], adder: ProductAdder) -> None:
        """`sizes` are the batches' tokens."""
        self._add = adder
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
        for upper, part in zip(self._uppers, clipped.chunk(len(self._uppers), dim=1), strict=True):
            self._add(part, [(upper, part)])

    def sums(self) -> list[Tensor]:
        return self._uppers

    @cached_property
    def bands(self) -> list[Tensor]:
        return [_mirrored(upper) for upper in self._uppers]


def token_weights(outputs: Iterable[OutputMoments], batch: int, tokens: int) -> Tensor | None:
    """What to multiply a batch's inputs by, so that a token counts more where the predictions mind its outputs more."""
    norms = [one.norms[batch] for one in outputs if len(one.norms[batch]) == tokens]
    if not norms:
        return None
    joint = torch.cat(norms, 1).norm(dim=1, keepdim=True)
    return (joint / joint.median()).nan_to_num(1).clamp(1 / TOKEN_WEIGHT, TOKEN_WEIGHT).sqrt()


def _mirrored(upper: Tensor) -> Tensor:
    """In place."""
    for start in range(0, len(upper), STRIP):
        strip, below = slice(start, start + STRIP), slice(start + STRIP, None)
        upper[strip, strip] = upper[strip, strip].triu() + upper[strip, strip].triu(1).T
        upper[below, strip] = upper[strip, below].T
    return upper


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


def divide_inputs(hessian: Tensor, factors: Tensor) -> Tensor:
    """In place: the Hessian of inputs whose channels are divided by `factors`."""
    for rows, own in zip(hessian.split(STRIP), factors.split(STRIP), strict=True):
        rows.div_(own.outer(factors))
    return hessian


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
