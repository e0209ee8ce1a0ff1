"""Calibrate each expert on the tokens that the quantized model routes to it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_gptq_qat.core.hessian import Moments
from hf_gptq_qat.core.solver import Solved
from hf_gptq_qat.kernels import product_adder
from hf_gptq_qat.nn.experts import activate, members

CHUNK = 4096  # tokens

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
        chunks = list(_tokens_of(index, batches, next(expert.parameters()).device))
        *inner, (down_name, down) = ((f"{name}.{index}.{part}", layer) for part, layer in expert.items())
        weights = {key: layer.weight.detach() for key, layer in inner}
        first = _solve(weights, ((xq * share, xf * share) for xf, xq, share in chunks), solve)
        rounded = weights | {one.name: one.weight.dequantize() for one in first}

        def hidden(x: Tensor, using: dict[str, Tensor], inner: Any = inner) -> Tensor:
            return activate(experts, [F.linear(x, using[key], layer.bias) for key, layer in inner])

        inputs = ((hidden(xq, rounded) * share, hidden(xf, weights) * share) for xf, xq, share in chunks)
        yield from first + _solve({down_name: down.weight.detach()}, inputs, solve)


def _tokens_of(index: int, batches: list[Routed], device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    """Its inputs in both streams, and their shares: a token counts for as much as the router lets it."""
    parts = []
    for batch in batches:
        tokens, slots = torch.where((batch.chosen == index) & (batch.shares.to(batch.chosen.device) != 0))
        shares = batch.shares[tokens.to(batch.shares.device), slots.to(batch.shares.device), None].abs()
        inputs = [stream[tokens.to(stream.device)] for stream in (batch.original, batch.quantized)]
        parts.append([part.to(device, inputs[0].dtype) for part in (*inputs, shares)])
    if sum(len(part[0]) for part in parts):
        yield from zip(*(torch.cat(column).split(CHUNK) for column in zip(*parts, strict=True)), strict=True)


def _solve(weights: dict[str, Tensor], inputs: Iterator[tuple[Tensor, Tensor]], solve: Solver) -> list[Solved]:
    weight = torch.cat(list(weights.values()))
    moments = Moments(weight, adder=product_adder(weight.device))
    for quantized, original in inputs:
        moments.add(quantized, original)
    return list(solve(weights, moments))
