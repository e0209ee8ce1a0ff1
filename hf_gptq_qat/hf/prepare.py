"""`prepare_qat`: hand the user a model that trains on its grid."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hf_gptq_qat.artifacts.manifest import Manifest
from hf_gptq_qat.artifacts.save import save_in_training
from hf_gptq_qat.core.grid import range_grid
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.hf.quantizer import GptqQatQuantizer
from hf_gptq_qat.model.checks import require_loaded
from hf_gptq_qat.model.layers import block_layers, has_adapters, matrix, packed_layers
from hf_gptq_qat.model.mixtures import split_experts, split_modules
from hf_gptq_qat.model.plan import check_activations, make_plan
from hf_gptq_qat.model.trainable import make_trainable, qat_layers

GRID_FIELDS = ("bits", "group_size", "symmetric", "head_bits", "blocks", "ignore")


@dataclass(frozen=True)
class Start:
    """What `convert` needs to know of a model as it was before training."""

    quantizer: GptqQatQuantizer
    config: GptqQatConfig
    left_in_float: dict[str, str]
    manifest: Manifest | None


def prepare_qat(model: Any, config: GptqQatConfig | None = None) -> Any:
    """Swap, in place, the layers to be quantized for ones with float32 masters and learnable scales.

    A float model starts from round-to-nearest on the grid that `config` describes. A quantized one starts from its
    own codes. Train the result in any way, then call `convert`.
    """
    require_loaded(model)
    if qat_layers(model):
        raise ValueError("this model has already been prepared")
    if has_adapters(model):
        raise ValueError("this model has adapters: merge them first")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("an offloaded model cannot be trained: load it without offloading")
    if getattr(model, "is_quantized", False) and not packed_layers(model):
        raise ValueError("this model was quantized by another tool; start from its float original")
    model.qat_start = (_from_packed if packed_layers(model) else _from_float)(model, config or GptqQatConfig())
    model.save_pretrained = partial(save_in_training, model)
    return model


def _from_float(model: Any, config: GptqQatConfig) -> Start:
    config = replace(config)  # it checks the fields again
    if config.head_bits:
        raise ValueError("the embedding and head do not train: quantize with head_bits first, then call prepare_qat")
    plan = make_plan(model, config)
    split_experts(model, plan.experts)
    for name, scheme in plan.schemes.items():
        weight = matrix(model.get_submodule(name))
        make_trainable(model, name, weight, range_grid(weight, scheme, weight.dtype), scheme, config)
    return Start(GptqQatQuantizer.for_model(model, config), config, plan.left_in_float, None)


def _from_packed(model: Any, given: GptqQatConfig) -> Start:
    quantizer, manifest, layers = model.hf_quantizer, model.quantization_manifest, block_layers(model)
    own, defaults = quantizer.quantization_config.settings(), Recipe().settings()
    changes = {name: value for name, value in given.settings().items() if value != defaults[name]}
    for name in GRID_FIELDS:
        if changes.get(name, own[name]) != own[name]:
            raise ValueError(f"this model is quantized with {name}={own[name]!r}, and training cannot change that")
    config = replace(given, **own | changes)
    if config.head_bits and config.activation_bits:
        raise ValueError("head_bits cannot be used with activation_bits")
    check_activations(config, layers.values(), bool(split_modules(model)))
    for name, layer in layers.items():
        make_trainable(model, name, layer.values(), layer.packed.unpack().grid, layer.scheme(config), config)
    # To transformers it is now an ordinary float model, which `Trainer` saves and resumes as any other.
    quantizer.remove_quantization_config(model)
    return Start(quantizer, config, manifest.get("left_in_float", {}), manifest)
