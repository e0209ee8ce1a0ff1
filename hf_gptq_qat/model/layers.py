"""Find blocks and linear layers, and swap layers for packed ones and back."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.model.tables import packed_tables
from hf_gptq_qat.nn.embedding import PackedEmbedding
from hf_gptq_qat.nn.linear import PackedConv1D, PackedLayer, PackedLinear


def linear_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    return (
        (name, layer) for name, layer in module.named_modules(prefix=prefix) if isinstance(layer, nn.Linear | Conv1D)
    )


def prefixes(modules: Iterable[str]) -> tuple[str, ...]:
    """What the names inside these modules start with."""
    return tuple(f"{name}." for name in modules)


def float_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in linear_layers(model) if not isinstance(layer, PackedLayer)}


def packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, PackedLayer)}


def block_layers(model: Any) -> dict[str, PackedLayer]:
    """The packed layers, less an embedding and head that were packed together: those never train."""
    tables = packed_tables(model)
    return {name: layer for name, layer in packed_layers(model).items() if name not in tables}


def edited_layers(model: nn.Module) -> dict[str, PackedLayer]:
    return {name: layer for name, layer in packed_layers(model).items() if layer.edited is not None}


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(module, "base_layer") for module in model.modules())


def put_layers(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    for name, layer in layers.items():
        model.set_submodule(name, layer)


def is_transposed(layer: nn.Module) -> bool:
    """Whether its weight is `[in, out]`."""
    return isinstance(layer, Conv1D) or getattr(layer, "transposed", None) is True


def find_blocks(model: Any) -> list[str]:
    """The names of the blocks: the members of the list of modules with the most linear weights, and of any like it.

    An encoder-decoder has one on each side. Of a model that also sees or hears, only the language tower counts.
    """
    towers = [model]
    if model.config.is_encoder_decoder:
        towers = [model.get_encoder(), model.get_decoder()]
    elif model.config.get_text_config() is not model.config:
        towers = [model.get_decoder()]
    names, blocks = {module: name for name, module in model.named_modules()}, list[str]()
    for tower in towers:
        sizes = {stack: _weights_in(stack) for stack in tower.modules() if isinstance(stack, nn.ModuleList)}
        if any(sizes.values()):
            largest = max(sizes, key=lambda stack: sizes[stack])
            for stack in (stack for stack in sizes if sizes[stack] and type(stack[0]) is type(largest[0])):
                blocks += [f"{names[stack]}.{index}" for index, _ in stack.named_children()]
    if not blocks:
        raise ValueError(f"{type(model).__name__} has no list of blocks with linear layers to quantize")
    return list(dict.fromkeys(blocks))


def _weights_in(stack: nn.Module) -> int:
    return sum(
        layer.in_features * layer.out_features if isinstance(layer, PackedLayer) else matrix(layer).numel()
        for _, layer in linear_layers(stack)
    )


def matrix(layer: nn.Module) -> Tensor:
    """A linear layer's weight as `[out, in]`."""
    weight = layer.get_parameter("weight").detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def set_matrix(layer: nn.Module, weight: Tensor) -> None:
    layer.weight = nn.Parameter((weight.T if isinstance(layer, Conv1D) else weight).contiguous())


def pack_layer(model: nn.Module, name: str, weight: PackedWeight) -> PackedLayer:
    layer = model.get_submodule(name)
    packed: PackedLayer
    if isinstance(layer, nn.Embedding):
        packed = PackedEmbedding(weight, layer)
    else:
        packed = (PackedConv1D if is_transposed(layer) else PackedLinear)(weight, layer._parameters.get("bias"))
    model.set_submodule(name, packed.train(layer.training))
    return packed


def unpack_layers(model: nn.Module, names: Iterable[str], dtype: torch.dtype) -> None:
    """Put ordinary layers, with the same weights, in place of these packed ones."""
    layers = packed_layers(model)
    for name in names:
        packed = layers.pop(name)
        if isinstance(packed, PackedEmbedding):
            layer = packed.hollow[0].to_empty(device=packed.weight_packed.device)
            for buffer in layer.buffers():  # its scale, which was not there to be loaded
                buffer.fill_(packed.factor)
        else:
            with torch.device("meta"):
                rows, columns = packed.out_features, packed.in_features
                layer = Conv1D(rows, columns) if packed.transposed else nn.Linear(columns, rows)
            layer.register_parameter("bias", packed.bias)
        set_matrix(layer, packed.values().to(dtype))
        model.set_submodule(name, layer.train(packed.training))


def initialization_reads(model: Any, names: Iterable[str]) -> bool:
    """Whether it reads the weight of any of these layers. Stock transformers runs it when a packed layer has none."""
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config))
        for name in names:
            del skeleton.get_submodule(name).weight
        try:
            skeleton.initialize_weights()
        except AttributeError:
            return True
    return False
