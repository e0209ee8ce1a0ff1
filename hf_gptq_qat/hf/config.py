"""The config that users pass, the one that a quantized model carries, and the route from config.json to it."""

import copy
from dataclasses import dataclass, field
from typing import Any, Self

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_gptq_qat.artifacts.layout import MARKER, check_version
from hf_gptq_qat.core.recipe import Recipe

QUANT_METHOD = "hf_gptq_qat"


@register_quantization_config(QUANT_METHOD)
@dataclass(kw_only=True, repr=False)
class GptqQatConfig(Recipe, QuantizationConfigMixin):
    """Pass this to `from_pretrained` as `quantization_config`. docs/options.md describes every field.

    `dataset` and `eval_dataset` may each be a file, a folder, a Hub dataset id, a `Dataset`, strings, chats or a
    processor's output. With neither, the model samples its own text. `tokenizer` is the model's by default.
    Given `work_dir`, the same call goes on from where it was stopped. Under torchrun or `accelerate launch`, all
    processes must make this call and share its work, unless `distributed` is False.
    """

    dataset: Any = field(default=None, compare=False)
    eval_dataset: Any = field(default=None, compare=False)
    tokenizer: Any = field(default=None, compare=False)
    work_dir: Any = field(default=None, compare=False)
    distributed: bool = field(default=True, compare=False)
    quant_method: Any = QUANT_METHOD

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": QUANT_METHOD, **self.settings()}

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.settings().items())})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # transformers copies configs freely, and a dataset may be huge or a generator.
        return copy.copy(self)


@dataclass(kw_only=True, repr=False)
class CheckpointConfig(GptqQatConfig):
    """The config of a model that is already quantized. It is saved as a compressed-tensors config."""

    stored: dict[str, Any]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> Self:
        marker = config_dict[MARKER]
        check_version(marker["format_version"])
        # A later release may record more settings without changing how the weights are read.
        known = Recipe().settings()
        return cls(**{name: value for name, value in marker["recipe"].items() if name in known}, stored=config_dict)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)


class _CompressedTensorsRoute:
    """Sends our own checkpoints to our loader, and all others where they went before."""

    stock: Any = AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return (CheckpointConfig if MARKER in config_dict else cls.stock).from_dict(config_dict, *args, **kwargs)


AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"] = _CompressedTensorsRoute
