"""A whole run: plan, choose the text, record the float model, quantize it in place, and score it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_gptq_qat.core.grid import QuantizedWeight
from hf_gptq_qat.core.hessian import Moments, fast_float32_products
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.rows import batches
from hf_gptq_qat.data.splits import Splits, make_splits
from hf_gptq_qat.evaluation import inference, record, score
from hf_gptq_qat.model.checks import check_weights, overflow
from hf_gptq_qat.model.layers import matrix, pack_layer, packed_layers, set_matrix
from hf_gptq_qat.model.plan import Plan, make_plan
from hf_gptq_qat.model.streams import Pass, two_streams
from hf_gptq_qat.model.trace import trace
from hf_gptq_qat.progress import progress
from hf_gptq_qat.stages.gptq import gptq
from hf_gptq_qat.stages.rtn import round_to_nearest

TRACE_TOKENS = 32

Solved = tuple[str, QuantizedWeight, dict[str, Any]]


@dataclass(frozen=True)
class Outcome:
    splits: Splits
    layers: dict[str, dict[str, Any]]
    left_in_float: dict[str, str]
    evaluation: dict[str, Any]
    seconds: float


def quantize(model: PreTrainedModel, tokenizer: Any, recipe: Recipe, dataset: Any, eval_dataset: Any) -> Outcome:
    started = time.perf_counter()
    with inference(model):
        plan = make_plan(model, recipe)
        check_weights(model)
        splits = make_splits(model, tokenizer, recipe, dataset, eval_dataset)
        baseline = record(model, splits.test, "Running the float model")
        layers = _pack_layers(model, plan, recipe, splits.calibration)
        figures = score(splits.test, record(model, splits.test, "Running the quantized model"), baseline)
    evaluation = {"text": splits.test_source, **figures}
    return Outcome(splits, layers, plan.left_in_float, evaluation, time.perf_counter() - started)


def _pack_layers(model: PreTrainedModel, plan: Plan, recipe: Recipe, rows: list[Tensor]) -> dict[str, dict[str, Any]]:
    """Swap every planned layer for a packed one, and report on each."""
    reports = {}
    with progress("Quantizing", len(plan.schemes), "layer") as bar:
        for name, weight, report in _solve_layers(model, plan, recipe, rows):
            scheme = plan.schemes[name]
            if recipe.group_size not in (scheme.group_size, -1, "tensor"):
                report["fallbacks"].append(f"group size {scheme.group_size}, as {recipe.group_size} does not fit")
            reports[name] = {"group_size": scheme.group_size, **report}
            pack_layer(model, name, PackedWeight.of(weight, scheme.symmetric))
            bar.update()
    return reports


def _solve_layers(model: PreTrainedModel, plan: Plan, recipe: Recipe, rows: list[Tensor]) -> Iterator[Solved]:
    if rows:
        yield from _calibrate(model, plan, recipe, rows)
    done = packed_layers(model)
    for name, scheme in plan.schemes.items():
        if name not in done:
            weight, error = round_to_nearest(matrix(model.get_submodule(name)), scheme)
            fallbacks = ["rounded to nearest, as calibration gave it no input"] if rows else []
            yield name, weight, {"error": error, "fallbacks": fallbacks}


def _calibrate(model: PreTrainedModel, plan: Plan, recipe: Recipe, rows: list[Tensor]) -> Iterator[Solved]:
    """Walk the blocks once with the float and the quantized stream, solving each set of layers on the way."""
    wiring = trace(model, plan, max(rows, key=len)[None, :TRACE_TOKENS].to(model.device))
    with two_streams(model, plan.blocks, wiring, batches(rows, model.device)) as (floats, quantized):
        for names, following in zip_longest(wiring.sets, wiring.sets[1:]):
            weights = {name: matrix(model.get_submodule(name)) for name in names}
            moments, writes_stream = Moments(torch.cat(list(weights.values()))), names[0] in wiring.writers
            with fast_float32_products():
                for original, twin in zip(floats, quantized, strict=True):
                    original.advance(names[0])
                    twin.advance(names[0])
                    _accumulate(moments, original, twin, writes_stream)
                    if following:  # the float stream goes through these layers before they change
                        original.advance(following[0])
                    else:
                        original.throw()
                        twin.throw()
            if not moments.finite():
                raise overflow(f"at the input of {names[0]}")
            for name, weight, report in gptq(weights, moments, plan.schemes[names[0]], recipe, writes_stream):
                if name == names[0]:  # the quantized stream waits inside this module, and will finish its call
                    set_matrix(model.get_submodule(name), weight.dequantize())
                yield name, weight, report


def _accumulate(moments: Moments, original: Pass, quantized: Pass, writes_stream: bool) -> None:
    stream_error = (original.residual - quantized.residual).flatten(0, -2) if writes_stream else None
    moments.add(quantized.input.flatten(0, -2), original.input.flatten(0, -2), stream_error)
