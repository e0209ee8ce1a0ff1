"""Merge adapters into a packed model, and pack it again."""

import time
from dataclasses import replace
from typing import Any

from hf_gptq_qat.artifacts.manifest import build_manifest
from hf_gptq_qat.data.splits import make_splits
from hf_gptq_qat.evaluation import inference
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.hf.quantizer import warn_if_failed
from hf_gptq_qat.model.checks import check_model
from hf_gptq_qat.model.layers import edited_layers, find_blocks, has_adapters, packed_layers, prefixes, unpack_layers
from hf_gptq_qat.model.mixtures import split_modules
from hf_gptq_qat.model.plan import Plan
from hf_gptq_qat.model.tables import packed_tables
from hf_gptq_qat.pipeline import quantize


def merge(wrapped: Any, settings: dict[str, Any]) -> Any:
    """A small change would round straight back, so GPTQ solves the changed layers again. The rest keep their codes."""
    model = wrapped.get_base_model() if hasattr(wrapped, "get_base_model") else wrapped
    if not hasattr(model, "peft_config") and not edited_layers(model):
        return model
    tables = [model.get_submodule(name) for name in packed_tables(model)]
    if any(has_adapters(table) or edited_layers(table) for table in tables):
        raise ValueError("an adapter on a packed embedding or head cannot be merged: quantize without head_bits")
    started, quantizer, earlier = time.perf_counter(), model.hf_quantizer, model.quantization_manifest
    config = GptqQatConfig(**quantizer.quantization_config.settings() | {"method": "gptq"} | settings)
    quantizer.use_tokenizer(config.tokenizer)
    with inference(model):
        check_model(model)
        splits = make_splits(model, quantizer.tokenizer, config, config.dataset, config.eval_dataset)
        if wrapped is not model:
            wrapped.merge_and_unload(safe_merge=True)
        elif hasattr(model, "peft_config"):
            _merge_added_adapters(model)
        schemes = {name: layer.scheme(config) for name, layer in _to_solve(model).items()}
        unpack_layers(model, schemes, model.dtype)
        plan = Plan(find_blocks(model), schemes, earlier.get("left_in_float", {}))
        outcome = quantize(model, plan, config, splits)
    outcome = replace(outcome, layers=earlier.get("layers", {}) | outcome.layers)
    manifest = build_manifest(model, earlier, config, outcome, time.perf_counter() - started)
    quantizer.adopt(model, config, manifest | {"fine_tuning": "adapter"})
    warn_if_failed(manifest)
    return model


def _to_solve(model: Any) -> dict[str, Any]:
    """The experts of a block are solved together, even those that training never reached."""
    edited = edited_layers(model)
    mixtures = prefixes(name for name in split_modules(model) if any(one.startswith(f"{name}.") for one in edited))
    return {name: layer for name, layer in packed_layers(model).items() if name in edited or name.startswith(mixtures)}


def _merge_added_adapters(model: Any) -> None:
    """After transformers' own `add_adapter`, there is no PEFT model to do it."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "unload_and_optionally_merge_module"):
            plain = module.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
            model.set_submodule(name, plain)
        elif hasattr(module, "base_layer"):
            module.merge(safe_merge=True)
            model.set_submodule(name, module.get_base_layer())
    del model.peft_config
    model._hf_peft_config_loaded = False
