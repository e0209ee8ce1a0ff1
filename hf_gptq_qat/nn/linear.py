"""A linear layer whose weight stays packed."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_gptq_qat import kernels
from hf_gptq_qat.core.packing import PackedWeight


class PackedLinear(nn.Module):
    """Its tensors have the names that compressed-tensors gives them on disk."""

    weight_zero_point: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(self, weight: PackedWeight, bias: nn.Parameter | None, transposed: bool = False) -> None:
        super().__init__()
        self.out_features, self.in_features, self.bits = len(weight.words), weight.columns, weight.bits
        self.group_size = weight.columns // weight.scale.shape[1]
        self.transposed = transposed  # it replaces a Conv1D, whose weight is [in, out]
        self.kernels_run: set[str] = set()
        self.hold(weight)
        self.register_parameter("bias", bias)

    def hold(self, weight: PackedWeight) -> None:
        # Parameters, not buffers, because only those are offloaded by accelerate.
        self.weight_packed = _frozen(weight.words)
        self.weight_scale = _frozen(weight.scale)
        self.register_parameter("weight_zero_point", None if weight.zero_words is None else _frozen(weight.zero_words))
        self.weight_shape = _frozen(torch.tensor([self.out_features, self.in_features], device=weight.words.device))

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.weight_packed, self.weight_scale, self.weight_zero_point, self.bits, self.in_features)

    @property
    def weight(self) -> Tensor:
        """A dense copy, shaped as in the layer that this one replaced, for code that reads the weight itself."""
        dense = self.packed.unpack().dequantize()
        return dense.T if self.transposed else dense

    def forward(self, x: Tensor) -> Tensor:
        weight = self.packed
        kernel = kernels.choose(x, weight)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            out = kernel.matmul(x, weight)
        else:
            self.kernels_run.add(kernel.__name__)
            out = _PackedProduct.apply(x, weight, kernel) if x.requires_grad else kernel.matmul(x, weight)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def extra_repr(self) -> str:
        shape = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{shape}, bits={self.bits}, group_size={self.group_size}"


class _PackedProduct(torch.autograd.Function):
    """Expands the weight again on the way back, so that the graph holds no dense copy of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: PackedWeight, kernel: Any) -> Tensor:
        ctx.weight = weight
        return kernel.matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.weight.unpack().dequantize().to(gradient.dtype), None, None


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
