"""Checks on a model's numbers, with errors that name the layer at fault."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def check_weights(model: PreTrainedModel) -> None:
    """Refuse weights that are not finite, or that the model rewrites when it runs."""
    before = _extremes(model)
    for name, extremes in before.items():
        if not all(map(math.isfinite, extremes)):
            raise ValueError(f"{name} holds NaN or infinite values")
    model(torch.zeros((1, 2), dtype=torch.long, device=model.device), use_cache=False)
    for name, extremes in _extremes(model).items():
        if extremes != before[name]:
            raise ValueError(
                f"{type(model).__name__} rewrites {name} when it runs, so it would reload as another model"
            )


def _extremes(model: nn.Module) -> dict[str, list[float]]:
    """They are NaN or infinite if any element is, and finding them allocates nothing."""
    return {name: list(map(float, weight.aminmax())) for name, weight in model.named_parameters() if weight.numel()}


def overflow(where: str) -> ValueError:
    return ValueError(f"activations are NaN or infinite {where}; a float16 model may need dtype bfloat16 or float32")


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
