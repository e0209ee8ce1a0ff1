"""Settle, from shapes alone, which layers are quantized and on what kind of grid."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_gptq_qat.core.grid import Scheme
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.layers import find_blocks, float_layers, initialization_reads, matrix, prefixes
from hf_gptq_qat.model.mixtures import check_experts, expert_layers, find_routers, projection_names
from hf_gptq_qat.model.tables import check_tables, table_names, table_scheme


@dataclass(frozen=True)
class Plan:
    blocks: list[str]
    """The names of the blocks that were chosen."""
    schemes: dict[str, Scheme]
    left_in_float: dict[str, str]
    """Every other linear layer, with the reason."""
    experts: dict[str, list[str]] = field(default_factory=dict)
    """The modules of fused experts to split first, with the names for their projections."""
    tables: dict[str, Scheme] = field(default_factory=dict)
    """The embedding and the head, if they are to be packed."""


def make_plan(model: PreTrainedModel, recipe: Recipe) -> Plan:
    every_block = find_blocks(model)
    check_experts(model, every_block)
    if beyond := [index for index in recipe.blocks or () if index >= len(every_block)]:
        raise ValueError(f"blocks {beyond} do not exist: this model has blocks 0 to {len(every_block) - 1}")
    blocks = [name for index, name in enumerate(every_block) if recipe.blocks is None or index in recipe.blocks]
    mixtures, routers = expert_layers(model), find_routers(model)
    in_experts = {name: layer for layers in mixtures.values() for name, layer in layers.items()}
    layers = float_layers(model) | in_experts
    for pattern in recipe.ignore:
        if not any(_matches(name, pattern) for name in layers):
            raise ValueError(f"ignore pattern {pattern!r} matches no linear layer; one is named {next(iter(layers))}")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    # Stock transformers reads Conv1D layers only when every quantized layer is one, with the same group size.
    kind = Conv1D if any(isinstance(layer, Conv1D) for layer in layers.values()) else nn.Linear
    inside, chosen = prefixes(every_block), prefixes(blocks)

    def objection(name: str, layer: nn.Module) -> str | None:
        if not name.startswith(inside):
            return "outside the blocks"
        if not name.startswith(chosen):
            return "its block was not chosen"
        if any(_matches(name, pattern) for pattern in recipe.ignore):
            return "ignored"
        if name in routers:
            return "it routes tokens to experts"
        if not (type(layer) is kind or (kind is nn.Linear and _acts_as_linear(layer))):
            return f"it is a {type(layer).__name__}, not a plain {kind.__name__}"
        if uses[id(layer.weight)] > 1:
            return "its weight is shared"
        if _group_size(matrix(layer).shape[1], recipe) is None:
            return f"no group size divides its {matrix(layer).shape[1]} columns"
        return None

    left_in_float = {name: reason for name, layer in layers.items() if (reason := objection(name, layer))}
    # Stock transformers reads a module of experts all packed or all in float.
    for name, members in mixtures.items():
        if reasons := [left_in_float.pop(member) for member in members if member in left_in_float]:
            left_in_float[name] = reasons[0]
            layers = {key: layer for key, layer in layers.items() if key not in members}
    sizes = {
        name: size
        for name, layer in layers.items()
        if name not in left_in_float and (size := _group_size(matrix(layer).shape[1], recipe))
    }
    if not sizes:
        counted = ", ".join(f"{count} {reason}" for reason, count in Counter(left_in_float.values()).items())
        raise ValueError(f"no layer is left to quantize ({counted})")
    alike = [name for name in sizes if kind is Conv1D or name in in_experts]
    sizes |= _one_size({name: matrix(layers[name]).shape[1] for name in alike}, recipe)
    for name in _odd_ones_out(model, {name: matrix(layers[name]) for name in sizes if name not in alike}, recipe):
        left_in_float[name] = "stock transformers reads this architecture with one group size only"
        del sizes[name]
    schemes = {
        name: Scheme(recipe.bits, size, recipe.symmetric or name in in_experts, recipe.group_size == "tensor")
        for name, size in sizes.items()
    }
    experts = {name: parts for name, parts in projection_names(model).items() if name not in left_in_float}
    check_activations(recipe, layers.values(), bool(experts))
    tables = _plan_tables(model, recipe, kind) if recipe.head_bits else {}
    left_in_float = {name: reason for name, reason in left_in_float.items() if name not in tables}
    return Plan(blocks, schemes, left_in_float, experts, tables)


def _plan_tables(model: PreTrainedModel, recipe: Recipe, kind: type) -> dict[str, Scheme]:
    check_tables(model, recipe)
    names = table_names(model)
    size = _group_size(math.gcd(*(matrix(model.get_submodule(name)).shape[1] for name in names)), recipe)
    if kind is Conv1D or size is None:
        raise ValueError("head_bits needs a model of Linear layers, whose width some group size divides")
    return dict.fromkeys(names, table_scheme(recipe, size))


def _one_size(widths: dict[str, int], recipe: Recipe) -> dict[str, int]:
    """Stock transformers reads all Conv1D layers by one scheme, and all experts by one."""
    if not widths or recipe.group_size in (-1, "tensor"):
        return {}
    if (common := _group_size(math.gcd(*widths.values()), recipe)) is None:
        raise ValueError(f"{next(iter(widths))} and the layers like it need one group size, and none divides them all")
    return dict.fromkeys(widths, common)


def _odd_ones_out(model: PreTrainedModel, weights: dict[str, Tensor], recipe: Recipe) -> list[str]:
    """The layers that need a smaller group, if they are few and would cost the checkpoint its stock loader."""
    if recipe.group_size in (-1, "tensor"):
        return []
    odd = [name for name, weight in weights.items() if weight.shape[1] % int(recipe.group_size)]
    few = 0 < sum(weights[name].numel() for name in odd) < sum(map(torch.numel, weights.values())) / 8
    return odd if few and initialization_reads(model, weights) else []


def _acts_as_linear(layer: nn.Module) -> bool:
    """Whether a subclass holds nothing more and computes the same, tried on a small stand-in."""
    if not isinstance(layer, nn.Linear) or layer.state_dict().keys() - {"weight", "bias"}:
        return False
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator, device="cpu") for shape in ((2, 3, 8), (4, 8), (4,)))
    stand_in = copy.copy(layer)
    stand_in._parameters = {"weight": weight, "bias": None if layer.bias is None else bias}  # type: ignore[dict-item]
    try:
        return torch.allclose(type(layer).forward(stand_in, x), F.linear(x, weight, stand_in.bias), atol=1e-5)
    except (RuntimeError, TypeError, ValueError):
        return False


def check_activations(recipe: Recipe, layers: Iterable[nn.Module], has_experts: bool) -> None:
    if recipe.activation_bits and has_experts:
        raise ValueError("activation_bits cannot be used with experts: stock transformers would ignore it")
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
