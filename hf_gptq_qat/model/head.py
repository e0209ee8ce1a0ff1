"""Split a model at its head. Logits are large, so they are made a few positions at a time from what the head reads.

A model that predicts no tokens has small outputs, which stand in for both.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat.model.task import UNSCORED, Batch, Task, run, task_of

CHUNK_LOGITS = 2**25
CPU_CHUNK_POSITIONS = 64  # few enough that their logits stay in cache


def head_inputs(model: PreTrainedModel, batch: Batch) -> Tensor:
    """What the head reads at each scored position, as `[positions, hidden]`."""
    layer, states = _head_layer(model), []
    if layer is None:
        output = run(model, batch)
        if "start_logits" in output:
            return torch.stack([output.start_logits, output.end_logits], 1).flatten(0, 1)
        return _scored(output.get("logits", output[0]), batch)

    def keep(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        if args[0].dim() != 3:
            raise ValueError(f"{type(model).__name__} predicts several tokens at once, so it cannot be evaluated")
        states.append(args[0][:, :-1].flatten(0, -2) if isinstance(batch, Tensor) else _scored(args[0], batch))
        return args[0][:, :1]

    with layer.register_forward_pre_hook(keep):
        run(model, batch)
    if not states:
        raise ValueError(f"{type(model).__name__} makes its logits without calling its head, so it cannot be evaluated")
    return states[0]


def _head_layer(model: PreTrainedModel) -> nn.Module | None:
    return None if task_of(model) in (Task.CLASSES, Task.VECTORS) else model.get_output_embeddings()


def _scored(values: Tensor, batch: Batch) -> Tensor:
    values = values.flatten(0, -2)
    if isinstance(batch, Tensor) or "labels" not in batch:
        return values
    if len(values) != batch["labels"].numel():
        raise ValueError(f"a row has {batch['labels'].numel()} labels, and the model makes {len(values)} predictions")
    return values[batch["labels"].flatten() != UNSCORED]


class Head:
    """Makes logits from head inputs, with whatever the model does to them afterwards (a scale, a soft cap)."""

    def __init__(self, model: PreTrainedModel, example: Batch) -> None:
        self.model, self.task, layer = model, task_of(model), _head_layer(model)
        self.layer, self.plain, self.chunk = layer or nn.Identity(), True, CHUNK_LOGITS
        if layer is None:
            return
        token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
        self.example, marks = token if self.task is Task.CAUSAL else example, []

        def mark(_: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
            marks.append(torch.linspace(-100, 100, logits.shape[-1]).to(logits).expand_as(logits))
            return marks[0].clone()

        with self.layer.register_forward_hook(mark), torch.no_grad():
            self.plain = torch.equal(run(model, self.example).logits.float(), marks[0].float())
        self.chunk = max(1, CHUNK_LOGITS // marks[0].shape[-1] // 32) * 32
        if self.plain and model.device.type == "cpu":
            self.chunk = min(self.chunk, CPU_CHUNK_POSITIONS)

    def __call__(self, states: Tensor) -> Tensor:
        states = states.to(self.model.device)
        logits = self.layer(states)
        if self.plain:
            return logits
        # The model's head may have been packed since, so ours stands in for it.
        with self.model.get_output_embeddings().register_forward_hook(lambda *_: logits[None]):
            return run(self.model, self.example).logits[0]

    @torch.enable_grad()
    def backpropagate(self, batch: Batch, gradient_at: Callable[[Tensor, slice], Tensor]) -> None:
        """Run `batch` forward and back. `gradient_at` is given the logits of a slice of positions."""
        states, gradients = head_inputs(self.model, batch), list[Tensor]()
        for start in range(0, len(states), self.chunk):
            positions = slice(start, start + self.chunk)
            part = states[positions].detach().requires_grad_()
            logits = self(part)
            with torch.no_grad():
                gradient = gradient_at(logits, positions).to(logits.dtype)
            gradients += torch.autograd.grad(logits, part, gradient)
        if states.requires_grad:  # it does not if the batch reached none of the layers that train
            states.backward(torch.cat(gradients))
