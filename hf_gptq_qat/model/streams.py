"""Forward passes that pause at each set of layers until it has been quantized.

Every batch runs the model's own `forward` once, in a greenlet. So masks, rotary tables and whatever
else blocks share are right without being captured, and nothing is computed twice.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from hf_gptq_qat.kernels.cpu_attention import FastAttention
from hf_gptq_qat.model.spill import Pool, Spill, by_storage
from hf_gptq_qat.model.task import Batch, run
from hf_gptq_qat.model.trace import Wiring, arguments, hidden_states
from hf_gptq_qat.model.variables import Place, Reads, drop_spent, held_by


class Pass(greenlet):
    """One batch on its way through the model."""

    arguments: tuple[Tensor, ...]
    """Those of the layer at which it waits."""
    residual: Tensor
    """The residual stream at that point, in blocks that have writers."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(partial(run, model, batch))
        self.goal, self.device = "", next(model.parameters()).device
        self.store: Spill | Pool | None = None  # where its tensors wait
        self.shared: set[int] = set()  # storages that are the model's, not this pass's
        self.spent: set[Place] = set()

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

    def write(self, writer: str) -> None:
        """Run on until the output of `writer` has been added to `residual`."""
        self.advance(_after(writer))

    def wake(self) -> None:
        if isinstance(self.store, Spill) and self.device.type != "cpu":
            self.store.bring([tensor for _, tensor in self.held()], self.device)

    def rest(self) -> None:
        """Free what this pass will not read again, and put the rest away."""
        if self.store is not None:
            self.store.store(drop_spent(self.held(), self.spent))

    def finish(self) -> None:
        """Stop here, and let go of everything."""
        self.throw()
        if hasattr(self, "residual"):
            del self.residual
        self.rest()
        self.store = None

    def held(self) -> list[tuple[Place, Tensor]]:
        found = [((self.goal, *place), tensor) for place, tensor in held_by(self.gr_frame)]
        found += [((), self.residual)] if hasattr(self, "residual") else []
        return [(place, tensor) for place, tensor in found if tensor.untyped_storage().data_ptr() not in self.shared]


@contextmanager
def two_streams(
    model: nn.Module, blocks: list[str], wiring: Wiring, batches: list[Batch], spills: Sequence[Path | None] = ()
) -> Iterator[tuple[list[Pass], list[Pass]]]:
    """Two passes for each batch, not yet started: one for the float model and one for the quantized.

    `spills` has a folder for each batch whose passes must rest on disk.
    """
    floats, quantized = ([Pass(model, batch) for batch in batches] for _ in range(2))
    with ExitStack() as cleanup:
        for name in blocks:
            block = model.get_submodule(name)
            cleanup.enter_context(block.register_forward_pre_hook(_enter_block, with_kwargs=True))
            for part in block.children():
                cleanup.enter_context(part.register_forward_pre_hook(_share_residual))
        for name in wiring.writers:
            cleanup.enter_context(model.get_submodule(name).register_forward_hook(partial(_add_to_residual, name)))
        for name, *_ in wiring.sets:
            layer = model.get_submodule(name)
            cleanup.enter_context(layer.register_forward_pre_hook(partial(_pause, name), with_kwargs=True))
        on_cpu = next(model.parameters()).is_cpu  # a GPU's extensions may read tensors unseen
        spent = _rehearse(model, wiring, max(batches, key=_length)) if on_cpu and batches else set()
        shared = _shared_storages(model, batches)
        for original, twin, folder in zip_longest(floats, quantized, spills):
            pool = Pool() if on_cpu else None
            for one in original, twin:
                one.store, one.shared, one.spent = Spill(folder) if folder else pool, shared, spent
                cleanup.callback(one.throw)
        yield floats, quantized


def _length(batch: Batch) -> int:
    return max(part[:1].numel() for part in (batch.values() if isinstance(batch, dict) else [batch]))


def _rehearse(model: nn.Module, wiring: Wiring, batch: Batch) -> set[Place]:
    """Where a pass, at each of its pauses, holds tensors that it has done with: about half of all that it holds."""
    trial = Pass(model, batch)
    with Reads() as reads:
        for name, *_ in wiring.sets:
            trial.advance(name)
            reads.watch(trial.held())
        trial.switch()
    trial.finish()
    return reads.spent() - {()}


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


def _add_to_residual(name: str, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
    current: Any = getcurrent()
    current.residual = current.residual + output.view_as(current.residual)
    if current.goal == _after(name):
        current.parent.switch()


def _after(layer: str) -> str:
    return f"the end of {layer}"


def _share_residual(_: nn.Module, args: tuple[Any, ...]) -> None:
    """When the block's own sum comes into view, keep that and free our copy of it."""
    current: Any = getcurrent()
    if args and isinstance(args[0], Tensor) and args[0].shape == current.residual.shape:
        last_tokens = args[0][..., -1, :], current.residual[..., -1, :]
        current.residual = args[0] if torch.equal(*last_tokens) else current.residual
