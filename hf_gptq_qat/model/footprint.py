"""The memory that calibration takes, from shapes alone. docs/sizing.md compares it with measurements."""

import os
from collections.abc import Collection
from typing import Any

import psutil
import torch
from torch import Tensor

from hf_gptq_qat.core.hessian import BAND


def stream_bytes(weights: Collection[Tensor], device: torch.device) -> float:
    """For each token, of the two paused passes: vectors of the usual width, and one of the widest.

    On a CPU, they keep only what they will read again.
    """
    widths = sorted(weight.shape[1] for weight in weights)
    usual, waste = (4, 1.2) if device.type == "cpu" else (8, 1.5)
    return waste * (usual * widths[len(widths) // 2] + widths[-1]) * max(weight.itemsize for weight in weights)


def solver_bytes(weights: Collection[Tensor]) -> float:
    """Three float32 matrices of the Hessian's size, a few of the weight's, and one batch's working space."""
    widest = max(weight.shape[1] for weight in weights)
    return 12 * widest**2 + 20 * max(map(torch.numel, weights)) + 2**16 * widest


def batch_tokens(device: torch.device) -> int:
    """On a CPU, a batch's activations should stay in the last-level cache."""
    return 1024 if device.type == "cpu" else 16384


def output_moment_bytes(weight: Tensor) -> int:
    return 4 * len(weight) * min(len(weight), BAND)


def spare_bytes(model: Any, blocks: list[str], limit: int | None) -> float:
    """What the device can hold beside the solver and two blocks."""
    needed = solver_bytes(_weights(model, blocks)) + 2 * max(block_bytes(model, blocks))
    return free_bytes(model.device, limit) - needed


def tokens_that_fit(model: Any, blocks: list[str], limit: int | None) -> float:
    """The calibration tokens whose activations there is room for."""
    return spare_bytes(model, blocks, limit) / stream_bytes(_weights(model, blocks), model.device)


def weight_bytes(module: Any) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def block_bytes(model: Any, blocks: list[str]) -> list[int]:
    return [weight_bytes(model.get_submodule(name)) for name in blocks]


def _weights(model: Any, blocks: list[str]) -> list[Tensor]:
    """Of fused experts, one at a time is solved."""
    every = [one for name in blocks for one in model.get_submodule(name).parameters()]
    return [one if one.dim() == 2 else one[0] for one in every if one.dim() in (2, 3)]


def free_bytes(device: torch.device, limit: int | None = None) -> float:
    if device.type == "cuda":
        used = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used  # torch's cache too
    else:
        free = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        used = psutil.Process().memory_info().rss
    return 0.9 * free if limit is None else min(0.9 * free, limit - used)
