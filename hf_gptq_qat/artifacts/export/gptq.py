"""The classic GPTQ layout: `qweight`, `qzeros`, `scales` and `g_idx`. See docs/publishing.md."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_gptq_qat.artifacts.export.half import half_objection
from hf_gptq_qat.core.packing import pack
from hf_gptq_qat.model.layers import find_blocks, float_layers, packed_layers, prefixes
from hf_gptq_qat.model.mixtures import split_modules
from hf_gptq_qat.nn.linear import PackedLayer
from hf_gptq_qat.version import __version__

GROUP_SIZES = (-1, 16, 32, 64, 128, 256)
# Older writers corrupted a zero point of 0, so GPTQModel reads asymmetric files only if they name this release.
ZERO_POINTS_AS_IN = "gptqmodel:0.9.0"


def objection(model: Any) -> str | None:
    if split_modules(model):
        return "mixtures of experts are not written"
    if isinstance(model.get_output_embeddings(), PackedLayer):
        return "it has no packed embeddings or head"
    for name, layer in packed_layers(model).items():
        if layer.in_features % 32 or layer.out_features % 32:
            return f"its readers need multiples of 32, and {name} is {layer.out_features} by {layer.in_features}"
    if (size := _group_size(model)) not in GROUP_SIZES:
        return f"its readers take no groups of {size}"
    return half_objection(model)


def write(model: Any, folder: Path) -> None:
    quantizer, size = model.hf_quantizer, _group_size(model)
    recipe, blocks = quantizer.quantization_config, prefixes(find_blocks(model))
    config = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": recipe.bits,
        "group_size": size,
        "sym": recipe.symmetric,
        "desc_act": False,
        "meta": {"quantizer": [f"hf_gptq_qat:{__version__}", *([] if recipe.symmetric else [ZERO_POINTS_AS_IN])]},
    }
    if left := [name for name in float_layers(model) if name.startswith(blocks)]:
        config["dynamic"] = {f"-:^{re.escape(name)}$": {} for name in left}
    for name, layer in packed_layers(model).items():
        holder = nn.Module()
        for part, tensor in _tensors(layer, layer.in_features if size == -1 else size).items():
            holder.register_buffer(part, tensor.contiguous())
        holder.register_parameter("bias", layer.bias)
        model.set_submodule(name, holder)
    quantizer.remove_quantization_config(model)
    model.config.quantization_config = config
    model.save_pretrained(folder)
    (folder / "quantize_config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _group_size(model: Any) -> int:
    """One for all layers. A larger group is the same as several small ones with equal scales."""
    layers = packed_layers(model).values()
    if all(layer.group_size == layer.in_features for layer in layers):
        return -1
    common = math.gcd(*(layer.group_size for layer in layers))
    return max((size for size in GROUP_SIZES[1:] if common % size == 0), default=common)


def _tensors(layer: PackedLayer, group_size: int) -> dict[str, Tensor]:
    weight = layer.packed.unpack().regrouped(group_size)
    codes, grid = weight.codes.unflatten(1, (-1, group_size)), weight.grid
    # The layout stores `zero - 1`, and readers disagree on what -1 means. Mirroring such a group, with a negative
    # scale, gives the same values from a zero point at the top.
    mirrored = grid.zero == 0
    codes = torch.where(mirrored[..., None], grid.top - codes, codes).flatten(1)
    return {
        "qweight": pack(codes, grid.bits).T,
        "qzeros": pack((grid.zero.masked_fill(mirrored, grid.top) - 1).T, grid.bits),
        "scales": torch.where(mirrored, -grid.scale, grid.scale).T.half(),
        "g_idx": torch.arange(layer.in_features, dtype=torch.int32) // group_size,
    }
