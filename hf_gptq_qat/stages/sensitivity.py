"""How much the model's predictions mind an error in each direction of each layer's output."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache, partial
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
from hf_gptq_qat.model.layers import matrix
from hf_gptq_qat.model.task import Batch, Task
from hf_gptq_qat.model.trainable import only_training
from hf_gptq_qat.progress import progress

SIGN_ROWS = 512  # random signs are slow to draw, so positions share this many rows of them


def measure_sensitivity(
    model: PreTrainedModel, names: Iterable[str], batches: list[Batch], seed: int
) -> dict[str, OutputMoments]:
    """The second moments of gradients whose covariance at the logits is the Hessian of KL, `diag(p) - p p'`."""
    own = crew.share(batches)
    sizes, layers = [size(batch) for batch in own], {name: model.get_submodule(name) for name in names}
    adder = product_adder(model.device)
    moments = {name: OutputMoments(len(matrix(layer)), model.device, sizes, adder) for name, layer in layers.items()}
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
        if not output.requires_grad:  # the way back ends at the first of these layers
            output = output + anchor
        if output.requires_grad:  # a model may run a layer with gradients off
            output.register_hook(lambda gradient: moments[name].add(gradient.flatten(0, -2), index))
        return output

    with ExitStack() as hooks, only_training(model, []), progress("Weighing outputs", len(own), "batch") as bar:
        hooks.enter_context(FastAttention())
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        for index, batch in enumerate(own):  # noqa: B007 (the hooks read it)
            head.backpropagate(batch, probe)
            bar.update()
    crew.add_up(part for one in moments.values() for part in one.sums())
    return moments
