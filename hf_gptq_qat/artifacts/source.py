"""Look at the float checkpoint's own files, for what loading them would not tell."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import CONFIG_NAME

from hf_gptq_qat.artifacts.load import read_headers

RECOMPUTED = (".inv_freq", ".position_ids", ".attn.bias", ".attention.bias", ".masked_bias")  # old files saved these


def require_float(config: dict[str, Any], name: str = "this model") -> None:
    """transformers loads the weights of a method that it does not know as random numbers."""
    if config.get("quantization_config"):
        raise ValueError(f"{name} is already quantized; start from its float original")


def stored_config(folder: Path) -> dict[str, Any]:
    """As it was before `from_pretrained` put our own `quantization_config` in."""
    file = folder / CONFIG_NAME
    return json.loads(file.read_bytes()) if file.is_file() else {}


def unloaded_tensors(model: Any, files: Sequence[str]) -> list[str]:
    """Those that this class has no place for, such as extra prediction heads."""
    rules, places = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    return [
        name
        for name in read_headers(files)
        if name not in places
        and not name.endswith(RECOMPUTED)
        and rename_source_key(name, renamings, converters, model.base_model_prefix, places)[0] not in places
    ]
