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

from hf_gptq_qat.artifacts.layout import check_version, format_version
from hf_gptq_qat.artifacts.runtimes import PLUGIN, STOCK
from hf_gptq_qat.artifacts.stock import stock_objection
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.origin import Origin
from hf_gptq_qat.evaluation import decide
from hf_gptq_qat.model.footprint import weight_bytes
from hf_gptq_qat.model.layers import packed_layers
from hf_gptq_qat.model.task import task_of
from hf_gptq_qat.pipeline import Outcome
from hf_gptq_qat.version import __version__

MANIFEST_FILE = "quantization_manifest.json"
METADATA_KEY = "quantization_manifest"
UNEVALUATED = {"passed": False, "verdict": "not evaluated", "reason": "these weights have not been evaluated"}

Manifest = dict[str, Any]


def build_manifest(
    model: PreTrainedModel, source: Origin | Manifest, recipe: Recipe, outcome: Outcome, seconds: float
) -> Manifest:
    """`source` is where the float model came from, or the manifest that this one follows."""
    figures, seconds = outcome.evaluation, seconds if outcome.seconds is None else outcome.seconds
    if figures and "weights_sha256" not in figures:  # those of an earlier run stay with the weights that it measured
        figures = figures | {"weights_sha256": fingerprint(model)}
    if isinstance(source, Origin):
        source = {"base_model": source.identity(), "license": source.license()}
    runtimes = [PLUGIN] if stock_objection(model, recipe) else [PLUGIN, STOCK]
    return {
        "format_version": format_version(recipe, model),
        "model_class": type(model).__name__,
        "task": task_of(model).value,
        "base_model": source["base_model"],
        "license": source.get("license", {}),
        "unloaded_tensors": source.get("unloaded_tensors", []),
        "recipe": recipe.settings(),
        "data": outcome.data,
        "size": {
            "float_bytes": float_bytes(model),
            "quantized_bytes": weight_bytes(model),
            "packed_share": packed_share(model),
        },
        "evaluation": figures,
        "decision": decide(figures, recipe.max_nll_ratio) if figures else dict(UNEVALUATED),
        "runtimes": runtimes,
        **(
            {"qat": _qat_section(model, recipe, outcome) | {"runtimes": runtimes}}
            if outcome.training or recipe.activation_bits
            else {}
        ),
        "environment": environment(model.device) | {"dtype": _name(model.dtype), "seconds": round(seconds, 1)},
        "left_in_float": outcome.left_in_float,
        "layers": outcome.layers,
    }


def _qat_section(model: PreTrainedModel, recipe: Recipe, outcome: Outcome) -> dict[str, Any]:
    observed = bool(recipe.activation_bits)
    granularity = {-1: "row", "tensor": "tensor"}.get(recipe.group_size, "group")
    return (outcome.training or {"steps": 0}) | {
        "observer": {"momentum": recipe.observer_momentum, "frozen_after_batches": outcome.observed_batches}
        if observed
        else None,
        "granularity": {"weights": granularity, "activations": "tensor" if observed else None},
        "dtypes": {
            "weights": f"int{recipe.bits}",
            "scales": _name(model.dtype),
            "activations": f"int{recipe.activation_bits}" if observed else _name(model.dtype),
        },
        "accumulation": "float32",
    }


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "hf_gptq_qat": __version__,
        **{package: version(package) for package in ("torch", "transformers")},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def float_bytes(model: nn.Module) -> int:
    """What the model would take with its packed layers expanded."""
    layers, rest = _packed_and_rest(model)
    expanded = sum(layer.out_features * layer.in_features * layer.weight_scale.itemsize for layer in layers)
    return expanded + sum(parameter.nbytes for parameter in rest)


def packed_share(model: nn.Module) -> float:
    """Of the model's parameters."""
    layers, rest = _packed_and_rest(model)
    packed = sum(layer.out_features * layer.in_features for layer in layers)
    return packed / (packed + sum(map(torch.numel, rest)))


def _packed_and_rest(model: nn.Module) -> tuple[list[Any], set[nn.Parameter]]:
    """A tied head counts once."""
    layers = list({layer.weight_packed: layer for layer in packed_layers(model).values()}.values())
    parts = {part for layer in layers for name, part in layer.named_parameters() if name != "bias"}
    return layers, set(model.parameters()) - parts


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


def read_embedded(shard: Path, recipe: Recipe, model: nn.Module) -> Manifest:
    """The copy in a shard's metadata, which comes with the weights from the Hub. Other tools may strip it."""
    with safe_open(shard, "pt") as tensors:
        embedded = (tensors.metadata() or {}).get(METADATA_KEY)
    if embedded is not None:
        return json.loads(embedded)
    return {
        "format_version": format_version(recipe, model),
        "base_model": {"id": None, "commit": None},
        "recipe": recipe.settings(),
        "evaluation": None,
        "decision": dict(UNEVALUATED),
    }


def write_manifest(manifest: Manifest, folder: Path) -> None:
    """Write the manifest into `folder`, with the hash of every file that is there."""
    hashes = {file.relative_to(folder).as_posix(): sha256(file) for file in sorted(folder.rglob("*")) if file.is_file()}
    (folder / MANIFEST_FILE).write_text(manifest_text(manifest | {"files": hashes}), "utf-8")


def manifest_text(manifest: Manifest) -> str:
    return json.dumps(manifest, indent=2) + "\n"


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST_FILE
    if not file.is_file():
        raise FileNotFoundError(f"{folder} holds no checkpoint of hf_gptq_qat: it has no {MANIFEST_FILE}")
    try:
        manifest = json.loads(file.read_bytes())
        check_version(manifest["format_version"])
        manifest["evaluation"], manifest["decision"]["passed"], manifest["recipe"], manifest["base_model"]
        outside = [name for name in manifest["files"] if Path(name).is_absolute() or ".." in Path(name).parts]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: {error!r}") from None
    if outside:
        raise ValueError(f"{file} is damaged: it lists {outside[0]}, which is outside its folder")
    return manifest


def changed_files(folder: Path, manifest: Manifest) -> list[str]:
    """Those that are missing too."""
    hashes = manifest["files"]
    return [name for name in hashes if not (folder / name).is_file() or sha256(folder / name) != hashes[name]]


def sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
