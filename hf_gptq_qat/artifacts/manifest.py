"""The record of how a model was made and how well it did. It holds no text and no local path."""

import hashlib
import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from hf_gptq_qat.artifacts.layout import FORMAT_VERSION
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.rows import describe
from hf_gptq_qat.evaluation import decide
from hf_gptq_qat.pipeline import Outcome
from hf_gptq_qat.version import __version__

MANIFEST_FILE = "quantization_manifest.json"
METADATA_KEY = "quantization_manifest"
UNEVALUATED = {"passed": False, "verdict": "not evaluated", "reason": "the weights changed after they were evaluated"}

Manifest = dict[str, Any]


def build_manifest(
    model: PreTrainedModel, base_model: dict[str, str | None], float_bytes: int, recipe: Recipe, outcome: Outcome
) -> Manifest:
    splits = outcome.splits
    return {
        "format_version": FORMAT_VERSION,
        "base_model": base_model,
        "recipe": recipe.settings(),
        "data": {
            "calibration": {"source": splits.calibration_source, **describe(splits.calibration)},
            "test": {"source": splits.test_source, **describe(splits.test)},
        },
        "size": {"float_bytes": float_bytes, "quantized_bytes": weight_bytes(model)},
        "evaluation": {**outcome.evaluation, "weights_sha256": fingerprint(model)},
        "decision": decide(outcome.evaluation, recipe.max_nll_ratio),
        "environment": {
            "python": platform.python_version(),
            "hf_gptq_qat": __version__,
            **{package: version(package) for package in ("torch", "transformers")},
            "device": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type,
            "threads": torch.get_num_threads(),
            "dtype": str(model.dtype).removeprefix("torch."),
            "seconds": round(outcome.seconds, 1),
        },
        "left_in_float": outcome.left_in_float,
        "layers": outcome.layers,
    }


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, parameter in sorted(model.named_parameters()):
        digest.update(f"{name} {parameter.dtype} {list(parameter.shape)}".encode())
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def still_true(manifest: Manifest, model: nn.Module) -> Manifest:
    """The manifest, less its evaluation if that measured other weights than the model has now."""
    evaluation = manifest.get("evaluation")
    if evaluation is not None and evaluation["weights_sha256"] == fingerprint(model):
        return manifest
    return manifest | {"evaluation": None, "decision": dict(UNEVALUATED)}


def read_embedded(shard: Path, recipe: Recipe) -> Manifest:
    """The copy in a shard's metadata, which comes with the weights from the Hub. Other tools may strip it."""
    with safe_open(shard, "pt") as tensors:
        embedded = (tensors.metadata() or {}).get(METADATA_KEY)
    if embedded is not None:
        return json.loads(embedded)
    return {
        "format_version": FORMAT_VERSION,
        "base_model": {"id": None, "commit": None},
        "recipe": recipe.settings(),
        "evaluation": None,
        "decision": dict(UNEVALUATED),
    }


def write_manifest(manifest: Manifest, folder: Path) -> None:
    """Write the manifest into `folder`, with the hash of every file that is there."""
    hashes = {file.relative_to(folder).as_posix(): sha256(file) for file in sorted(folder.rglob("*")) if file.is_file()}
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest | {"files": hashes}, indent=2) + "\n", "utf-8")


def sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
