"""Which runtimes can load a checkpoint, and over how many devices, judged from its layers."""

from fnmatch import fnmatchcase
from typing import Any

from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.layers import packed_layers

PLUGIN, STOCK = "transformers with hf_gptq_qat", "transformers with compressed-tensors"
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
MARLIN_GROUPS = (-1, 32, 64, 128)


def fusion_objection(model: Any) -> str | None:
    packed, every = packed_layers(model), dict(model.named_modules())
    for name in packed:
        parent, _, own = name.rpartition(".")
        for sibling in (f"{parent}.{part}" for parts in FUSED if own in parts for part in parts):
            if sibling in every and sibling not in packed:
                return f"it fuses {name}, which is quantized, with {sibling}, which is not"
    return None


def marlin_objection(model: Any, recipe: Recipe) -> str | None:
    """By the rules in vLLM's source for its main kernel for such weights. It may fall back on others."""
    layers = packed_layers(model).values()
    if recipe.head_bits:
        return "the config of a packed embedding is for transformers alone"
    if recipe.activation_bits:
        return "it takes no input scales"
    if any(layer.transposed for layer in layers) or recipe.group_size == "tensor":
        return "it reads scales by group or by row only"
    sizes = {recipe.group_size} if recipe.group_size == -1 else {layer.group_size for layer in layers}
    if odd := sizes - set(MARLIN_GROUPS):
        return f"it has no groups of {min(odd)}"
    if any(layer.in_features % 128 or layer.out_features % 64 for layer in layers):
        return "it needs inputs in multiples of 128, and outputs in multiples of 64"
    return fusion_objection(model)


def tensor_parallel_sizes(model: Any, recipe: Recipe) -> list[int]:
    """The numbers of devices, up to 16, over which no head, group or packed word would be cut."""
    config = model.config.get_text_config()
    plan, heads = getattr(config, "base_model_tp_plan", None), getattr(config, "num_attention_heads", None)
    if not (plan and heads):
        return [1]
    shared, whole = getattr(config, "num_key_value_heads", None) or heads, list[int]()
    for name, layer in packed_layers(model).items():
        style = next((style for pattern, style in plan.items() if fnmatchcase(name, f"*{pattern}")), "")
        word = 32 // layer.bits
        if "rowwise" in style:
            whole.append(layer.in_features // (word if recipe.group_size in (-1, "tensor") else layer.group_size))
        elif "colwise" in style:
            whole.append(layer.out_features // (1 if recipe.symmetric else word))
    return [
        size
        for size in range(1, 17)
        if all(count % size == 0 for count in (heads, *whole)) and (shared % size == 0 or size % shared == 0)
    ]
