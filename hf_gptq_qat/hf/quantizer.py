"""The `HfQuantizer`: quantizes a float model once it is loaded, or loads a checkpoint of ours packed."""

import json
import os
import warnings
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from hf_gptq_qat.artifacts.layout import stock_config, stored_state
from hf_gptq_qat.artifacts.load import place_empty_layers, settle_layers
from hf_gptq_qat.artifacts.manifest import METADATA_KEY, build_manifest, read_embedded, weight_bytes
from hf_gptq_qat.artifacts.save import save_checkpoint
from hf_gptq_qat.data.origin import Origin, load_tokenizer
from hf_gptq_qat.hf.config import QUANT_METHOD, CheckpointConfig
from hf_gptq_qat.model.layers import unpack_layers
from hf_gptq_qat.model.plan import make_plan
from hf_gptq_qat.pipeline import quantize


class QualityGateWarning(UserWarning):
    """The quantized model's NLL is more than `max_nll_ratio` times the float model's."""


@register_quantizer(QUANT_METHOD)
class GptqQatQuantizer(HfQuantizer):
    quantization_config: Any

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config, files = self.quantization_config, kwargs.get("checkpoint_files")
        if not files:
            raise ValueError("hf_gptq_qat needs a model folder or a Hub id, not a state_dict")
        self.first_file = Path(files[0])
        self.origin = Origin(self.first_file.absolute().parent)
        if self.pre_quantized:
            place_empty_layers(model, config, config.group_sizes, files)
        else:
            make_plan(model, replace(config))  # to fail before any weight is read; `replace` checks the fields again

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.pre_quantized:
            settle_layers(model, self.quantization_config)
            model.quantization_manifest = read_embedded(self.first_file, self.quantization_config)
        else:
            self._quantize(model)
        # Made afresh for a loaded model too, whose class may name its layers otherwise than the one that was saved.
        self.quantization_config = CheckpointConfig.from_dict(stock_config(model, self.quantization_config))
        model.config.quantization_config = self.quantization_config
        # No hook is told where a model is saved, so the method itself is replaced, on this instance alone.
        model.save_pretrained = partial(save_checkpoint, model)
        return model

    def _quantize(self, model: Any) -> None:
        if len({parameter.device for parameter in model.parameters()}) > 1 or model.device.type == "meta":
            raise ValueError(
                "quantizing needs the whole model on one device: pass a device_map such as 'cpu' or 'cuda:0'"
            )
        config, float_bytes = self.quantization_config, weight_bytes(model)
        outcome = quantize(model, self.tokenizer, config, config.dataset, config.eval_dataset)
        model.quantization_manifest = build_manifest(model, self.origin.identity(), float_bytes, config, outcome)
        decision = model.quantization_manifest["decision"]
        if not decision["passed"]:
            warnings.warn(f"the quantized model failed its quality gate: {decision['reason']}", QualityGateWarning, 2)

    @cached_property
    def tokenizer(self) -> Any:
        given = self.quantization_config.tokenizer
        if given is None:
            return self.origin.tokenizer()
        tokenizer = load_tokenizer(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
        if tokenizer is None:
            raise ValueError(f"no tokenizer could be loaded from {given}")
        return tokenizer

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        return stored_state(model, self.quantization_config), {METADATA_KEY: json.dumps(model.quantization_manifest)}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving turns config.dtype into a string
        unpack_layers(model, dtype)
        del model.save_pretrained, model.quantization_manifest
        return model if model.dtype == dtype else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False
