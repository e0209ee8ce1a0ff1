"""What a run will do and cost, from a model with no weights. docs/sizing.md gives the estimates' method."""

import math
import os
import time
from typing import Any

import torch

from hf_gptq_qat.core.packing import PackedWeight
from hf_gptq_qat.core.recipe import Recipe
from hf_gptq_qat.data.rows import STEP_TOKENS, row_length, size
from hf_gptq_qat.data.splits import POOL, extra_rows, read_documents, read_rows, slice_size
from hf_gptq_qat.kernels.cpu_dense import product_dtype
from hf_gptq_qat.model.checks import TRAINING_NEEDS_ROOM
from hf_gptq_qat.model.footprint import (
    block_bytes,
    free_bytes,
    output_moment_bytes,
    solver_bytes,
    stream_bytes,
    weight_bytes,
)
from hf_gptq_qat.model.layers import find_blocks, matrix
from hf_gptq_qat.model.mixtures import split_experts, split_modules
from hf_gptq_qat.model.plan import make_plan
from hf_gptq_qat.model.tables import is_tied
from hf_gptq_qat.model.task import Batch, require_causal

HEADER_BYTES = 110  # for each tensor, in a safetensors file
LIBRARY_BYTES = 0.7e9
EFFICIENCY = {"forward": 0.65, "sampling": 0.4}  # the share of the device's best rate that each kind of work reaches
SOLVE_SECONDS = 2e-7  # a weight


def check_sources(model: Any, tokenizer: Any, recipe: Recipe, dataset: Any, eval_dataset: Any) -> None:
    """Read a first row from each source that can give it again."""
    _require_text(model, recipe, dataset, eval_dataset)
    for source, name in ((dataset, "dataset"), (eval_dataset, "eval_dataset")):
        _first_rows(model, tokenizer, recipe, source, name, 1)


def _require_text(model: Any, recipe: Recipe, dataset: Any, eval_dataset: Any) -> None:
    if dataset is None and (eval_dataset is None or recipe.method != "rtn"):
        require_causal(model, "write its own text: pass a dataset")


def _first_rows(model: Any, tokenizer: Any, recipe: Recipe, source: Any, name: str, most: int) -> list[Batch]:
    """No rows, if reading them would use the source up."""
    if not _can_be_read_twice(source):
        return []
    found = read_documents(source, "train" if name == "dataset" else "test", model)
    return read_rows(found, model, tokenizer, recipe.max_length, most, name)


def _can_be_read_twice(source: Any) -> bool:
    """A file, a folder or a Hub id can. A pipe or a generator cannot."""
    named = isinstance(source, str | os.PathLike)
    return named and (os.path.isfile(source) or os.path.isdir(source) or not os.path.exists(source))


