"""Read the layers that torchao has made, by their attributes: importing it takes a second."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_gptq_qat.core.grid import Grid, QuantizedWeight
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.model.layers import pack_layer


def torchao_layers(model: nn.Module) -> dict[str, Any]:
    """Layers after the prepare step of its QAT, or after the convert step."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if getattr(layer, "weight_fake_quantizer", None) is not None or _is_converted(layer)
    }


def read_weights(model: nn.Module) -> dict[str, PackedWeight]:
    return {
        name: read_weight(name, layer) for name, layer in torchao_layers(model).items() if isinstance(layer, nn.Linear)
    }


def pack_torchao(model: Any) -> None:
    """Pack the linear layers. An embedding keeps its rounded values, dense."""
    for name, weight in read_weights(model).items():
        pack_layer(model, name, weight)
    for name, layer in torchao_layers(model).items():
        table = nn.Embedding.from_pretrained(dense_values(layer), freeze=False, padding_idx=layer.padding_idx)
        model.set_submodule(name, table)
    # torchao rounds the head too, unless told not to, and then the embedding that was tied to it has other values.
    if model.get_output_embeddings()._parameters.get("weight") is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}


def dense_values(layer: Any) -> Tensor:
    """The weight that the layer computes with."""
    if _is_converted(layer):
        return layer.weight.dequantize().detach()
    return layer.weight_fake_quantizer(layer.weight).detach()


def read_weight(name: str, layer: Any) -> PackedWeight:
    """The same values on a `Grid`, or an error if no checkpoint could hold them."""
    values = dense_values(layer)  # first, as this also brings a fake quantizer's scales up to date
    if _is_converted(layer):
        source, rounds_inputs = layer.weight, layer.weight.activation_quantization is not None
        kind = source.target_dtype
    else:
        source, rounds_inputs = layer.weight_fake_quantizer, layer.activation_fake_quantizer is not None
        kind = getattr(source.config, "dtype", None)
    bits = {"torch.int4": 4, "torch.int8": 8}.get(str(kind))
    if bits is None or rounds_inputs or getattr(source, "scale", None) is None or source.zero_point.any():
        raise ValueError(f"{name}: only torchao's symmetric IntxWeightOnlyConfig, with int4 or int8, can be converted")
    scale = source.scale.detach().to(values.dtype).view(len(values), -1)
    grid = Grid(scale, torch.full_like(scale, 2 ** (bits - 1), dtype=torch.uint8), bits)
    weight = QuantizedWeight(grid.encode(values).byte(), grid)
    if not torch.equal(weight.dequantize(), values):
        raise ValueError(f"{name}: its values would change if packed with {values.dtype} scales")
    return PackedWeight.of(weight, symmetric=True)


def _is_converted(layer: nn.Module) -> bool:
    return type(layer._parameters.get("weight")).__name__ == "IntxUnpackedToInt8Tensor"
