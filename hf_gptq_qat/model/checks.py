"""Checks on a model's numbers, with errors that name the layer at fault."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat.model.head import head_inputs
from hf_gptq_qat.model.task import Batch, Task, run, task_of

TRAINING_NEEDS_ROOM = (
    "training needs the whole model on the device, and this one is too large: "
    "set qat_steps to 0, which streams, and keeps the rest of method 'qat'"
)


class NotFinite(ValueError):
    """A weight or an activation is NaN or infinite."""


def require_loaded(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass a model that from_pretrained has loaded, not a {type(model).__name__}")


def check_model(model: PreTrainedModel, gradients: bool = False) -> None:
    """Refuse a model on several devices, and weights that are not finite."""
    if len({parameter.device for parameter in model.parameters() if not parameter.is_meta}) != 1:
        raise ValueError("a process quantizes on one device: pass a device_map such as 'cpu', 'cuda:0' or 'auto'")
    if gradients and torch.is_inference_mode_enabled():
        raise ValueError("method='qat' needs gradients, so it cannot run under torch.inference_mode()")
    for name, extremes in _extremes(model).items():
        if not all(map(math.isfinite, extremes)):
            raise NotFinite(f"{name} holds NaN or infinite values")
    if task_of(model) is Task.CAUSAL:  # any other is tried once there is a row for it
        check_running(model, torch.zeros((1, 2), dtype=torch.long, device=model.device))


def check_running(model: PreTrainedModel, batch: Batch) -> None:
    """Refuse a model that cannot be scored, or that rewrites its weights when it runs."""
    before, kind = _extremes(model), type(model).__name__
    try:
        head_inputs(model, batch)
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{kind} does not run on this input alone: {error}") from error
    for name, extremes in _extremes(model).items():
        if extremes != before[name]:
            raise ValueError(f"{kind} rewrites {name} when it runs, so it would reload as another model")


def _extremes(model: nn.Module) -> dict[str, list[float]]:
    """They are NaN or infinite if any element is, and finding them allocates nothing."""
    return {
        name: list(map(float, weight.aminmax()))
        for name, weight in model.named_parameters()
        if weight.numel() and not weight.is_meta
    }


def overflow(where: str) -> NotFinite:
    return NotFinite(f"activations are NaN or infinite {where}; a float16 model may need dtype bfloat16 or float32")


def blame_overflow(model: nn.Module, batch: Batch) -> NoReturn:
    """Run `batch`, which gave values that are not finite, again to find the first module that makes them."""

    def check(name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            raise overflow(f"after {name}")

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(check, name)))
        run(model, batch)
    raise overflow("in the model's output")
