"""Watch one short forward pass to learn the order of the layers and how they are wired."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_gptq_qat.model.layers import linear_layers, prefixes
from hf_gptq_qat.model.mixtures import find_experts
from hf_gptq_qat.model.plan import Plan
from hf_gptq_qat.model.task import Batch, run


@dataclass(frozen=True)
class Wiring:
    sets: list[list[str]]
    """The planned layers that ran, in order, grouped where they read the same tensor. Experts go by their module."""
    writers: set[str]
    """The layers whose output is added, unchanged, to the residual stream."""


def hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The residual stream among a block's arguments."""
    return kwargs["hidden_states"] if "hidden_states" in kwargs else arguments(args, kwargs)[0]


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return (*args, *kwargs.values())


def trace(model: nn.Module, plan: Plan, batch: Batch) -> Wiring:
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    writers: set[str] = set()
    entering: list[Tensor] = []

    mixtures = find_experts(model)
    in_experts = prefixes(mixtures)
    planned = plan.schemes.keys() | (mixtures.keys() & {name.rsplit(".", 2)[0] for name in plan.schemes})

    def after_layer(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if name in planned:
            inputs.setdefault(name, arguments(args, kwargs)[0])
        if isinstance(output, Tensor):
            outputs[name] = output.clone()

    def before_block(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        entering.append(hidden_states(args, kwargs).clone())

    def after_block(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        writers.update(_writers(entering.pop(), output if isinstance(output, Tensor) else output[0], outputs))
        outputs.clear()

    with ExitStack() as hooks:
        for block_name in plan.blocks:
            block = model.get_submodule(block_name)
            hooks.enter_context(block.register_forward_pre_hook(before_block, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(after_block))
            own_experts = {name: module for name, module in mixtures.items() if name.startswith(f"{block_name}.")}
            for name, layer in (*linear_layers(block, block_name), *own_experts.items()):
                if not name.startswith(in_experts):
                    hooks.enter_context(layer.register_forward_hook(partial(after_layer, name), with_kwargs=True))
        run(model, batch)

    sets: list[list[str]] = []
    for name, x in inputs.items():
        if sets and x is inputs[sets[-1][0]] and not (writers | mixtures.keys()) & {name, sets[-1][0]}:
            sets[-1].append(name)
        else:
            sets.append([name])
    return Wiring(sets, writers)


def _writers(before: Tensor, after: Tensor, outputs: dict[str, Tensor]) -> list[str]:
    """The layers whose outputs add up to what a block adds to the stream; none behind a norm or a multiplier."""
    if before.shape != after.shape:
        return []
    before, after = before.flatten(0, -2), after.flatten(0, -2)  # a mixture's layers see the tokens as one list
    outputs = {name: output.flatten(0, -2) for name, output in outputs.items()}
    names = [name for name, output in outputs.items() if output.shape == before.shape]
    if not names:
        return []
    size = after.float().norm(dim=-1, keepdim=True).clamp(min=1e-12)  # a few tokens are thousands of times the rest
    added = ((after.float() - before.float()) / size).flatten().cpu().double()
    parts = torch.stack([(outputs[name].float() / size).flatten() for name in names], 1).cpu().double()
    if not (added.isfinite().all() and parts.isfinite().all()):
        return []
    chosen = (torch.linalg.lstsq(parts, added[:, None]).solution[:, 0] - 1).abs() < 0.1
    explained = (parts[:, chosen].sum(1) - added).norm() < 0.1 * added.norm()
    return [name for name, is_writer in zip(names, chosen, strict=True) if explained and is_writer]
