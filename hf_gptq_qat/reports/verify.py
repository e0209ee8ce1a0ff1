"""Check a checkpoint against its manifest, and the manifest's claims against the model."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.utils import CONFIG_NAME

from hf_gptq_qat.artifacts import export, runtimes
from hf_gptq_qat.artifacts.manifest import Manifest, changed_files, read_manifest, still_true
from hf_gptq_qat.artifacts.stock import stock_objection
from hf_gptq_qat.data.rows import describe
from hf_gptq_qat.data.splits import HELD_OUT, SELF_SAMPLED, drawn_test_rows, make_splits
from hf_gptq_qat.evaluation import inference, load_reference, record, score
from hf_gptq_qat.model.task import Batch, Task, class_for, task_of

NLL_TOLERANCE = 0.003  # as a share: other kernels round otherwise
KL_TOLERANCE = 0.05


def verify(folder: Path, device: str, dataset: Any, original: Callable[[Any], Any] | None) -> dict[str, Any]:
    """Each check has a list of problems. Checks stop at the first that has any, as later ones rest on it."""
    manifest = read_manifest(folder)
    checks = {"files": _file_problems(folder, manifest)}
    result: dict[str, Any] = {"passed": False, "checks": checks, "decision": manifest["decision"]}
    if checks["files"]:
        return result
    model, checks["tensors"] = _load(folder, device)
    if checks["tensors"]:
        return result
    checks["manifest"] = _manifest_problems(model, manifest)
    if not checks["manifest"] and (dataset or original):
        reference = load_reference(original(model.dtype), model) if original else None
        result["recomputed"], checks["evaluation"] = _recompute(model, manifest, dataset, reference)
    recipe = model.hf_quantizer.quantization_config
    return result | {
        "passed": not any(checks.values()),
        "objections": {
            runtimes.PLUGIN: None,
            runtimes.STOCK: stock_objection(model, recipe),
            "vLLM's Marlin (by its rules, not run)": runtimes.marlin_objection(model, recipe),
            **{f"export --format {name}": export.objection(model, name) for name in export.FORMATS},
        },
        "tensor_parallel_sizes": runtimes.tensor_parallel_sizes(model, recipe),
    }


def _file_problems(folder: Path, manifest: Manifest) -> list[str]:
    problems = [
        f"{name} has changed: its SHA-256 is not the manifest's" if (folder / name).is_file() else f"{name} is missing"
        for name in changed_files(folder, manifest)
    ]
    weights = {file.name for file in folder.glob("model*.safetensors*")} | {CONFIG_NAME}
    return problems + [f"{name} is not in the manifest" for name in sorted(weights - manifest["files"].keys())]


def _load(folder: Path, device: str) -> tuple[Any, list[str]]:
    try:
        model, report = class_for(AutoConfig.from_pretrained(folder, trust_remote_code=False)).from_pretrained(
            folder, device_map=device, trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except (ValueError, OSError) as error:
        return None, [str(error)]
    if not hasattr(model, "quantization_manifest"):
        return None, [f"{CONFIG_NAME} does not describe a checkpoint of hf_gptq_qat"]
    problems = [f"{name} is missing" for name in report["missing_keys"]]
    problems += [f"{name} belongs to no layer" for name in report["unexpected_keys"]]
    problems += [f"{name} has the wrong shape" for name, *_ in report["mismatched_keys"]]
    # We read only our marker. Other runtimes read the rest, which loading has made afresh from the layers.
    stored = json.loads((folder / CONFIG_NAME).read_bytes())["quantization_config"]
    due = model.config.quantization_config.to_dict()
    wrong = [key for key in ("format", "config_groups", "ignore") if stored.get(key) != due.get(key)]
    return model, problems + [f"{key} in {CONFIG_NAME} does not match the tensors" for key in wrong]


def _manifest_problems(model: Any, manifest: Manifest) -> list[str]:
    claimed, embedded = manifest["evaluation"], model.quantization_manifest["evaluation"]
    if claimed and not still_true(manifest, model)["evaluation"]:
        return ["its evaluation measured other weights than these"]
    if claimed and embedded and claimed != embedded:
        return ["its evaluation is not the one that was saved inside the weights"]
    if claimed and embedded and manifest["decision"] != model.quantization_manifest["decision"]:
        return ["its verdict is not the one that was saved inside the weights"]
    return []


def _recompute(model: Any, manifest: Manifest, dataset: Any, reference: Any) -> tuple[dict[str, Any], list[str]]:
    if manifest["evaluation"] is None:
        return {}, ["the manifest has no evaluation"]
    if reference is None and (task_of(model) is Task.VECTORS or manifest["evaluation"].get("unlabelled")):
        raise ValueError("this model was evaluated against the float model's outputs: pass that as --reference too")
    writer = model if reference is None else reference
    with inference(model), inference(writer):
        rows = _test_rows(writer, model.hf_quantizer, manifest, dataset, reference is not None)
        if describe(rows)["sha256"] != manifest["data"]["test"]["sha256"]:
            sampled = "" if dataset else " (sampling repeats only on the same kind of machine)"
            return {}, [f"this is not the text that the model was evaluated on: its tokens have another hash{sampled}"]
        baseline = None if reference is None else record(reference, rows, "Running the reference")
        figures = score(rows, record(model, rows, "Running the model"), baseline)
    claimed = manifest["evaluation"]
    tolerances = {"quantized_nll": NLL_TOLERANCE, "float_nll": NLL_TOLERANCE, "kl": KL_TOLERANCE}
    tolerances["relative_error"] = KL_TOLERANCE
    pairs = {key: {"claimed": claimed[key], "measured": figures[key]} for key in tolerances if key in figures}
    return pairs, [
        f"{key} is {figures[key]:.4f}, and the manifest claims {claimed[key]:.4f}"
        for key in pairs
        if abs(figures[key] - claimed[key]) > tolerances[key] * claimed[key] + 1e-4
    ]


def _test_rows(model: Any, quantizer: Any, manifest: Manifest, dataset: Any, is_float: bool) -> list[Batch]:
    """Chosen as the run chose them, which no method changes."""
    source = manifest["data"]["test"]["source"]
    if source == SELF_SAMPLED and (dataset or not is_float):
        raise ValueError("this model was evaluated on self-sampled text: pass the float model as --reference, alone")
    if source != SELF_SAMPLED and not dataset:
        raise ValueError("this model was evaluated on its owner's text: pass that as --dataset")
    recipe = replace(quantizer.quantization_config, method="rtn", activation_bits=None)
    if "study" in manifest:
        return drawn_test_rows(model, quantizer.tokenizer, recipe, dataset)
    sources = (dataset, None) if source == HELD_OUT else (None, dataset)
    return make_splits(model, quantizer.tokenizer, recipe, *sources).test
