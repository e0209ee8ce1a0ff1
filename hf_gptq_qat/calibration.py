"""Walk the blocks once with the float and the quantized stream, solving each set of layers on the way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat import crew
from hf_gptq_qat.core.grid import storable_scale
from hf_gptq_qat.core.hessian import Moments, OutputMoments, token_weights
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.core.solver import Solved
from hf_gptq_qat.data.rows import STEP_TOKENS, batches, shuffled_batches, size
from hf_gptq_qat.kernels import product_adder
from hf_gptq_qat.model.checks import overflow
from hf_gptq_qat.model.feeders import find_feeders
from hf_gptq_qat.model.footprint import batch_tokens, spare_bytes, tokens_that_fit
from hf_gptq_qat.model.head import head_inputs
from hf_gptq_qat.model.heap import Heap
from hf_gptq_qat.model.layers import matrix, set_matrix
from hf_gptq_qat.model.plan import Plan
from hf_gptq_qat.model.streams import Pass, two_streams
from hf_gptq_qat.model.task import Batch, as_batch
from hf_gptq_qat.model.trace import trace
from hf_gptq_qat.nn.experts import is_experts
from hf_gptq_qat.nn.linear import PackedLayer
from hf_gptq_qat.stages.experts import Routed, solve_experts
from hf_gptq_qat.stages.gptq import gptq, solve_table
from hf_gptq_qat.stages.sensitivity import Sensitivity, measure_sensitivity
from hf_gptq_qat.workspace import Workspace

TRACE_TOKENS = 32
HEAD_BATCHES = 16

Arrivals = Iterator[tuple[Pass, Pass]]


@dataclass
class Calibration:
    model: PreTrainedModel
    plan: Plan
    recipe: Recipe
    workspace: Workspace
    sensitivity: Sensitivity = field(default_factory=Sensitivity)

    def __post_init__(self) -> None:
        self.heap = Heap(limited=self.workspace.limit is not None)

    def solve_head(self, rows: list[Batch]) -> list[Solved]:
        """It comes first, as the embedding may be the same tensor."""
        name, model = list(self.plan.tables)[1], self.model

        def solve() -> Iterator[Solved]:
            table = matrix(model.get_submodule(name))
            moments = Moments(table[:0], adder=product_adder(model.device))
            for batch in crew.share(shuffled_batches(rows, model.device, self.recipe.seed)[:HEAD_BATCHES]):
                moments.add(states := head_inputs(model, batch), states)
            return solve_table(name, table, _pooled(moments, name), self.plan.tables[name], self.recipe)

        return self._remembered(name, solve)

    def walk(
        self, rows: list[Batch], scratch: Path, approach: Callable[[str], None], begin: Callable[[], None]
    ) -> Iterator[Solved]:
        """The caller packs each layer as it comes.

        `approach` is told of a layer before any pass enters its block, and `begin` is called once the float stream
        has left the embedding.
        """
        model, plan = self.model, self.plan
        few_tokens = as_batch(max(rows, key=size), model.device, TRACE_TOKENS)
        wiring = trace(model, plan, few_tokens)
        if not wiring.sets:
            return
        # Rows that share a scale cannot be solved in turn.
        weighs = self.recipe.method == "qat" and self.recipe.group_size != "tensor"
        every = batches(rows, model.device, STEP_TOKENS if weighs else batch_tokens(model.device))
        feeders = find_feeders(model, plan, wiring, few_tokens) if weighs else {}
        if weighs and not self.workspace.has(wiring.sets[-1][0]):
            # That leaves out experts, which are too many, each with too few tokens.
            layers = [name for names in wiring.sets for name in names if name in plan.schemes]
            # The other half is for the backward pass, and then for the streams.
            self.sensitivity = Sensitivity(spare_bytes(model, plan.blocks, self.workspace.limit) / 2, scratch)
            measure_sensitivity(model, layers, every, self.recipe.seed, self.sensitivity)
        own, room = crew.share(every), tokens_that_fit(model, plan.blocks, self.workspace.limit)
        spills = [None if tokens <= room else scratch for tokens in accumulate(map(size, own))]

        approach(wiring.sets[0][0])
        with two_streams(model, plan.blocks, wiring, own, spills) as (floats, quantized):
            for original in floats:
                original.advance(wiring.sets[0][0])
                original.rest()
                self.heap.tidy()
            begin()
            for names, following in zip_longest(wiring.sets, wiring.sets[1:]):
                first, goal = names[0], following[0] if following else None
                approach(goal or first)
                arrivals = _arrive(floats, quantized, first, goal, self.heap)
                feeder = model.get_submodule(feeders[first]) if first in feeders else None
                solve = partial(
                    self._solve_set, names, arrivals, first in wiring.writers, isinstance(feeder, PackedLayer)
                )
                solved = self._remembered(first, solve)
                for _ in arrivals:  # the streams move on even where an earlier run has done the solving
                    pass
                for one in solved:
                    if one.factors is not None:
                        _shrink_inputs(feeder, quantized, one.factors)
                    if one.name == first:  # the quantized stream waits inside this module, and will finish its call
                        set_matrix(model.get_submodule(first), one.weight.dequantize())
                    yield one
                self.heap.make_room()

    def _solve_set(self, names: list[str], arrivals: Arrivals, writes_stream: bool, balance: bool) -> Iterator[Solved]:
        if is_experts(layer := self.model.get_submodule(names[0])):
            # Detached, or the float pass would free it as it moves on.
            routed = [Routed(original.input.detach(), *twin.arguments) for original, twin in arrivals]
            return solve_experts(names[0], layer, routed, partial(self._solve, outputs={}))
        weights = {name: matrix(self.model.get_submodule(name)) for name in names}
        moments = Moments(torch.cat(list(weights.values())), writes_stream, product_adder(self.model.device))
        outputs = self.sensitivity.take(names, self.model.device)
        for index, (original, twin) in enumerate(arrivals):
            parts = [twin.input, _output_wanted(layer, names[0], original, twin) if writes_stream else original.input]
            parts = [part.flatten(0, -2) for part in parts]
            if (shares := token_weights(outputs.values(), index, len(parts[0]))) is not None:
                parts = [part * shares.to(part.dtype) for part in parts]
            moments.add(*parts)
            del parts
        return self._solve(weights, moments, outputs, balance)

    def _solve(
        self, weights: dict[str, Tensor], moments: Moments, outputs: dict[str, OutputMoments], balance: bool = False
    ) -> Iterator[Solved]:
        first = next(iter(weights))
        self.heap.make_room()
        return gptq(
            weights, _pooled(moments, first), self.plan.schemes[first], self.recipe, outputs, balance, self.heap
        )

    def _remembered(self, name: str, solve: Callable[[], Iterator[Solved]]) -> list[Solved]:
        def plain() -> list[Any]:
            return [
                (one.name, tuple(PackedWeight.of(one.weight.to("cpu"), False)), one.report, _on(one.factors, "cpu"))
                for one in solve()
            ]

        device = self.model.device
        return [
            Solved(layer, PackedWeight(*packed).to(device).unpack(), report, _on(factors, device))
            for layer, packed, report, factors in self.workspace.remember(name, plain)
        ]


def _on(tensor: Tensor | None, device: torch.device | str) -> Tensor | None:
    return None if tensor is None else tensor.to(device)


def _pooled(moments: Moments, layer: str) -> Moments:
    """Over all processes."""
    crew.add_up(moments.sums())
    moments.tokens = sum(crew.gathered(moments.tokens))
    if not moments.finite():
        raise overflow(f"at the input of {layer}")
    return moments


def _arrive(floats: list[Pass], quantized: list[Pass], layer: str, following: str | None, heap: Heap) -> Arrivals:
    """Each batch's two passes, as they wait at `layer`. The float one then goes through it, before it changes."""
    for original, twin in zip(floats, quantized, strict=True):
        original.advance(layer)
        twin.advance(layer)
        yield original, twin
        if following:
            original.advance(following)
            original.rest()
            twin.rest()
        else:
            original.finish()
            twin.finish()
        heap.tidy()


def _output_wanted(layer: Any, name: str, original: Pass, twin: Pass) -> Tensor:
    """The product with which a writer would bring the quantized stream back to the float one."""
    original.write(name)
    gap = original.residual - twin.residual
    return gap if layer.bias is None else gap - layer.bias


def _shrink_inputs(feeder: Any, waiting: list[Pass], factors: Tensor) -> None:
    """Divide a layer's input channels: for good in the layer that feeds it, and now in the passes that wait for it."""
    feeder.weight_scale.copy_(storable_scale(feeder.weight_scale / factors[:, None], feeder.weight_scale.dtype))
    if feeder.bias is not None:  # replaced, not changed, as the float layer may still hold it
        feeder.bias = nn.Parameter((feeder.bias / factors).to(feeder.bias.dtype))
    for one in waiting:
        if not one.dead:
            one.input.div_(factors.to(one.input.device))
            one.rest()