def shares_of_memory(skeleton: Any, recipe: Recipe, max_memory: dict[Any, int]) -> tuple[int, dict[Any, int]]:
    """The limit on the one device that this process works on, and how much of each device may go to float weights."""
    accelerators = [device for device in max_memory if device not in ("cpu", "disk")]
    device = accelerators[int(os.environ.get("LOCAL_RANK", 0)) % len(accelerators)] if accelerators else "cpu"
    if device not in max_memory:
        raise ValueError("max_memory must name a device to work on, such as {'cpu': '8GB'}")
    # With "auto", transformers has spread the weights over the GPUs, and only the last still shows all its memory.
    limit = max(max_memory[one] for one in accelerators or [device])
    total = weight_bytes(skeleton)
    if not must_stream(total, limit):
        return limit, {device: limit}
    if recipe.trains:
        raise ValueError(TRAINING_NEEDS_ROOM)
    outside, block = _float_parts(skeleton)
    # accelerate keeps room for the largest module, so this leaves no block on the device.
    return limit, {"cpu": max_memory.get("cpu", 0) // 2} | {device: outside + max(outside, block)}


def _float_parts(model: Any) -> tuple[int, int]:
    """The bytes outside the blocks, and those of the largest block."""
    blocks = block_bytes(model, find_blocks(model))
    return weight_bytes(model) - sum(blocks), max(blocks)


def must_stream(float_bytes: int, limit: float) -> bool:
    """Where the float weights would leave too little room for the work."""
    return 2 * float_bytes > limit - LIBRARY_BYTES


def preflight(
    skeleton: Any,
    tokenizer: Any,
    recipe: Recipe,
    dataset: Any,
    eval_dataset: Any,
    device: torch.device,
    limit: int | None = None,
) -> dict[str, Any]:
    """`skeleton` is on the meta device, and is used up."""
    plan = make_plan(skeleton, recipe)
    _require_text(skeleton, recipe, dataset, eval_dataset)
    tokens = _tokens(skeleton, tokenizer, recipe, dataset, eval_dataset)
    float_bytes = weight_bytes(skeleton)
    limit = limit or round(free_bytes(device))
    if (streams := must_stream(float_bytes, limit)) and recipe.trains:
        raise ValueError(TRAINING_NEEDS_ROOM)
    split_experts(skeleton, plan.experts)
    tables = dict(list(plan.tables.items())[: 1 if plan.tables and is_tied(skeleton) else 2])
    weights = {name: matrix(skeleton.get_submodule(name)) for name in plan.schemes | tables}
    packed = [
        part
        for name, scheme in (plan.schemes | tables).items()
        for part in PackedWeight.empty(weights[name], scheme.bits, scheme.group_size, scheme.symmetric)
        if isinstance(part, torch.Tensor)
    ]
    saved = {id(tensor): tensor.nbytes for tensor in skeleton.state_dict(keep_vars=True).values()}
    size_change = sum(part.nbytes for part in packed) - sum(weight.nbytes for weight in weights.values())
    output_bytes = sum(saved.values()) + size_change + HEADER_BYTES * (len(saved) + len(packed) + 2 * len(weights))
    in_blocks = [weights[name] for name in plan.schemes]
    least, activations = _working_bytes(in_blocks, recipe, tokens, device)
    outside, block = _float_parts(skeleton)
    least = LIBRARY_BYTES + (max(least + outside + 2 * block, output_bytes) if streams else least + float_bytes)
    schemes, spilled = plan.schemes | plan.tables, min(activations, max(0, least + activations - limit))
    journal = 0 if recipe.method == "rtn" else sum(part.nbytes for part in packed)
    return {
        "layers": {name: {"group_size": one.group_size, "symmetric": one.symmetric} for name, one in schemes.items()},
        "left_in_float": plan.left_in_float,
        "tokens": tokens,
        "packed_share": sum(map(torch.numel, weights.values())) / sum(map(torch.numel, skeleton.parameters())),
        "float_bytes": float_bytes,
        "output_bytes": output_bytes,
        "streams": streams,
        "limit": limit,
        "peak_bytes": round(max(least, min(least + activations, limit))),
        "disk_bytes": round(output_bytes + journal + spilled + streams * output_bytes),
        "seconds": round(_seconds(skeleton, weights, recipe, tokens, device), 1),
    }


def _tokens(model: Any, tokenizer: Any, recipe: Recipe, dataset: Any, eval_dataset: Any) -> dict[str, int]:
    length = row_length(model, recipe.max_length)

    pool = _first_rows(model, tokenizer, recipe, dataset, "dataset", POOL * recipe.num_samples)
    test_rows = _first_rows(model, tokenizer, recipe, eval_dataset, "eval_dataset", recipe.eval_samples)

    def count(found: list[Batch], rows: int) -> int:
        return sum(map(size, found)) * min(rows, len(found)) // len(found) if found else rows * length

    calibration = 0 if recipe.method == "rtn" else count(pool, recipe.num_samples)
    test = count(test_rows, recipe.eval_samples) if eval_dataset else count(pool, slice_size(recipe))
    users_rows = math.ceil(calibration / length) if dataset else 0
    extra = extra_rows(model, recipe, users_rows) * length if recipe.method == "qat" else 0
    sampled = extra + (0 if dataset else calibration + (0 if eval_dataset else test))
    return {"calibration": calibration + extra, "test": test, "sampled": sampled}


def _working_bytes(
    weights: list[torch.Tensor], recipe: Recipe, tokens: dict[str, int], device: torch.device
) -> tuple[float, float]:
    """Beside the weights: what a run cannot do without, and what can wait on disk."""
    if recipe.method == "rtn":
        return solver_bytes(weights) / 2, 0
    activations = stream_bytes(weights, device) * tokens["calibration"]
    if recipe.method != "qat":
        return solver_bytes(weights), activations
    solver, outputs = solver_bytes(weights), sum(map(output_moment_bytes, weights))
    least = max(solver, 20 * sum(map(torch.numel, weights)) * recipe.trains)
    return least, activations + max(0, solver + outputs - least)


def _seconds(
    model: Any, weights: dict[str, torch.Tensor], recipe: Recipe, tokens: dict[str, int], device: torch.device
) -> float:
    """Arithmetic over the rate that this device shows now."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    routed = sum(parameter.numel() for module in split_modules(model).values() for parameter in module.parameters())
    experts = max((len(module._modules) for module in split_modules(model).values()), default=1)
    idle = routed * max(0, 1 - (getattr(config, "num_experts_per_tok", None) or 2) / experts)
    logits = 0 if head is None else 2 * head.weight.numel()
    tables = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Embedding))
    untied = 0 if head is None or getattr(config, "tie_word_embeddings", False) else head.weight.numel()
    body = 2 * (sum(map(torch.numel, model.parameters())) - tables - untied - idle)
    planned = sum(map(torch.numel, weights.values()))

    work = 2 * tokens["test"] * (body + logits) + tokens["calibration"] * (2 * body + 2.5 * max(0, planned - idle))
    if recipe.method == "qat":
        backward = STEP_TOKENS * (3 * sum(recipe.budgets) + max(recipe.budgets))
        work += (backward + 3.1 * tokens["calibration"]) * (body + logits)
    flops = work / EFFICIENCY["forward"] + tokens["sampled"] * (body + logits) / EFFICIENCY["sampling"]
    return (
        flops / _rate(device, model.dtype) + planned * SOLVE_SECONDS * {"rtn": 0.1, "gptq": 1, "qat": 3}[recipe.method]
    )


def _rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second, in one large product."""
    width = 1024 if device.type == "cpu" else 8192
    x = torch.ones(width, width, device=device, dtype=product_dtype(dtype) if device.type == "cpu" else dtype)
    times = []
    for _ in range(6):
        started = time.perf_counter()
        (x @ x)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * width**3 / min(times)
