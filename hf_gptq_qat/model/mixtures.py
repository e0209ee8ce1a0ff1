"""Find a mixture's experts and routers, and the names under which stock transformers looks for each expert."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_gptq_qat.model.layers import prefixes
from hf_gptq_qat.nn.experts import is_experts, is_split, separate, split

USUAL_NAMES = ["gate_proj", "up_proj", "down_proj"]


def find_experts(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_experts(module)}


def split_modules(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_split(module)}


def check_experts(model: nn.Module, blocks: list[str]) -> None:
    """Experts of any other make would stay in float, or get other tokens in the two streams."""
    for name, module in model.named_modules():
        own_make = re.search(r"(?<!Shared)(Experts|ExpertGLU)$", type(module).__name__) and not is_experts(module)
        if own_make and name.startswith(prefixes(blocks)):
            raise ValueError(f"{type(module).__name__} does not follow transformers' interface for experts")


def stock_names(model: PreTrainedModel, experts: Any) -> list[str] | None:
    """Those in the rules by which the stock loader fuses separate experts. Some models have no such rules."""
    names = {}
    for rule in get_model_conversion_mapping(model, add_legacy=False):
        target = re.search(r"experts\W+(\w+)\W*$", rule.target_patterns[0])
        sources = [re.search(r"experts\W+(\w+)\W+weight\W*$", one) for one in rule.source_patterns if "*" in one]
        if target and sources and all(sources):
            names[target[1]] = [source[1] for source in sources if source]
    found = names.get("gate_up_proj" if experts.has_gate else "up_proj", []) + names.get("down_proj", [])
    return found if len(found) == 2 + experts.has_gate and not (experts.has_bias or experts.is_transposed) else None


def expert_layers(model: PreTrainedModel) -> dict[str, dict[str, nn.Module]]:
    """For each module of fused experts, the layers that `split_experts` would give it."""
    return {
        name: {
            f"{name}.{index}.{part}": layer
            for index, expert in enumerate(separate(model.get_submodule(name), names))
            for part, layer in expert.items()
        }
        for name, names in projection_names(model).items()
    }


def projection_names(model: PreTrainedModel) -> dict[str, list[str]]:
    fused = {name: module for name, module in find_experts(model).items() if not is_split(module)}
    kinds = {type(module): module for module in fused.values()}
    names = {kind: stock_names(model, one) or USUAL_NAMES[not one.has_gate :] for kind, one in kinds.items()}
    return {name: names[type(module)] for name, module in fused.items()}


def split_experts(model: nn.Module, names: dict[str, list[str]]) -> None:
    for name, projections in names.items():
        split(model.get_submodule(name), projections)


def find_routers(model: nn.Module) -> set[str]:
    """The linear layers beside experts that choose among them, or that gate a shared one."""
    routers = set()
    for name in find_experts(model):
        parent = name.rpartition(".")[0]
        for inner, layer in model.get_submodule(parent).named_modules():
            if isinstance(layer, nn.Linear) and re.search(r"(\b|_)gate\b|rout", inner):
                routers.add(f"{parent}.{inner}")
    return routers
