"""Quantize a model that accelerate has offloaded, with only the blocks being solved on the device."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from transformers.core_model_loading import build_glob_alternation

from hf_gptq_qat.model.heap import release_free_memory
from hf_gptq_qat.model.layers import find_blocks
from hf_gptq_qat.model.spill import Spill


def is_offloaded(model: nn.Module) -> bool:
    return any(getattr(hook, "offload", False) for module in model.modules() for hook in _hooks(module))


def plan_dtypes(skeleton: Any) -> None:
    """A 16-bit model may keep some weights in float32, which transformers forgets for those that it leaves on disk."""
    for pattern, dtype in skeleton._get_dtype_plan(skeleton.dtype).items():
        matches = build_glob_alternation([pattern])[0].search
        for name, parameter in skeleton.named_parameters():
            if matches(name) and parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)


class _WholeBlock(ModelHook):
    """accelerate reads a layer's weights for its own call alone, and some blocks use them outside it."""

    def init_hook(self, block: nn.Module) -> nn.Module:
        inner = [module for module in block.modules() if module is not block]
        self.readers = [(hook, one) for one in inner for hook in _hooks(one) if getattr(hook, "offload", False)]
        return block

    def pre_forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for hook, module in self.readers:
            hook.pre_forward(module)
            hook.offload = False
        return args, kwargs

    def post_forward(self, block: nn.Module, output: Any) -> Any:
        for hook, module in self.readers:
            hook.offload = True
            hook.post_forward(module, None)
        return output


def fetch_all_but_blocks(model: Any) -> None:
    """The embedding and the head are needed throughout. Blocks are read by accelerate at each call, until fetched."""
    blocks = [model.get_submodule(name) for name in find_blocks(model)]
    inside = {module for block in blocks for module in block.modules()}
    fetch(module for module in model.modules() if module not in inside)
    for block in filter(is_offloaded, blocks):
        add_hook_to_module(block, _WholeBlock(), append=True)
    for name, source in model.all_tied_weights_keys.items():  # each has been read on its own
        owner, _, part = name.rpartition(".")
        first, second = model.get_parameter(name), model.get_parameter(source)
        if not (first.is_meta or second.is_meta) and torch.equal(first, second):
            model.get_submodule(owner).register_parameter(part, second)


def fetch(modules: Iterable[nn.Module]) -> None:
    """Put their weights on the device, and take accelerate's hooks off."""
    for module in list(modules):
        for hook in _hooks(module):
            hook.pre_forward(module)
            hook.offload = False  # or removing it would put them back
        remove_hook_from_module(module)
        # That leaves it holding its own method, a cycle that would keep its weights until a garbage collection.
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward


def park(block: nn.Module, folder: Path, device: torch.device) -> None:
    """Move a finished block out of memory. A CPU reads it where it is, and a GPU gets a copy for each call."""
    Spill(folder).store(block.parameters())
    if device.type != "cpu" and "shuttle" not in vars(block):
        parked: dict[Any, torch.Tensor] = {}

        def enter(*_: Any) -> None:
            for parameter in block.parameters():
                parked[parameter], parameter.data = parameter.data, parameter.data.to(device)

        def leave(*_: Any) -> None:
            for parameter in block.parameters():
                parameter.data = parked.pop(parameter)

        vars(block)["shuttle"] = block.register_forward_pre_hook(enter), block.register_forward_hook(leave)
    release_free_memory()


def gather(model: Any, device: torch.device) -> None:
    """Leave the model whole on one device: the one that it ran on if it fits there, else the CPU."""
    for module in model.modules():
        for handle in vars(module).pop("shuttle", ()):
            handle.remove()
        for hook in _hooks(module):
            hook.execution_device = torch.device("cpu")
    fetch(model.modules())
    vars(model).pop("hf_device_map", None)
    if device.type != "cpu":
        away = sum(parameter.nbytes for parameter in model.parameters() if parameter.is_cpu)
        model.to(device if device.type == "cuda" and 1.2 * away < torch.cuda.mem_get_info(device)[0] else "cpu")


def _hooks(module: nn.Module) -> Any:
    hook = getattr(module, "_hf_hook", None)
    return () if hook is None else getattr(hook, "hooks", [hook])
