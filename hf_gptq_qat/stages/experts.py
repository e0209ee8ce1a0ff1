"""Calibrate each expert on the tokens that the quantized model routes to it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_gptq_qat.core.grid import QuantizedWeight
from hf_gptq_qat.core.hessian import Moments, fast_float32_products
from hf_gptq_qat.nn.experts import activate, members

CHUNK = 4096  # tokens

Solved = tuple[str, QuantizedWeight, dict[str, Any]]
Solver = Callable[[dict[str, Tensor], Moments], Iterator[Solved]]


class Routed(NamedTuple):
    """What the experts are about to be given, for one batch."""

    original: Tensor
    quantized: Tensor
    chosen: Tensor
    shares: Tensor


def solve_experts(name: str, experts: Any, batches: list[Routed], solve: Solver) -> Iterator[Solved]:
    """An expert that got no token is passed over."""
    for index, expert in enumerate(members(experts)):
        original, quantized, shares = _tokens_of(index, batches)
        if not len(shares):
            continue
        # A token counts for as much as the router lets it.
        chunks = list(zip(*(part.split(CHUNK) for part in (original, quantized, shares / shares.max())), strict=True))
        *inner, (down_name, down) = ((f"{name}.{index}.{part}", layer) for part, layer in expert.items())
        weights = {key: layer.weight.detach() for key, layer in inner}
        first = _solve(weights, ((xq * share, xf * share) for xf, xq, share in chunks), solve)
        rounded = weights | {key: weight.dequantize() for key, weight, _ in first}

        def hidden(x: Tensor, using: dict[str, Tensor], inner: Any = inner) -> Tensor:
            return activate(experts, [F.linear(x, using[key], layer.bias) for key, layer in inner])

        inputs = ((hidden(xq, rounded) * share, hidden(xf, weights) * share) for xf, xq, share in chunks)
        yield from first + _solve({down_name: down.weight.detach()}, inputs, solve)


def _tokens_of(index: int, batches: list[Routed]) -> tuple[Tensor, Tensor, Tensor]:
    parts = []
    for batch in batches:
        tokens, slots = torch.where((batch.chosen == index) & (batch.shares != 0))
        shares = batch.shares[tokens, slots, None].abs().to(batch.quantized.dtype)
        parts.append((batch.original[tokens], batch.quantized[tokens], shares))
    original, quantized, shares = map(torch.cat, zip(*parts, strict=True))
    return original, quantized, shares


def _solve(weights: dict[str, Tensor], inputs: Iterator[tuple[Tensor, Tensor]], solve: Solver) -> list[Solved]:
    moments = Moments(torch.cat(list(weights.values())))
    with fast_float32_products():
        for quantized, original in inputs:
            moments.add(quantized, original)
    return list(solve(weights, moments))
