"""Checks on a model's numbers, with errors that name the layer at fault."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class NotFinite(ValueError):
    """A weight or an activation is NaN or infinite."""


def check_model(model: PreTrainedModel, trains: bool = False) -> None:
    """Refuse a model on several devices, and weights that are not finite or that the model rewrites when it runs."""
    if len({parameter.device for parameter in model.parameters()}) > 1 or model.device.type == "meta":
        raise ValueError("quantizing needs the whole model on one device: pass a device_map such as 'cpu' or 'cuda:0'")
    if trains and torch.is_inference_mode_enabled():
        raise ValueError("method='qat' needs gradients, so it cannot run under torch.inference_mode()")
    before = _extremes(model)
    for name, extremes in before.items():
        if not all(map(math.isfinite, extremes)):
            raise NotFinite(f"{name} holds NaN or infinite values")
    model(torch.zeros((1, 2), dtype=torch.long, device=model.device), use_cache=False)
    for name, extremes in _extremes(model).items():
        if extremes != before[name]:
            raise ValueError(
                f"{type(model).__name__} rewrites {name} when it runs, so it would reload as another model"
            )


def _extremes(model: nn.Module) -> dict[str, list[float]]:
    """They are NaN or infinite if any element is, and finding them allocates nothing."""
    return {name: list(map(float, weight.aminmax())) for name, weight in model.named_parameters() if weight.numel()}


def overflow(where: str) -> NotFinite:
    return NotFinite(f"activations are NaN or infinite {where}; a float16 model may need dtype bfloat16 or float32")


def blame_overflow(model: nn.Module, ids: Tensor) -> NoReturn:
    """Run `ids`, which gave values that are not finite, again to find the first module that makes them."""

    def check(name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            raise overflow(f"after {name}")

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(check, name)))
        model(ids, use_cache=False)
    raise overflow("in the model's output")
