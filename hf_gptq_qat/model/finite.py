"""Errors that name the layer where numbers stopped being finite."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn


def check_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        # The extremes are NaN or infinite if any element is, and finding them allocates nothing.
        if parameter.numel() and not all(extreme.isfinite() for extreme in parameter.aminmax()):
            raise ValueError(f"{name} holds NaN or infinite values")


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
