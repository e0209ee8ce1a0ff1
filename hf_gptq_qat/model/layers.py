"""Find blocks and linear layers, and swap layers for packed ones and back."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.nn.linear import PackedConv1D, PackedLayer, PackedLinear


def linear_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    return (
        (name, layer) for name, layer in module.named_modules(prefix=prefix) if isinstance(layer, nn.Linear | Conv1D)
    )


def float_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in linear_layers(model) if not isinstance(layer, PackedLayer)}


def packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, PackedLayer)}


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


def causal_head(model: PreTrainedModel) -> nn.Module:
    """The layer that makes the logits, if this is a causal language model."""
    head = model.get_output_embeddings()
    if head is None or model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"{type(model).__name__} is not a causal language model, the only kind supported")
    return head


def find_blocks(model: nn.Module) -> list[str]:
    """The names of the blocks: the members of the list of modules that holds the most linear weights."""
    sizes = {
        name: sum(_weights_in(layer) for _, layer in linear_layers(stack))
        for name, stack in model.named_modules()
        if isinstance(stack, nn.ModuleList)
    }
    if not any(sizes.values()):
        raise ValueError(f"{type(model).__name__} has no list of blocks with linear layers to quantize")
    largest = max(sizes, key=lambda name: sizes[name])
    return [f"{largest}.{index}" for index, _ in model.get_submodule(largest).named_children()]


def _weights_in(layer: nn.Module) -> int:
    return layer.in_features * layer.out_features if isinstance(layer, PackedLayer) else matrix(layer).numel()


def matrix(layer: nn.Module) -> Tensor:
    """A linear layer's weight as `[out, in]`."""
    weight = layer.get_parameter("weight").detach()
    return weight.T if isinstance(layer, Conv1D) else weight


def set_matrix(layer: nn.Module, weight: Tensor) -> None:
    layer.weight = nn.Parameter((weight.T if isinstance(layer, Conv1D) else weight).contiguous())


def pack_layer(model: nn.Module, name: str, weight: PackedWeight) -> PackedLayer:
    layer = model.get_submodule(name)
    packed = (PackedConv1D if is_transposed(layer) else PackedLinear)(weight, layer._parameters.get("bias"))
    model.set_submodule(name, packed.train(layer.training))
    return packed


def unpack_layers(model: nn.Module, names: Iterable[str], dtype: torch.dtype) -> None:
    """Put ordinary layers, with the same weights, in place of these packed ones."""
    layers = packed_layers(model)
    for name in names:
        packed = layers.pop(name)
        with torch.device("meta"):
            rows, columns = packed.out_features, packed.in_features
            layer = Conv1D(rows, columns) if packed.transposed else nn.Linear(columns, rows)
        set_matrix(layer, packed.values().to(dtype))
        layer.register_parameter("bias", packed.bias)
        model.set_submodule(name, layer.train(packed.training))
