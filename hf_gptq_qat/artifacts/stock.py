"""What stock transformers would make of a packed model. Where it would misread one, the config must stop it."""

from typing import Any

from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.layers import initialization_reads, packed_layers, prefixes
from hf_gptq_qat.model.mixtures import split_modules, stock_names


def misreading(model: Any) -> str | None:
    """Why it would fill some weights with random numbers, if it would."""
    kinds = {type(module): module for module in split_modules(model).values()}
    if any(stock_names(model, module) != module.projections for module in kinds.values()):
        return "it cannot fuse this architecture's experts again"
    return None


def must_expand(model: Any, recipe: Recipe) -> bool:
    """Whether to ask for `dequantize`, which expands weights as they are read: by one scheme, with no input scales."""
    layers = _outside_experts(model)
    if any(layer.transposed for layer in layers.values()):
        return True
    one_size = recipe.group_size in (-1, "tensor") or len({layer.group_size for layer in layers.values()}) == 1
    can = one_size and recipe.head_bits in (None, recipe.bits) and not recipe.activation_bits and not misreading(model)
    return can and bool(recipe.head_bits or initialization_reads(model, layers))


def stock_objection(model: Any, recipe: Recipe) -> str | None:
    if reason := misreading(model):
        return reason
    if must_expand(model, recipe):
        return None
    if recipe.head_bits:
        return "it reads a packed embedding only if all layers have the same bits and group size"
    if initialization_reads(model, _outside_experts(model)):
        return "this architecture reads the weight of a quantized layer when it is loaded"
    return None


def _outside_experts(model: Any) -> dict[str, Any]:
    in_experts = prefixes(split_modules(model))
    return {name: layer for name, layer in packed_layers(model).items() if not name.startswith(in_experts)}
