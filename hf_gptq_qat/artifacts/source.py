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


def require_float(folder: Path) -> None:
    """transformers loads the weights of a method that it does not know as random numbers."""
    config = folder / CONFIG_NAME
    if config.is_file() and json.loads(config.read_bytes()).get("quantization_config"):
        raise ValueError("this model is already quantized; start from its float original")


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
