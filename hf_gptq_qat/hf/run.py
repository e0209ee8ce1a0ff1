"""Quantize a model that `from_pretrained` has loaded: on one device or offloaded, alone or among other processes."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hf_gptq_qat import crew
from hf_gptq_qat.artifacts.manifest import environment, sha256
from hf_gptq_qat.data.splits import Splits, make_splits
from hf_gptq_qat.evaluation import inference
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.model.checks import NotFinite, check_model, check_running
from hf_gptq_qat.model.offload import fetch_all_but_blocks, gather, is_offloaded
from hf_gptq_qat.model.plan import make_plan
from hf_gptq_qat.model.task import Task, as_batch, task_of
from hf_gptq_qat.pipeline import Outcome, quantize
from hf_gptq_qat.workspace import Workspace

UNKEYED = ("_name_or_path", "quantization_config")  # the second holds the gate, which decides no code


def run(
    model: Any, tokenizer: Any, config: GptqQatConfig, files: Sequence[str], limit: int | None
) -> tuple[Outcome, Workspace]:
    if offloaded := is_offloaded(model):
        fetch_all_but_blocks(model)
    with inference(model), crew.together(model.device) if config.distributed else nullcontext():
        check_model(model, trains=config.method == "qat")
        # Each process may have shuffled its source differently.
        splits = crew.from_first(make_splits(model, tokenizer, config, config.dataset, config.eval_dataset))
        if task_of(model) is not Task.CAUSAL:
            check_running(model, as_batch(splits.test[0], model.device))
        journal = None
        if config.work_dir is not None:
            key = crew.from_first(None if crew.rank() else _key(model, config, splits, files))
            journal = Path(config.work_dir).expanduser().absolute() / key
        workspace = Workspace(journal, limit)
        try:
            with workspace.in_use():
                outcome = quantize(model, make_plan(model, config), config, splits, workspace)
        except NotFinite:  # it would only fail again
            workspace.clear()
            raise
    if offloaded:
        gather(model)
    return outcome, workspace


def _key(model: Any, config: GptqQatConfig, splits: Splits, files: Sequence[str]) -> str:
    """All that decides the codes."""
    inputs = {
        "weights": [sha256(Path(file)) for file in files if config.method != "rtn"],  # RTN keeps no work
        "model": [type(model).__name__, str(model.dtype), model.config.to_dict() | dict.fromkeys(UNKEYED)],
        "recipe": config.settings() | {"max_nll_ratio": None},
        "tokens": splits.describe(),
        "software": environment(model.device) | {"threads": None},
    }
    return "run-" + hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:32]
