"""Settle, from shapes alone, which layers are quantized and on what kind of grid."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_gptq_qat.core.grid import Scheme
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.layers import causal_head, find_blocks, float_layers, matrix


@dataclass(frozen=True)
class Plan:
    blocks: list[str]
    """The names of the blocks that were chosen."""
    schemes: dict[str, Scheme]
    left_in_float: dict[str, str]
    """Every other linear layer, with the reason."""


def make_plan(model: PreTrainedModel, recipe: Recipe) -> Plan:
    causal_head(model)
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        raise ValueError(f"{type(model).__name__} is a mixture of experts, which cannot be quantized yet")
    every_block = find_blocks(model)
    if beyond := [index for index in recipe.blocks or () if index >= len(every_block)]:
        raise ValueError(f"blocks {beyond} do not exist: this model has blocks 0 to {len(every_block) - 1}")
    blocks = [name for index, name in enumerate(every_block) if recipe.blocks is None or index in recipe.blocks]
    layers = float_layers(model)
    for pattern in recipe.ignore:
        if not any(_matches(name, pattern) for name in layers):
            raise ValueError(f"ignore pattern {pattern!r} matches no linear layer; one is named {next(iter(layers))}")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    # Stock transformers reads Conv1D layers only when every quantized layer is one, with the same group size.
    kind = Conv1D if any(isinstance(layer, Conv1D) for layer in layers.values()) else nn.Linear
    check_activations(recipe, layers.values())

    def objection(name: str, layer: nn.Module) -> str | None:
        if not name.startswith(tuple(f"{block}." for block in every_block)):
            return "outside the blocks"
        if not name.startswith(tuple(f"{block}." for block in blocks)):
            return "its block was not chosen"
        if any(_matches(name, pattern) for pattern in recipe.ignore):
            return "ignored"
        if type(layer) is not kind:
            return f"it is a {type(layer).__name__}, not a plain {kind.__name__}"
        if uses[id(layer.weight)] > 1:
            return "its weight is shared"
        if _group_size(matrix(layer).shape[1], recipe) is None:
            return f"no group size divides its {matrix(layer).shape[1]} columns"
        return None

    left_in_float = {name: reason for name, layer in layers.items() if (reason := objection(name, layer))}
    widths = {name: matrix(layer).shape[1] for name, layer in layers.items() if name not in left_in_float}
    one_size = kind is Conv1D and recipe.group_size not in (-1, "tensor")
    schemes = {}
    for name, width in widths.items():
        if size := _group_size(math.gcd(*widths.values()) if one_size else width, recipe):
            schemes[name] = Scheme(recipe.bits, size, recipe.symmetric, per_tensor=recipe.group_size == "tensor")
    if not schemes:
        reasons = "; ".join(sorted(set(left_in_float.values()))) if not widths else "no group size divides them all"
        raise ValueError(f"no layer is left to quantize ({reasons})")
    return Plan(blocks, schemes, left_in_float)


def check_activations(recipe: Recipe, layers: Iterable[nn.Module]) -> None:
    if recipe.activation_bits and any(isinstance(layer, Conv1D) for layer in layers):
        raise ValueError("activation_bits cannot be used with Conv1D layers: stock transformers would ignore it")


def _group_size(columns: int, recipe: Recipe) -> int | None:
    """The size asked for if it fits, else a smaller one: a power of two if possible, which every runtime reads."""
    if isinstance(recipe.group_size, str) or recipe.group_size == -1:
        return columns
    if columns % recipe.group_size == 0:
        return recipe.group_size
    fitting = [size for size in range(16, recipe.group_size, 8) if columns % size == 0]
    return max(fitting, key=lambda size: (size.bit_count() == 1, size), default=None)


def _matches(name: str, pattern: str) -> bool:
    """A glob matches any run of whole dotted parts; a regular expression matches from the start."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), name) is not None
    except re.error as error:
        raise ValueError(f"ignore pattern {pattern!r} is not a regular expression: {error}") from None
