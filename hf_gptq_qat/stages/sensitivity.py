"""How much the model's predictions mind an error in each direction of each layer's output."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat import crew
from hf_gptq_qat.core.hessian import OutputMoments
from hf_gptq_qat.data.rows import size
from hf_gptq_qat.kernels import product_adder
from hf_gptq_qat.kernels.cpu_attention import FastAttention
from hf_gptq_qat.model.head import Head
from hf_gptq_qat.model.heap import Heap
from hf_gptq_qat.model.layers import find_blocks, matrix
from hf_gptq_qat.model.offload import is_offloaded
from hf_gptq_qat.model.recompute import recomputing
from hf_gptq_qat.model.spill import Spill
from hf_gptq_qat.model.task import Batch, Task
from hf_gptq_qat.model.trainable import only_training
from hf_gptq_qat.progress import progress

SIGN_ROWS = 512  # random signs are slow to draw, so positions share this many rows of them


class Sensitivity:
    """Each layer's moments. Together they outweigh the model, so those beyond `room` bytes wait in `folder`."""

    def __init__(self, room: float = math.inf, folder: Path = Path()) -> None:
        self.room, self.folder = room, folder
        self.moments: dict[str, OutputMoments] = {}
        self.spills: dict[str, Spill] = {}

    def keep(self, name: str, moments: OutputMoments) -> None:
        self.moments[name] = moments
        self.room -= sum(part.nbytes for part in moments.sums())
        if self.room < 0:
            self.spills[name] = Spill(self.folder)
            self.spills[name].store(moments.sums())

    @contextmanager
    def opened(self, name: str, device: torch.device) -> Iterator[OutputMoments]:
        """To add to them."""
        moments, spill = self.moments[name], self.spills.get(name)
        if spill:
            spill.bring(moments.sums(), device)
        yield moments
        if spill:
            spill.store(moments.sums())

    def take(self, names: Iterable[str], device: torch.device) -> dict[str, OutputMoments]:
        """For good."""
        taken = {name: self.moments.pop(name) for name in names if name in self.moments}
        for name in taken.keys() & self.spills.keys():
            self.spills.pop(name).bring(taken[name].sums(), device)
        return taken


def measure_sensitivity(
    model: PreTrainedModel, names: Iterable[str], batches: list[Batch], seed: int, found: Sensitivity
) -> None:
    """The second moments of gradients whose covariance at the logits is the Hessian of KL, `diag(p) - p p'`."""
    own, device, heap = crew.share(batches), model.device, Heap()
    sizes, layers = [size(batch) for batch in own], {name: model.get_submodule(name) for name in names}
    for name, layer in layers.items():
        found.keep(name, OutputMoments(len(matrix(layer)), device, sizes, product_adder(device)))
        heap.tidy()
    tight = bool(found.spills) or is_offloaded(model)
    generator, head = torch.Generator().manual_seed(seed ^ crew.rank()), Head(model, batches[0])
    anchor = torch.zeros((), device=model.device, requires_grad=True)

    @cache
    def signs(width: int) -> Tensor:
        return torch.randint(2, (SIGN_ROWS, width), generator=generator).mul_(2).sub_(1).to(model.device, model.dtype)

    def probe(logits: Tensor, _: slice) -> Tensor:
        # A sampled label would have the same covariance, and far heavier tails.
        noise = signs(logits.shape[1])[torch.randint(SIGN_ROWS, (len(logits),), generator=generator)].to(logits)
        if head.task is Task.VECTORS:  # the Hessian of a squared error is the identity
            return noise
        probabilities = logits.softmax(1)
        noise.mul_(probabilities.sqrt())
        return noise.sub_(probabilities.mul_(noise.sum(1, keepdim=True)))

    def watch(name: str, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        if tight:
            heap.tidy()
        if not output.requires_grad:  # the way back ends at the first of these layers
            output = output + anchor
        if output.requires_grad:  # a model may run a layer with gradients off
            output.register_hook(partial(add, name))
        return output

    def add(name: str, gradient: Tensor) -> None:
        with found.opened(name, device) as moments:
            moments.add(gradient.flatten(0, -2), index)
        if tight:
            heap.tidy()

    with ExitStack() as hooks, only_training(model, []), progress("Weighing outputs", len(own), "batch") as bar:
        hooks.enter_context(FastAttention())
        hooks.enter_context(recomputing(map(model.get_submodule, find_blocks(model)) if tight else ()))
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        for index, batch in enumerate(own):  # noqa: B007 (the hooks read it)
            head.backpropagate(batch, probe)
            bar.update()
    for name in layers if crew.size() > 1 else ():
        with found.opened(name, device) as moments:
            crew.add_up(moments.sums())
