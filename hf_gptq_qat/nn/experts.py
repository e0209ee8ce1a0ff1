"""Run a mixture's experts as separate linear layers, where transformers holds each projection of all in one tensor.

The module stays, with its own gating function. It gains a child for each expert: `0.gate_proj`, `0.up_proj`, and so on.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, split or not."""
    return all(hasattr(module, trait) for trait in ("_apply_gate", "has_gate", "has_bias", "is_transposed"))


def is_split(module: nn.Module) -> bool:
    return "projections" in vars(module)


def separate(experts: Any, names: list[str]) -> list[nn.ModuleDict]:
    """Layers that are views of the fused tensors. `names` are for the gate, if there is one, then up and down."""
    first, second = _fused_names(experts)
    weights = [getattr(experts, name).detach() for name in (first, second)]
    weights = [weight.mT for weight in weights] if experts.is_transposed else weights
    weights = [*_halves(experts, weights[0]), weights[1]]
    biases: list[Any] = [[None] * len(weights[0])] * len(weights)
    if experts.has_bias:
        biases = [*_halves(experts, getattr(experts, f"{first}_bias")), getattr(experts, f"{second}_bias")]
    return [
        nn.ModuleDict(
            {
                name: _linear(weight[index], bias[index])
                for name, weight, bias in zip(names, weights, biases, strict=True)
            }
        )
        for index in range(len(weights[0]))
    ]


def split(experts: Any, names: list[str]) -> None:
    for index, expert in enumerate(separate(experts, names)):
        experts.add_module(str(index), expert.train(experts.training))
    for name in _fused_names(experts):
        delattr(experts, name)
        if experts.has_bias:
            delattr(experts, f"{name}_bias")
    experts.projections, experts.forward, experts._is_hf_initialized = names, partial(_forward, experts), True
    experts.member_count = len(members(experts))


def fuse(experts: Any) -> None:
    """Undo `split`. The layers must be in float."""
    every = members(experts)
    for part, suffix in (("weight", ""), ("bias", "_bias"))[: 1 + experts.has_bias]:
        *inner, down = (torch.stack([getattr(one[name], part) for one in every]) for name in experts.projections)
        for name, tensor in zip(_fused_names(experts), (_joined(experts, inner), down), strict=True):
            tensor = tensor.mT if experts.is_transposed and part == "weight" else tensor
            experts.register_parameter(name + suffix, nn.Parameter(tensor.detach().contiguous()))
    for index in range(len(every)):
        delattr(experts, str(index))
    del experts.projections, experts.forward, experts.member_count


def members(experts: nn.Module) -> list[Any]:
    return [child for name, child in experts.named_children() if name.isdigit()]


def activate(experts: Any, outputs: list[Tensor]) -> Tensor:
    """The input of the down projection, from the outputs of the others."""
    return experts._apply_gate(_joined(experts, outputs)) if experts.has_gate else experts.act_fn(outputs[0])


def _forward(experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x, chosen, shares = (*args, *kwargs.values())
    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, shares.dtype))
    # Sorted by expert, so that all but the products is done once. Some models route tokens to no expert.
    indices, slots = chosen.flatten().sort(stable=True)
    routed = (indices >= 0) & (indices < experts.member_count)
    indices, slots = indices[routed], slots[routed]
    if not len(slots):
        return total.to(x.dtype)
    used, counts = (part.tolist() for part in indices.unique_consecutive(return_counts=True))
    *inner, down = zip(*(experts._modules[str(index)].values() for index in used), strict=True)

    def project(layers: tuple[nn.Module, ...], rows: Tensor) -> Tensor:
        return torch.cat([layer(part) for layer, part in zip(layers, rows.split(counts), strict=True)])

    rows = x[tokens := slots // chosen.shape[1]]
    output = project(down, activate(experts, [project(layers, rows) for layers in inner]))
    if getattr(experts, "has_post_expert_norm", False):
        output = experts._apply_post_expert_norm(output, indices)
    return total.index_add_(0, tokens, (output * shares.flatten()[slots, None]).to(total.dtype)).to(x.dtype)


def _fused_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _halves(experts: Any, tensor: Tensor) -> tuple[Tensor, ...]:
    if not experts.has_gate:
        return (tensor,)
    return tensor.chunk(2, 1) if getattr(experts, "is_concatenated", True) else (tensor[:, ::2], tensor[:, 1::2])


def _joined(experts: Any, halves: list[Tensor]) -> Tensor:
    return torch.cat(halves, 1) if getattr(experts, "is_concatenated", True) else torch.stack(halves, 2).flatten(1, 2)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))
    return layer
