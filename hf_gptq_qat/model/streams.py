"""Forward passes that pause at each set of layers until it has been quantized.

Every batch runs the model's own `forward` once, in a greenlet. So masks, rotary tables and whatever
else blocks share are right without being captured, and nothing is computed twice.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from hf_gptq_qat.kernels.cpu_attention import FastAttention
from hf_gptq_qat.model.spill import Spill, by_storage, held_by, release_free_memory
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
        self.goal, self.device = "", next(model.parameters()).device
        self.spill: Spill | None = None
        self.shared: set[int] = set()  # storages that are the model's, not this pass's

    @property
    def input(self) -> Tensor:
        return self.arguments[0]

    def advance(self, layer: str) -> None:
        """Run on until `layer` is called, unless this pass already waits there."""
        self.wake()
        if self.goal == layer:
            return
        self.goal = layer
        with FastAttention():
            self.switch()
        if self.dead:
            raise ValueError(f"{layer} ran for one batch and not for another: add it to ignore, or use method='rtn'")

    def wake(self) -> None:
        if self.spill is not None and self.device.type != "cpu":
            self.spill.bring(self._tensors(), self.device)

    def rest(self) -> None:
        """If there is no room for this pass, move what it holds to disk."""
        if self.spill is not None:
            self.spill.store(self._tensors())
            release_free_memory()

    def finish(self) -> None:
        """Stop here, and let go of everything."""
        self.throw()
        if hasattr(self, "residual"):
            del self.residual
        self.rest()

    def _tensors(self) -> list[Tensor]:
        found = [*held_by(self.gr_frame), *([self.residual] if hasattr(self, "residual") else [])]
        return [tensor for tensor in found if tensor.untyped_storage().data_ptr() not in self.shared]


@contextmanager
def two_streams(
    model: nn.Module, blocks: list[str], wiring: Wiring, batches: list[Batch], spills: Sequence[Path | None] = ()
) -> Iterator[tuple[list[Pass], list[Pass]]]:
    """Two passes for each batch, not yet started: one for the float model and one for the quantized.

    `spills` has a folder for each batch whose passes must rest on disk.
    """
    floats, quantized = ([Pass(model, batch) for batch in batches] for _ in range(2))
    shared = _shared_storages(model, batches)
    for passes in (floats, quantized):
        for one, folder in zip(passes, spills, strict=False):
            one.spill, one.shared = Spill(folder) if folder else None, shared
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


def _shared_storages(model: nn.Module, batches: list[Batch]) -> set[int]:
    kept = [value for module in model.modules() for value in (*vars(module).values(), *module.buffers(False))]
    kept += [part for batch in batches for part in (batch.values() if isinstance(batch, dict) else [batch])]
    return set(by_storage(value for value in kept if isinstance(value, Tensor)))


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
    if args and isinstance(args[0], Tensor) and args[0].shape == current.residual.shape:
        last_tokens = args[0][..., -1, :], current.residual[..., -1, :]
        current.residual = args[0] if torch.equal(*last_tokens) else current.residual
