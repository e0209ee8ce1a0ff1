"""Split a model at its head. Logits are large, so they are made a few positions at a time from what the head reads."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_gptq_qat.model.layers import causal_head

CHUNK_LOGITS = 2**25
CPU_CHUNK_POSITIONS = 64  # few enough that their logits stay in cache


def head_inputs(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """What the head reads at each position that has a next token, as `[positions, hidden]`."""
    states = []

    def keep(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        states.append(args[0][:, :-1].flatten(0, 1))
        return args[0][:, :1]

    with causal_head(model).register_forward_pre_hook(keep):
        model(ids, use_cache=False)
    return states[0]


class Head:
    """Makes logits from head inputs, with whatever the model does to them afterwards (a scale, a soft cap)."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.layer = model, causal_head(model)
        self.token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
        marks = []

        def mark(_: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
            marks.append(torch.linspace(-100, 100, logits.shape[-1]).to(logits).expand_as(logits))
            return marks[0].clone()

        with self.layer.register_forward_hook(mark), torch.no_grad():
            self.plain = torch.equal(model(self.token, use_cache=False).logits.float(), marks[0].float())
        self.chunk = max(1, CHUNK_LOGITS // marks[0].shape[-1] // 32) * 32
        if self.plain and model.device.type == "cpu":
            self.chunk = min(self.chunk, CPU_CHUNK_POSITIONS)

    def __call__(self, states: Tensor) -> Tensor:
        states = states.to(self.model.device)
        if self.plain:
            return self.layer(states)
        with self.layer.register_forward_pre_hook(lambda _, args: states[None]):
            return self.model(self.token, use_cache=False).logits[0]

    @torch.enable_grad()
    def backpropagate(self, ids: Tensor, gradient_at: Callable[[Tensor, slice], Tensor]) -> None:
        """Run `ids` forward and back. `gradient_at` is given the logits of a slice of positions."""
        states, gradients = head_inputs(self.model, ids), list[Tensor]()
        for start in range(0, len(states), self.chunk):
            positions = slice(start, start + self.chunk)
            part = states[positions].detach().requires_grad_()
            logits = self(part)
            with torch.no_grad():
                gradient = gradient_at(logits, positions).to(logits.dtype)
            gradients += torch.autograd.grad(logits, part, gradient)
        states.backward(torch.cat(gradients))
