"""Make a model ready to receive a checkpoint of ours, having checked that the tensors match its config."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from hf_gptq_qat.artifacts.layout import from_stored, stored_as_is, to_stored
from hf_gptq_qat.core.grid import Scheme
from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.model.layers import matrix, pack_layer, packed_layers, prefixes
from hf_gptq_qat.model.mixtures import split_experts
from hf_gptq_qat.model.tables import table_scheme, tie_tables

Headers = dict[str, tuple[str, list[int]]]

SAFETENSORS_FLOATS = ("BF16", "F16", "F32", "F64")  # any will do, as loading casts them
SAFETENSORS_INTEGERS = {torch.int8: "I8", torch.int32: "I32", torch.int64: "I64"}


def place_empty_layers(model: PreTrainedModel, recipe: Recipe, marker: dict[str, Any], files: Sequence[str]) -> None:
    """Swap in packed layers, still on the meta device, whose tensors have the shapes on disk."""
    headers, experts = read_headers(files), marker.get("experts", {})
    in_experts = prefixes(experts)
    split_experts(model, {_own_name(model, name): projections for name, projections in experts.items()})
    tables, has_head = marker.get("tables", ()), model.get_output_embeddings() is not None
    tied = bool(tables) and has_head and model.config.tie_word_embeddings
    for saved_name, group_size in marker["group_sizes"].items():
        is_head = saved_name in tables[1:]
        if is_head and not has_head:
            continue
        name, scheme = _own_name(model, saved_name), Scheme(recipe.bits, group_size, recipe.symmetric)
        scheme = table_scheme(recipe, group_size) if saved_name in tables else scheme
        weight, symmetric = matrix(model.get_submodule(name)), scheme.symmetric or saved_name.startswith(in_experts)
        layer = pack_layer(model, name, PackedWeight.empty(weight, scheme.bits, group_size, symmetric))
        for part, tensor in to_stored(layer, recipe).items():
            _check(f"{tables[0] if is_head and tied else saved_name}.{part}", tensor, headers)
            layer.register_parameter(part, nn.Parameter(tensor, requires_grad=False))
        if recipe.activation_bits:
            layer.round_inputs(scale := weight.new_empty(1))
            _check(f"{saved_name}.input_scale", scale, headers)
        # Some models initialize a layer's weight from its parent, and ours has none to set.
        parent = model.get_submodule(name.rpartition(".")[0])
        if not parent._parameters and not parent._buffers:
            parent._is_hf_initialized = True  # type: ignore[assignment]
    if tables and has_head:
        tie_tables(model, tied)
    _check_the_rest(model, headers)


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


def _check_the_rest(model: PreTrainedModel, headers: Headers) -> None:
    """Another class than the one that was saved may have a head of its own, which is rightly missing."""
    same_class = type(model).__name__ in (model.config.architectures or ())
    optional = [*(model._keys_to_ignore_on_save or ()), *(model._keys_to_ignore_on_load_missing or ())]
    tied = getattr(model, "all_tied_weights_keys", {})
    present = {tied.get(name, name) for name in headers}
    for name, tensor in model.state_dict().items():
        excused = tied.get(name, name) in present or any(re.search(pattern, name) for pattern in optional)
        if same_class and (name in headers or not excused):
            _check(name, tensor, headers)


def _own_name(model: PreTrainedModel, name: str) -> str:
    """A model with a head keeps its blocks under a prefix, and one from `AutoModel` does not."""
    prefix = f"{model.base_model_prefix}."
    for candidate in (name, name.removeprefix(prefix), prefix + name):
        with suppress(AttributeError):
            model.get_submodule(candidate)
            return candidate
    raise ValueError(f"the checkpoint has a layer {name}, and {type(model).__name__} has none")


def read_headers(files: Sequence[str]) -> Headers:
    headers: Headers = {}
    for file in files:
        if Path(file).suffix == ".safetensors":
            with safe_open(file, "pt") as shard:
                slices = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
                headers |= {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
    return headers


def _check(name: str, expected: torch.Tensor, headers: Headers) -> None:
    """transformers would only log these faults, and the kernels would then read memory that is not theirs."""
    if name not in headers:
        raise ValueError(f"the checkpoint is damaged: {name} is missing")
    dtype, shape = headers[name]
    if shape != list(expected.shape):
        raise ValueError(
            f"the checkpoint is damaged: {name} has shape {shape}, and its config needs {list(expected.shape)}"
        )
    accepted = (
        SAFETENSORS_FLOATS if expected.is_floating_point() else (SAFETENSORS_INTEGERS.get(expected.dtype, dtype),)
    )
    if dtype not in accepted:
        raise ValueError(f"the checkpoint is damaged: {name} has type {dtype}, and its config needs {expected.dtype}")
