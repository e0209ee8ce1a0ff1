"""Forward passes that pause at each set of layers until it has been quantized.

Every batch runs the model's own `forward` once, in a greenlet. So masks, rotary tables and whatever
else blocks share are right without being captured, and nothing is computed twice.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from hf_gptq_qat.kernels.cpu_attention import FastAttention
from hf_gptq_qat.model.task import Batch, run
from hf_gptq_qat.model.trace import Wiring, arguments, hidden_states


class Pass(greenlet):
    """One batch on its way through the model."""

    arguments: tuple[Tensor, ...]
    """Those of the layer at which it waits."""
    residual: Tensor
    """The residual stream at that point, in blocks that have writers."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(partial(run, model, batch))
        self.goal = ""

    @property
    def input(self) -> Tensor:
        return self.arguments[0]

    def advance(self, layer: str) -> None:
        """Run on until `layer` is called, unless this pass already waits there."""
        if self.goal == layer:
            return
        self.goal = layer
        with FastAttention():
            self.switch()
        if self.dead:
            raise ValueError(f"{layer} ran for one batch and not for another: add it to ignore, or use method='rtn'")


@contextmanager
def two_streams(
    model: nn.Module, blocks: list[str], wiring: Wiring, batches: list[Batch]
) -> Iterator[tuple[list[Pass], list[Pass]]]:
    """Two passes for each batch, not yet started: one for the float model and one for the quantized."""
    floats, quantized = ([Pass(model, batch) for batch in batches] for _ in range(2))
    with ExitStack() as cleanup:
        for name in blocks:
            block = model.get_submodule(name)
            cleanup.enter_context(block.register_forward_pre_hook(_enter_block, with_kwargs=True))
            for part in block.children():
                cleanup.enter_context(part.register_forward_pre_hook(_share_residual))
        for name in wiring.writers:
            cleanup.enter_context(model.get_submodule(name).register_forward_hook(_add_to_residual))
        for name, *_ in wiring.sets:
            layer = model.get_submodule(name)
            cleanup.enter_context(layer.register_forward_pre_hook(partial(_pause, name), with_kwargs=True))
        for unfinished in floats + quantized:
            cleanup.callback(unfinished.throw)
        yield floats, quantized


def _pause(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    current: Any = getcurrent()
    if current.goal == name:
        current.arguments = arguments(args, kwargs)
        try:
            current.parent.switch()
        finally:
            del current.arguments


def _enter_block(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    current: Any = getcurrent()
    current.residual = hidden_states(args, kwargs)


def _add_to_residual(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
    current: Any = getcurrent()
    current.residual = current.residual + output.view_as(current.residual)


def _share_residual(_: nn.Module, args: tuple[Any, ...]) -> None:
    """When the block's own sum comes into view, keep that and free our copy of it."""
    current: Any = getcurrent()
    if args and isinstance(args[0], Tensor) and args[0] is not current.residual:
        current.residual = args[0] if torch.equal(args[0], current.residual) else current.residual
