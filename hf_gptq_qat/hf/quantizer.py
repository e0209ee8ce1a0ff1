"""The `HfQuantizer`: quantizes a float model once it is loaded, or loads a checkpoint of ours packed."""

import inspect
import json
import os
import time
import warnings
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from hf_gptq_qat.artifacts.layout import MARKER, stock_config, stored_state
from hf_gptq_qat.artifacts.load import place_empty_layers, settle_layers
from hf_gptq_qat.artifacts.manifest import METADATA_KEY, Manifest, build_manifest, read_embedded
from hf_gptq_qat.artifacts.runtimes import fusion_objection
from hf_gptq_qat.artifacts.save import push_checkpoint, save_checkpoint
from hf_gptq_qat.artifacts.source import require_float, stored_config, unloaded_tensors
from hf_gptq_qat.artifacts.stock import must_expand
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.origin import Origin, load_tokenizer
from hf_gptq_qat.data.sources import MEDIA
from hf_gptq_qat.hf.attention import route_attention
from hf_gptq_qat.hf.config import QUANT_METHOD, CheckpointConfig, GptqQatConfig
from hf_gptq_qat.hf.run import run
from hf_gptq_qat.model.layers import packed_layers, unpack_layers
from hf_gptq_qat.model.mixtures import split_modules
from hf_gptq_qat.model.offload import plan_dtypes
from hf_gptq_qat.model.plan import make_plan
from hf_gptq_qat.model.tables import is_tied, packed_tables, tie_tables
from hf_gptq_qat.nn.experts import fuse
from hf_gptq_qat.preflight import check_sources, shares_of_memory
from hf_gptq_qat.workspace import Workspace


class QualityGateWarning(UserWarning):
    """The quantized model's NLL is more than `max_nll_ratio` times the float model's."""


def warn_if_failed(manifest: Manifest) -> None:
    decision = manifest["decision"]
    if decision["verdict"] == "fail":
        warnings.warn(f"the quantized model failed its quality gate: {decision['reason']}", QualityGateWarning, 3)


@register_quantizer(QUANT_METHOD)
class GptqQatQuantizer(HfQuantizer):
    quantization_config: Any
    trusts_remote_code = False
    limit: int | None = None
    workspace = Workspace()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config, files = self.quantization_config, kwargs.get("checkpoint_files")
        if not files:
            raise ValueError("hf_gptq_qat needs a model folder or a Hub id, not a state_dict")
        self.files, self.first_file = files, Path(files[0])
        self.origin = Origin(self.first_file.absolute().parent)
        self._look_at(model)
        plan_dtypes(model)
        if self.pre_quantized:
            place_empty_layers(model, config, config.stored[MARKER], files)
            return
        # All that can fail before any weight is read.
        require_float(stored_config(self.origin.folder))
        make_plan(model, replace(config))  # `replace` checks the fields again
        self.placement = partial(shares_of_memory, model, config)
        self.use_tokenizer(config.tokenizer)
        with torch.device("cpu"):  # transformers has made meta the default
            check_sources(model, self.tokenizer, config, config.dataset, config.eval_dataset)
        self.unloaded = unloaded_tensors(model, files)

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """With `device_map="auto"`: transformers would fill every device with weights, and leave no room to work."""
        if self.pre_quantized:
            return max_memory
        self.limit, shares = vars(self).pop("placement")(max_memory)
        return shares

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        config = self.quantization_config
        if self.pre_quantized:
            settle_layers(model, config)
            self.adopt(model, config, read_embedded(self.first_file, config, model))
            return model
        started = time.perf_counter()
        vars(self).pop("placement", None)
        outcome, self.workspace = run(model, self.tokenizer, config, self.files, self.limit)
        manifest = build_manifest(model, self.origin, config, outcome, time.perf_counter() - started)
        named = {"run": self.workspace.journal.name} if self.workspace.journal else {}
        self.adopt(model, config, manifest | {"unloaded_tensors": self.unloaded} | named)
        if self.unloaded:
            some = f"{len(self.unloaded)} of the source's tensors, such as {self.unloaded[0]}"
            warnings.warn(f"{type(model).__name__} does not load {some}, so they are not saved", stacklevel=1)
        if reason := fusion_objection(model):
            warnings.warn(f"a runtime such as vLLM will refuse this model: {reason}", stacklevel=1)
        warn_if_failed(manifest)
        return model

    @classmethod
    def for_model(cls, model: Any, config: GptqQatConfig, origin: Origin | None = None) -> Self:
        """For a model that was loaded without us."""
        quantizer = cls(config, pre_quantized=False)
        quantizer.origin = origin or Origin.of(model.name_or_path)
        quantizer._look_at(model)
        return quantizer

    def _look_at(self, model: Any) -> None:
        # The user has allowed remote code if, and only if, it is running.
        self.trusts_remote_code = type(model).__module__.startswith("transformers_modules.")
        self.reads_media = not MEDIA.keys().isdisjoint(inspect.signature(model.forward).parameters)

    def adopt(self, model: Any, recipe: Recipe, manifest: Manifest) -> None:
        """Make `model`, whose layers are packed, one of ours."""
        # Made afresh for a loaded model too, whose class may name its layers otherwise than the one that was saved.
        expand = "dequantize" in recipe.stored if isinstance(recipe, CheckpointConfig) else must_expand(model, recipe)
        self.quantization_config = CheckpointConfig.from_dict(stock_config(model, recipe, expand))
        model.config.quantization_config = self.quantization_config
        model.hf_quantizer, model.is_quantized, model.quantization_method = self, True, QUANT_METHOD
        model.quantization_manifest = manifest
        route_attention()
        # No hook is told where a model is saved, so the methods themselves are replaced, on this instance alone.
        model.save_pretrained, model.push_to_hub = partial(save_checkpoint, model), partial(push_checkpoint, model)

    def remove_quantization_config(self, model: Any) -> None:
        """Undo `adopt`."""
        super().remove_quantization_config(model)
        del model.save_pretrained, model.push_to_hub, model.quantization_manifest

    @cached_property
    def tokenizer(self) -> Any:
        return self.origin.tokenizer(self.trusts_remote_code)

    @cached_property
    def processor_files(self) -> dict[str, bytes]:
        return self.origin.processor_files() if self.reads_media else {}

    def use_tokenizer(self, given: Any) -> None:
        """A tokenizer, its folder or its Hub id, in place of the model's own. None changes nothing."""
        if given is not None:
            tokenizer = load_tokenizer(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
            if tokenizer is None:
                raise ValueError(f"no tokenizer could be loaded from {given}")
            self.tokenizer = tokenizer

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        return stored_state(model, self.quantization_config), {METADATA_KEY: json.dumps(model.quantization_manifest)}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving turns config.dtype into a string
        tied = bool(packed_tables(model)) and is_tied(model)
        unpack_layers(model, packed_layers(model), dtype)
        if tied:
            tie_tables(model, tied)
        for experts in split_modules(model).values():
            fuse(experts)
        return model if model.dtype == dtype else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Through adapters. `prepare_qat` hands back a model with no quantizer, which needs no leave to train."""
        return True
