"""Tell whether earlier work is this run's, and take over the result of a run that was stopped after saving."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import CONFIG_NAME

from hf_gptq_qat import crew
from hf_gptq_qat.artifacts.manifest import Manifest, changed_files, environment, read_manifest, sha256
from hf_gptq_qat.data.splits import Splits
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.model.layers import packed_layers, put_layers
from hf_gptq_qat.model.mixtures import split_modules
from hf_gptq_qat.model.tables import is_tied, packed_tables, tie_tables
from hf_gptq_qat.pipeline import Outcome

UNKEYED = ("_name_or_path", "quantization_config")  # the second holds the gate, which decides no code


def run_key(model: Any, config: GptqQatConfig, splits: Splits, files: Sequence[str]) -> str:
    """A hash of all that decides the codes."""
    inputs = {
        "weights": [sha256(Path(file)) for file in files if config.method != "rtn"],  # RTN keeps no work
        "model": [type(model).__name__, str(model.dtype), model.config.to_dict() | dict.fromkeys(UNKEYED)],
        "recipe": config.settings() | {"max_nll_ratio": None},
        "tokens": splits.describe(),
        "software": environment(model.device) | {"threads": None},
    }
    return "run-" + hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:32]


def take_over(model: Any, folder: Path, key: str) -> Outcome | None:
    """If `folder` holds the result of this run, put its layers into the float `model`, on the CPU.

    All else, such as the tokenizer and the gate, may have changed since, and is not taken.
    """
    if not (found := crew.from_first(None if crew.rank() else _saved_result(model, folder, key))):
        return None
    layers, manifest = found
    put_layers(model, layers)
    if packed_tables(model):
        tie_tables(model, is_tied(model))
    training = manifest.get("qat")
    observed = training and training["observer"] and training["observer"]["frozen_after_batches"]
    parts = {name: manifest[name] for name in ("data", "layers", "left_in_float", "evaluation")}
    return Outcome(**parts, training=training, observed_batches=observed, seconds=manifest["environment"]["seconds"])


def _saved_result(model: Any, folder: Path, key: str) -> tuple[dict[str, nn.Module], Manifest] | None:
    try:
        manifest = read_manifest(folder)
    except (FileNotFoundError, ValueError):
        return None
    # Weights that were changed and saved again have lost their evaluation.
    if manifest.get("run") != key or not manifest["evaluation"]:
        return None
    if any(name == CONFIG_NAME or ".safetensors" in name for name in changed_files(folder, manifest)):
        return None
    saved = type(model).from_pretrained(folder, dtype=model.dtype, device_map="cpu")
    return split_modules(saved) | packed_layers(saved), manifest
