"""A study from its plan to its folder: the result as JSON, a plot, and the selected model."""

import json
import os
import platform
import re
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import dataset_info

from hf_gptq_qat.artifacts.folder import check_destination
from hf_gptq_qat.artifacts.manifest import environment
from hf_gptq_qat.data.origin import Origin
from hf_gptq_qat.data.sources import hub_dataset
from hf_gptq_qat.data.splits import three_splits
from hf_gptq_qat.evaluation import inference
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.hf.quantizer import GptqQatQuantizer
from hf_gptq_qat.model.checks import check_model
from hf_gptq_qat.model.layers import find_blocks
from hf_gptq_qat.model.mixtures import split_experts
from hf_gptq_qat.model.plan import make_plan
from hf_gptq_qat.model.task import require_causal
from hf_gptq_qat.reports.plots import plot_study
from hf_gptq_qat.reports.probe import probe
from hf_gptq_qat.reports.study import Study, run_study

PLAN_FILE, RESULT_FILE, PLOT_FILE, MODEL_FOLDER = "plan.json", "study.json", "recovery.png", "model"

Result = dict[str, Any]
Loader = Callable[[], tuple[Any, Origin]]


def write_plan(plan: dict[str, Any], folder: Path) -> None:
    """Claim `folder`, which may hold an earlier plan and nothing else."""
    if folder.is_dir() and (others := sorted({file.name for file in folder.iterdir()} - {PLAN_FILE})):
        raise FileExistsError(f"{folder} already holds {others[0]}, and a study never overwrites; choose another --out")
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _write(plan, folder / PLAN_FILE)


def run_plan(plan: dict[str, Any], sources: dict[str, str | None], load: Loader, folder: Path) -> Result:
    """The result on disk always names the stage that the study has reached."""
    (folder / RESULT_FILE).touch(exist_ok=False)
    result: Result = {"status": "unfinished", "plan": plan}

    def enter(stage: str) -> None:
        result["stage"] = stage
        _write(result, folder / RESULT_FILE)

    try:
        _run_stages(result, enter, sources, load, folder)
        result["status"] = "finished"
    except BaseException as error:
        result |= {"status": "failed", "error": _shareable(error, result.get("stage"))}
        raise
    finally:
        _write(result, folder / RESULT_FILE)
    return result


def _shareable(error: BaseException, stage: str | None) -> str:
    """With no folder's name. An error in the text may go on to quote it, so only its first clause is kept."""
    message = re.sub(r"\S*/(?:[^:;,]*/)?", "", str(error))
    return f"{type(error).__name__}: {re.split('[:;,]', message)[0] if stage == 'data' else message}"


def read_result(path: Path) -> Result:
    file = path / RESULT_FILE if path.is_dir() else path
    try:
        result = json.loads(file.read_bytes())
        result["status"], result["plan"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"{path} holds no result of a study") from None
    return result


def _run_stages(
    result: Result,
    enter: Callable[[str], None],
    sources: dict[str, str | None],
    load: Loader,
    folder: Path,
) -> None:
    plan = result["plan"]
    config, device = GptqQatConfig(**plan["recipe"]), plan["device"]

    enter("probe")
    result["environment"] = environment(torch.device(device)) | {
        "torchao": version("torchao"),
        "machine": platform.machine(),
        "cpus": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }
    result["probe"] = probe(
        device, torch.bfloat16 if plan["dtype"] == "auto" else getattr(torch, plan["dtype"]), config
    )

    enter("load")
    model, origin = load()
    require_causal(model, "be studied")
    result["base_model"] = origin.identity()
    quantizer = GptqQatQuantizer.for_model(model, config, origin)
    count = len(find_blocks(model))
    blocks = (
        {"middle": [count // 2], "all": None}[plan["blocks"]] if isinstance(plan["blocks"], str) else plan["blocks"]
    )
    config = replace(config, blocks=blocks)
    layers, result["blocks"] = make_plan(model, config), blocks or list(range(count))
    split_experts(model, layers.experts)
    layers = replace(layers, experts={})

    with inference(model):
        check_model(model, gradients=True)
        enter("data")
        if sources["train"] and hub_dataset(sources["train"]):
            result["dataset"] = _pinned(sources["train"])
            sources = dict.fromkeys(sources, result["dataset"])
        splits = three_splits(model, quantizer.tokenizer, config, sources, plan["rows"])
        result["data"] = splits.describe()
        result |= run_study(Study(model, quantizer, layers, config, splits, plan["start"], plan["loss"]), enter)

    enter("save")
    model.save_pretrained(folder / MODEL_FOLDER)
    plot_study(result, folder / PLOT_FILE)
    del result["stage"]


def _pinned(dataset: str) -> str:
    """The same Hub dataset at a commit, so that its three splits come from one version, which the result names."""
    parts: Any = hub_dataset(dataset)
    try:
        commit = dataset_info(parts["id"], revision=parts["revision"]).sha
    except Exception as error:
        raise ValueError(f"{dataset!r} is not a file, and could not be read as a Hub dataset: {error}") from error
    return f"{parts['id']}@{commit}" + (f":{parts['config']}" if parts["config"] else "")


def _write(content: dict[str, Any], file: Path) -> None:
    draft = file.with_suffix(".tmp")
    draft.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    draft.replace(file)
