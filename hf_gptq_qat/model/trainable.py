"""Swap layers for ones that train on their grid, and back to packed ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hf_gptq_qat.core.fake_quant import input_range
from hf_gptq_qat.core.grid import Grid, Scheme
from hf_gptq_qat.core.observer import RangeObserver
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.checks import NotFinite
from hf_gptq_qat.model.layers import is_transposed, pack_layer
from hf_gptq_qat.nn.qat import InputQuantizer, QatLinear, WeightQuantizer


def qat_layers(model: nn.Module) -> dict[str, QatLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, QatLinear)}


def make_trainable(model: nn.Module, name: str, master: Tensor, grid: Grid, scheme: Scheme, recipe: Recipe) -> None:
    """`master` is `[out, in]`. A layer that already rounds its inputs goes on from the range that it has."""
    layer, inputs = model.get_submodule(name), None
    if recipe.activation_bits:
        observer = RangeObserver(recipe.observer_momentum, recipe.observer_batches).to(master.device)
        if (scale := getattr(layer, "input_scale", None)) is not None:
            observer(input_range(scale))
        inputs = InputQuantizer(observer, grid.scale.dtype)
    trainable = QatLinear(
        master, layer._parameters["bias"], WeightQuantizer(grid, scheme), inputs, is_transposed(layer)
    )
    model.set_submodule(name, trainable.train(layer.training))


def pack_trained(model: nn.Module) -> None:
    layers = qat_layers(model)
    for name, layer in layers.items():  # all are checked first, so that an error leaves the model as it was
        if not all(parameter.isfinite().all() for parameter in layer.parameters()):
            raise NotFinite(f"{name} holds NaN or infinite values: training has diverged")
    scales = {name: layer.input_quantizer.scale() for name, layer in layers.items() if layer.input_quantizer}
    with torch.no_grad():
        for name, layer in layers.items():
            quantizer = layer.weight_quantizer
            weight = PackedWeight.of(quantizer.quantized(layer.matrix), quantizer.scheme.symmetric)
            pack_layer(model, name, weight).round_inputs(scales.get(name))


def steps_taken(model: nn.Module) -> int | None:
    return max((int(layer.count_updates()) for layer in qat_layers(model).values()), default=None)


def observed_batches(model: nn.Module) -> int | None:
    return max((int(module.batches) for module in model.modules() if isinstance(module, RangeObserver)), default=None)


def saturation(model: nn.Module) -> float:
    """The share of master weights that lie beyond the ends of their grid, where they get no gradient."""
    layers = qat_layers(model).values()
    with torch.no_grad():
        saturated = sum(layer.weight_quantizer.saturated(layer.matrix) for layer in layers)
    return saturated / sum(layer.weight.numel() for layer in layers)


@contextmanager
def only_training(model: nn.Module, chosen: list[nn.Parameter]) -> Iterator[None]:
    """No other parameter gets a gradient."""
    kept = set(chosen)
    others = [name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter not in kept]
    for name in others:
        model.get_parameter(name).requires_grad_(False)
    try:
        yield
    finally:
        for name in others:  # an offloaded one is another object by now
            model.get_parameter(name).requires_grad_(True)
