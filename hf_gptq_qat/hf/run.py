"""Quantize a model that `from_pretrained` has loaded: on one device or offloaded, alone or among other processes."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hf_gptq_qat import crew
from hf_gptq_qat.data.splits import make_splits
from hf_gptq_qat.evaluation import inference
from hf_gptq_qat.hf.config import GptqQatConfig
from hf_gptq_qat.hf.resume import run_key, take_over
from hf_gptq_qat.model.checks import TRAINING_NEEDS_ROOM, NotFinite, check_model, check_running
from hf_gptq_qat.model.offload import fetch_all_but_blocks, gather, is_offloaded
from hf_gptq_qat.model.plan import make_plan
from hf_gptq_qat.model.task import Task, as_batch, task_of
from hf_gptq_qat.pipeline import Outcome, quantize
from hf_gptq_qat.workspace import Workspace


def run(
    model: Any, tokenizer: Any, config: GptqQatConfig, files: Sequence[str], limit: int | None
) -> tuple[Outcome, Workspace]:
    if offloaded := is_offloaded(model):
        if config.trains:
            raise ValueError(TRAINING_NEEDS_ROOM)
        fetch_all_but_blocks(model)
    device = model.device
    with inference(model), crew.together(device) if config.distributed else nullcontext():
        check_model(model, gradients=config.method == "qat")
        # Each process may have shuffled its source differently.
        splits = crew.from_first(make_splits(model, tokenizer, config, config.dataset, config.eval_dataset))
        if task_of(model) is not Task.CAUSAL:
            check_running(model, as_batch(splits.test[0], device))
        workspace, saved = Workspace(None, limit), None
        if config.work_dir is not None:
            work = Path(config.work_dir).expanduser().absolute()
            key = crew.from_first(None if crew.rank() else run_key(model, config, splits, files))
            workspace = Workspace(work / key, limit)
            saved = None if config.method == "rtn" else take_over(model, work.parent, key)
        try:
            with workspace.in_use():
                outcome = saved or quantize(model, make_plan(model, config), config, splits, workspace)
        except NotFinite:  # it would only fail again
            workspace.clear()
            raise
    if offloaded:
        gather(model, device)
    elif saved:
        model.to(device)
    return outcome, workspace
