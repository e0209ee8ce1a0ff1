"""A whole run: record the float model, quantize it in place, train it if asked, and score it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat.core.grid import storable_scale
from hf_gptq_qat.core.hessian import Moments, OutputMoments, fast_float32_products, token_weights
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.rows import batches, shuffled_batches, size
from hf_gptq_qat.data.splits import Splits
from hf_gptq_qat.evaluation import scorer
from hf_gptq_qat.model.checks import overflow
from hf_gptq_qat.model.feeders import find_feeders
from hf_gptq_qat.model.layers import matrix, pack_layer, packed_layers, set_matrix
from hf_gptq_qat.model.mixtures import split_experts, split_modules
from hf_gptq_qat.model.plan import Plan
from hf_gptq_qat.model.streams import Pass, two_streams
from hf_gptq_qat.model.task import Batch, Task, as_batch, task_of
from hf_gptq_qat.model.trace import trace
from hf_gptq_qat.nn.linear import PackedLayer
from hf_gptq_qat.progress import progress
from hf_gptq_qat.stages.activations import observe_inputs
from hf_gptq_qat.stages.experts import Routed, Solved, solve_experts
from hf_gptq_qat.stages.gptq import gptq
from hf_gptq_qat.stages.rtn import round_to_nearest
from hf_gptq_qat.stages.sensitivity import measure_sensitivity
from hf_gptq_qat.training import choose_budget, make_lessons

TRACE_TOKENS = 32
OBSERVER_BATCHES = 32  # by default: an exponential average would forget any before them


@dataclass(frozen=True)
class Outcome:
    """What a run has to tell the manifest."""

    data: dict[str, Any]
    layers: dict[str, dict[str, Any]]
    left_in_float: dict[str, str]
    evaluation: dict[str, Any] | None
    training: dict[str, Any] | None = None
    observed_batches: int | None = None


def quantize(model: PreTrainedModel, plan: Plan, recipe: Recipe, splits: Splits) -> Outcome:
    """Call it under `inference`."""
    rows, trains = splits.calibration + splits.extra, recipe.method == "qat"
    test = scorer(model, splits.test)
    if trains:
        validate, lessons = scorer(model, splits.validation), make_lessons(model, rows, recipe)
    layers = pack_layers(model, plan, recipe, rows)
    observed_batches = fix_input_scales(model, recipe, rows)
    training = None
    if trains:
        measure = "relative_error" if task_of(model) is Task.VECTORS else "kl"
        candidates, best = choose_budget(model, recipe, lessons, lambda _: validate(model), measure)
        training = {"steps": best["steps"], "loss": "distill", "candidates": candidates}
    evaluation = {"text": splits.test_source, **test(model)}
    return Outcome(splits.describe(), layers, plan.left_in_float, evaluation, training, observed_batches)


def pack_layers(model: PreTrainedModel, plan: Plan, recipe: Recipe, rows: list[Batch]) -> dict[str, dict[str, Any]]:
    """Swap every planned layer for a packed one, and report on each."""
    reports, sensitivity = {}, {}
    split_experts(model, plan.experts)
    if recipe.method == "qat" and recipe.group_size != "tensor":  # rows that share a scale cannot be solved in turn
        in_experts = tuple(f"{name}." for name in split_modules(model))  # too many, each with too few tokens
        names = [name for name in plan.schemes if not name.startswith(in_experts)]
        sensitivity = measure_sensitivity(model, names, batches(rows, model.device), recipe.seed)
    with progress("Quantizing", len(plan.schemes), "layer") as bar:
        for name, weight, report in _solve_layers(model, plan, recipe, rows, sensitivity):
            scheme = plan.schemes[name]
            if recipe.group_size not in (scheme.group_size, -1, "tensor"):
                report["fallbacks"].append(f"group size {scheme.group_size}, as {recipe.group_size} does not fit")
            reports[name] = {"group_size": scheme.group_size, "symmetric": scheme.symmetric, **report}
            pack_layer(model, name, PackedWeight.of(weight, scheme.symmetric))
            bar.update()
    return reports


def fix_input_scales(model: PreTrainedModel, recipe: Recipe, rows: list[Batch]) -> int | None:
    """Make the packed layers round their inputs, if the recipe asks for it. Returns the batches observed."""
    if not recipe.activation_bits:
        return None
    some = shuffled_batches(rows, model.device, recipe.seed)[: recipe.observer_batches or OBSERVER_BATCHES]
    observe_inputs(model, some, recipe.observer_momentum)
    return len(some)


def _solve_layers(
    model: PreTrainedModel, plan: Plan, recipe: Recipe, rows: list[Batch], sensitivity: dict[str, OutputMoments]
) -> Iterator[Solved]:
    calibrates = recipe.method != "rtn"
    if calibrates:
        yield from _calibrate(model, plan, recipe, rows, sensitivity)
    done = packed_layers(model)
    for name, scheme in plan.schemes.items():
        if name not in done:
            weight, error = round_to_nearest(matrix(model.get_submodule(name)), scheme)
            fallbacks = ["rounded to nearest, as calibration gave it no input"] if calibrates else []
            yield name, weight, {"error": error, "fallbacks": fallbacks}


def _calibrate(
    model: PreTrainedModel, plan: Plan, recipe: Recipe, rows: list[Batch], sensitivity: dict[str, OutputMoments]
) -> Iterator[Solved]:
    """Walk the blocks once with the float and the quantized stream, solving each set of layers on the way."""
    few_tokens = as_batch(max(rows, key=size), model.device, TRACE_TOKENS)
    wiring = trace(model, plan, few_tokens)
    feeders = find_feeders(model, plan, wiring, few_tokens) if sensitivity else {}
    mixtures = split_modules(model)

    def solve(
        weights: dict[str, Tensor], moments: Moments, writes_stream: bool = False, **more: Any
    ) -> Iterator[Solved]:
        if not moments.finite():
            raise overflow(f"at the input of {next(iter(weights))}")
        return gptq(weights, moments, plan.schemes[next(iter(weights))], recipe, writes_stream, sensitivity, **more)

    with two_streams(model, plan.blocks, wiring, batches(rows, model.device)) as (floats, quantized):
        for (first, *others), following in zip_longest(wiring.sets, wiring.sets[1:]):
            arrivals = _arrive(floats, quantized, first, following)
            if first in mixtures:
                routed = [Routed(original.input, *twin.arguments) for original, twin in arrivals]
                yield from solve_experts(first, mixtures[first], routed, solve)
                del routed
                continue
            weights = {name: matrix(model.get_submodule(name)) for name in (first, *others)}
            moments, writes_stream = Moments(torch.cat(list(weights.values()))), first in wiring.writers
            outputs = [sensitivity[name] for name in weights if name in sensitivity]
            for index, (original, twin) in enumerate(arrivals):
                with fast_float32_products():
                    _accumulate(moments, original, twin, writes_stream, partial(token_weights, outputs, index))
            feeder = packed_layers(model).get(feeders[first]) if first in feeders else None
            shrink = None if feeder is None else partial(_shrink_inputs, feeder, quantized)
            for name, weight, report in solve(weights, moments, writes_stream, shrink_inputs=shrink):
                if name == first:  # the quantized stream waits inside this module, and will finish its call
                    set_matrix(model.get_submodule(name), weight.dequantize())
                yield name, weight, report


def _arrive(
    floats: list[Pass], quantized: list[Pass], layer: str, following: list[str] | None
) -> Iterator[tuple[Pass, Pass]]:
    """Each batch's two passes, as they wait at `layer`. The float one then goes through it, before it changes."""
    for original, twin in zip(floats, quantized, strict=True):
        original.advance(layer)
        twin.advance(layer)
        yield original, twin
        if following:
            original.advance(following[0])
        else:
            original.throw()
            twin.throw()


def _accumulate(moments: Moments, original: Pass, quantized: Pass, writes_stream: bool, weigh: Any) -> None:
    parts = [quantized.input, original.input, *([original.residual - quantized.residual] if writes_stream else [])]
    parts = [part.flatten(0, -2) for part in parts]
    weights = weigh(len(parts[0]))
    moments.add(*(part if weights is None else part * weights.to(part.dtype) for part in parts))


def _shrink_inputs(feeder: PackedLayer, waiting: list[Pass], factors: Tensor) -> None:
    """Divide a layer's input channels: for good in the layer that feeds it, and now in the passes that wait for it."""
    feeder.weight_scale.copy_(storable_scale(feeder.weight_scale / factors[:, None], feeder.weight_scale.dtype))
    if feeder.bias is not None:  # replaced, not changed, as the float layer may still hold it
        feeder.bias = nn.Parameter((feeder.bias / factors).to(feeder.bias.dtype))
    for one in waiting:
        if not one.dead:
            one.input.div_(factors)
