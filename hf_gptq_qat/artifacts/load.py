"""Make a model ready to receive a checkpoint of ours, having checked that the tensors match its config."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from hf_gptq_qat.artifacts.layout import from_stored, stored_as_is, to_stored
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.layers import matrix, pack_layer, packed_layers

SAFETENSORS_FLOATS = ("BF16", "F16", "F32", "F64")  # any will do, as loading casts them
SAFETENSORS_INTEGERS = {torch.int8: "I8", torch.int32: "I32", torch.int64: "I64"}


def place_empty_layers(
    model: PreTrainedModel, recipe: Recipe, group_sizes: dict[str, int], files: Sequence[str]
) -> None:
    """Swap in packed layers, still on the meta device, whose tensors have the shapes on disk."""
    headers, names = _headers(files), dict(model.named_modules())
    for saved_name, group_size in group_sizes.items():
        name = saved_name if saved_name in names else _other_name(saved_name, f"{model.base_model_prefix}.")
        weight = matrix(model.get_submodule(name))
        layer = pack_layer(model, name, PackedWeight.empty(weight, recipe.bits, group_size, recipe.symmetric))
        for part, tensor in to_stored(layer, recipe).items():
            _check(f"{saved_name}.{part}", tensor, headers)
            layer.register_parameter(part, nn.Parameter(tensor, requires_grad=False))
        if recipe.activation_bits:
            layer.round_inputs(scale := weight.new_empty(1))
            _check(f"{saved_name}.input_scale", scale, headers)
        # Some models initialize a layer's weight from its parent, and ours has none to set.
        parent = model.get_submodule(name.rpartition(".")[0])
        if not parent._parameters and not parent._buffers:
            parent._is_hf_initialized = True  # type: ignore[assignment]


def settle_layers(model: PreTrainedModel, recipe: Recipe) -> None:
    """After loading, bring the layers that are stored in another form to the one that the kernels read."""
    for layer in packed_layers(model).values():
        if not stored_as_is(layer, recipe):
            if layer.weight_packed.is_meta:
                raise ValueError("a checkpoint with Conv1D layers or one scale a layer cannot be offloaded")
            layer.hold(from_stored(layer, recipe))
        layer.edited = None  # a model's own initialization may have written to it
        # transformers makes every float tensor that it loads trainable, and no kernel trains scales.
        layer.weight_scale.requires_grad_(False)
        layer.round_inputs(layer.input_scale)


def _other_name(name: str, prefix: str) -> str:
    """A model with a head keeps its blocks under a prefix, and one from `AutoModel` does not."""
    return name.removeprefix(prefix) if name.startswith(prefix) else prefix + name


def _headers(files: Sequence[str]) -> dict[str, tuple[str, list[int]]]:
    headers: dict[str, tuple[str, list[int]]] = {}
    for file in files:
        if Path(file).suffix == ".safetensors":
            with safe_open(file, "pt") as shard:
                slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
                headers |= {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
    return headers


def _check(name: str, expected: torch.Tensor, headers: dict[str, tuple[str, list[int]]]) -> None:
    """transformers would only log these faults, and the kernels would then read memory that is not theirs."""
    if name not in headers:
        raise ValueError(f"the checkpoint is damaged: {name} is missing")
    dtype, shape = headers[name]
    if shape != list(expected.shape):
        raise ValueError(
            f"the checkpoint is damaged: {name} has shape {shape}, and its config needs {list(expected.shape)}"
        )
    accepted = SAFETENSORS_FLOATS if expected.is_floating_point() else (SAFETENSORS_INTEGERS[expected.dtype],)
    if dtype not in accepted:
        raise ValueError(f"the checkpoint is damaged: {name} has type {dtype}, and its config needs {expected.dtype}")
