"""The compressed-tensors `pack-quantized` layout, as stock transformers reads it. See docs/format.md."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from hf_gptq_qat.artifacts.stock import misreading
from hf_gptq_qat.core.fake_quant import INPUT_BITS
from hf_gptq_qat.core.grid import Grid, QuantizedWeight
from hf_gptq_qat.core.packing import PackedWeight, pack, unpack
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.layers import float_layers, packed_layers, prefixes
from hf_gptq_qat.model.mixtures import split_modules
from hf_gptq_qat.model.tables import packed_tables
from hf_gptq_qat.nn.linear import PackedLayer

FORMAT_VERSION = 3
MARKER = "hf_gptq_qat"

# Stock transformers reads Conv1D layers and embeddings only with `dequantize`, and only from 5.23 on, which then
# never looks at the targets. Earlier releases would give random weights and no error. These patterns, which are not
# valid ones, stop it with their own text.
NEWER_ONLY = "re:(?P<to load this model, import hf_gptq_qat or use transformers 5.23 or later>)"
PLUGIN_ONLY = "re:(?P<to load this model, import hf_gptq_qat first>)"
EXPERT_TARGET = r"re:.*experts\.\d+\.\w+$"

INPUT_ARGUMENTS = {"num_bits": INPUT_BITS, "type": "int", "symmetric": True, "dynamic": False, "strategy": "tensor"}


def format_version(recipe: Recipe, model: nn.Module) -> int:
    """The lowest that describes the checkpoint. A reader of version 1 would ignore input scales, and of 2 the rest."""
    return 3 if split_modules(model) or recipe.head_bits else 2 if recipe.activation_bits else 1


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this checkpoint has format_version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade hf_gptq_qat"
        )


def stock_config(model: nn.Module, recipe: Recipe, expand: bool) -> dict[str, Any]:
    """The `quantization_config` of config.json, with a marker that tells our loader the rest."""
    layers, experts, tables = packed_layers(model), split_modules(model), packed_tables(model)
    in_experts = prefixes(experts)
    by_size = defaultdict(list)
    for name, layer in layers.items():
        if not name.startswith(in_experts) and name not in tables:
            by_size[layer.group_size].append(name)
    transposed = any(layer.transposed for layer in layers.values())
    grouped = recipe.group_size not in (-1, "tensor")

    # The commonest size is given by class, and any other by name.
    sizes = sorted(by_size, key=lambda size: -len(by_size[size])) if grouped else sorted(by_size)[-1:]
    schemes = [
        (by_size[size] if index else ["Conv1D", NEWER_ONLY] if transposed else ["Linear"], size, recipe.symmetric)
        for index, size in enumerate(sizes)
    ]
    if experts:
        size = next(layer.group_size for name, layer in layers.items() if name.startswith(in_experts))
        schemes.append(([PLUGIN_ONLY if misreading(model) else EXPERT_TARGET], size, True))
    # Left to guess the format of 8-bit weights with 8-bit inputs, the stock loader would not expect them packed.
    inputs = {"input_activations": INPUT_ARGUMENTS, "format": "pack-quantized"} if recipe.activation_bits else {}
    groups = {
        f"group_{index}": {
            "targets": names,
            "weights": _weight_arguments(recipe, size, symmetric, transposed),
            **inputs,
        }
        for index, (names, size, symmetric) in enumerate(schemes)
    }
    if tables:
        table = layers[tables[0]]
        arguments = _weight_arguments(recipe, table.group_size, table.weight_zero_point is None, False)
        targets = [*tables, NEWER_ONLY if expand else PLUGIN_ONLY]
        groups["tables"] = {"targets": targets, "weights": arguments | {"num_bits": table.bits}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(float_layers(model)),
        **({"dequantize": True} if expand else {}),
        MARKER: {
            "format_version": format_version(recipe, model),
            "recipe": recipe.settings(),
            "group_sizes": {name: layer.group_size for name, layer in layers.items()},
            **({"tables": list(tables)} if tables else {}),
            **({"experts": {name: module.projections for name, module in experts.items()}} if experts else {}),
        },
    }


def _weight_arguments(recipe: Recipe, group_size: int, symmetric: bool, transposed: bool) -> dict[str, Any]:
    strategy: dict[str, Any]
    if recipe.group_size == "tensor":
        strategy = {"strategy": "tensor"}
    elif transposed:
        strategy = {"strategy": "block", "block_structure": [group_size, 1]}
    elif recipe.group_size == -1:
        strategy = {"strategy": "channel"}
    else:
        strategy = {"strategy": "group", "group_size": group_size}
    return {"num_bits": recipe.bits, "type": "int", "symmetric": symmetric, "dynamic": False, **strategy}


def stored_as_is(layer: PackedLayer, recipe: Recipe) -> bool:
    """Whether the layer's tensors go to disk as they are in memory."""
    return not layer.transposed and recipe.group_size != "tensor"


def to_stored(layer: PackedLayer, recipe: Recipe) -> dict[str, Tensor]:
    """The tensors that stand for the layer's weight on disk."""
    if stored_as_is(layer, recipe):
        return {name: tensor for name, tensor in layer.state_dict().items() if name.startswith("weight")}
    weight = layer.packed.unpack()
    codes, scale, zero = weight.codes, weight.grid.scale, weight.grid.zero
    if layer.transposed:
        codes, scale, zero = codes.T, scale.T, zero.T
    if recipe.group_size == "tensor":
        scale, zero = scale[0, :1], zero[0, :1]
    tensors = {
        "weight_packed": pack(codes, layer.bits),
        "weight_scale": scale.clone(memory_format=torch.contiguous_format),
        "weight_shape": torch.tensor(codes.shape, device=codes.device),
    }
    if layer.weight_zero_point is not None:
        tensors["weight_zero_point"] = (zero.int() - 2 ** (layer.bits - 1)).to(torch.int8).contiguous()
    return tensors


def from_stored(layer: PackedLayer, recipe: Recipe) -> PackedWeight:
    """Undo `to_stored`, for a layer that is not `stored_as_is` and has been loaded with the tensors on disk."""
    scale: Tensor = layer.weight_scale
    signed_zero = torch.zeros_like(scale) if layer.weight_zero_point is None else layer.weight_zero_point
    zero = (signed_zero.int() + 2 ** (layer.bits - 1)).byte()
    codes = unpack(layer.weight_packed, layer.bits, layer.out_features if layer.transposed else layer.in_features)
    if layer.transposed:
        codes = codes.T
    if recipe.group_size == "tensor":
        scale, zero = scale.expand(len(codes), 1), zero.expand(len(codes), 1)
    else:
        scale, zero = scale.T, zero.T
    return PackedWeight.of(QuantizedWeight(codes, Grid(scale, zero, layer.bits)), layer.weight_zero_point is None)


def stored_state(model: nn.Module, recipe: Recipe) -> dict[str, Tensor]:
    state = model.state_dict()
    for name, layer in packed_layers(model).items():
        state |= {f"{name}.{part}": tensor for part, tensor in to_stored(layer, recipe).items()}
    return state
